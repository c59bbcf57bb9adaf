"""The study behind an audit: the panel, and the tables that the scorecard reads."""

from collections.abc import Sequence
from typing import Any

from spillover import ranks
from spillover.data import imagenet
from spillover.data.images import load_images
from spillover.data.labels import LabelSpace
from spillover.data.sources import open_data
from spillover.errors import SpilloverError
from spillover.models import trained_format, zoo
from spillover.models.adapters import OnnxNetwork
from spillover.models.loading import check_class_count, load_model
from spillover.progress import say

IMAGES = 1000
WHITE_BOX_BUDGETS = [level / 255 for level in (1, 2, 4, 8, 16)]
# None wins everywhere, so each image takes the worst of them.
TRANSFER_ATTACKS = ["mig-warp", "mig-fast", "pgd-paper"]
IMAGENET_PANEL = (*zoo.PAPER_SURROGATES, "robust/resnet18-eps4", "robust/resnet50-eps4")
BACKBONES = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k")
PANEL_BUDGET = 4 / 255


def audit_settings(
    model: Any,
    settings: dict[str, Any],
    panel: Sequence[Any],
    backbones: Sequence[str],
    transfer: dict[str, Any],
    thresholds: dict[str, Any],
) -> dict[str, Any]:
    loaded = load_model(model, device="cpu" if isinstance(model, str) else None)
    differentiable = not isinstance(loaded.network, OnnxNetwork)
    panel, missing, train = list(panel), list[str](), []
    if backbones:
        table = {"arch": list(backbones), "pretrained": True, "eps": PANEL_BUDGET}
        train = [table | {"size": settings.get("size")}]
        panel += [f"{arch}-{twin}" for arch in backbones for twin in ("st", "at")]
    elif not panel:
        listing = open_data(settings["data"])
        own = load_images(listing, listing.labels[:1] * 0, skip_corrupt=True).sizes[0].tolist()
        outputs = check_class_count(loaded, (3, *([loaded.size] * 2 if loaded.size else own)))
        classes = loaded.info.classes or (listing.classes if outputs != 1000 else None)
        panel, missing = ranks.on_first(lambda: _default_panel(LabelSpace(outputs, classes)))

    transfer = {"attacks": TRANSFER_ATTACKS} | transfer
    tables: dict[str, Any] = {"transfer": [transfer | {"surrogates": panel, "targets": [model]}]}
    if differentiable:
        everyone = [*panel, model]
        tables["transfer"] = [transfer | {"surrogates": everyone, "targets": everyone}]
        tables["robustness"] = [
            {"models": [model], "eps": [*WHITE_BOX_BUDGETS, *transfer.get("eps", [])]}
        ]
    audit = {"model": model, "panel": panel, "missing": missing} | thresholds
    return {"limit": IMAGES} | settings | tables | {"train": train, "audit": audit}


def _default_panel(space: LabelSpace) -> tuple[list[str], list[str]]:
    if space.agrees_with(LabelSpace(1000, imagenet.wordnet_ids())):
        panel, missing = [], []
        for name in IMAGENET_PANEL:
            try:
                load_model(name, device="cpu")
                panel.append(name)
            except SpilloverError as error:
                say(f"{name} is missing from the panel. {error}")
                missing.append(name)
        if not panel:
            raise SpilloverError("No model of the default panel downloads. Give your own --panel.")
        return panel, missing
    shipped = [
        name
        for name, folder in zoo.shipped().items()
        if space.classes
        and space.agrees_with(
            LabelSpace(0, tuple(trained_format.read_description(folder)["classes"]))
        )
    ]
    if not shipped:
        raise SpilloverError(
            "There is a default panel for ImageNet's classes and for CIFAR-10's, and this model is "
            "not known to have either. Give --panel, or --train-panel to fine-tune one."
        )
    return shipped, []
