"""The code and the tables of docs/attacks.md."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import spillover
from spillover.attacks import BUILT_IN
from spillover.attacks.declaring import defaults_of
from spillover.study.plan.attack_plans import AttackPlanner
from spillover.study.plan.config import Attack

PAGE = (Path(__file__).parents[1] / "docs" / "attacks.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "named",
    [
        "mine:speckle", "mine:margin", "dim+mine:drift,layer=layer2", "mine:clipped",
        "mine:mirrored", "my_attack:iterated",
    ],
)  # fmt: skip
def test_an_example_attacks_at_its_declared_cost(named):
    for source, file in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL):
        Path(file).write_text(source)
    plan = AttackPlanner(3, 0).plan(Attack.model_validate(named))
    model = spillover.load_model("cifar10/resnet-small-st", precision="fp32", device="cpu")
    images = F.interpolate(torch.rand(4, 3, 6, 6, generator=torch.Generator().manual_seed(0)), 32)
    labels = model.predict(images)
    crafted = plan.function(model, images, labels, 1.0, norm="l2", **plan.arguments)
    assert model.passes == 4 * plan.passes
    assert (crafted - images).flatten(1).norm(dim=1).max() < 1.0001
    assert F.cross_entropy(model(crafted), labels) > F.cross_entropy(model(images), labels)


def test_the_tables_give_the_real_defaults_and_costs():
    tables = PAGE[PAGE.index("## The parts") : PAGE.index("## Combining")]
    rows = re.findall(r"^\| `([\w-]+)` \|(?: ([\d,]+) \|)?([^|]*)\|", tables, re.MULTILINE)
    assert len(rows) == 22
    for name, passes, parameters in rows:
        defaults = defaults_of(BUILT_IN[name])
        stated = {key: float(value) for key, value in re.findall(r"(\w+)=([\d.]+)", parameters)}
        assert stated.items() <= defaults.items()
        assert BUILT_IN[name].declaration.passes_with(defaults) == int(
            passes.replace(",", "") or 10
        )
