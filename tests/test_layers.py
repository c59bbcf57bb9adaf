import re
import subprocess
import sys
from pathlib import Path

import pytest

import spillover

LAYERS = [
    "data", "engine", "models", "attacks", "training", "store", "analysis", "report", "study.plan",
    "study.run", "study.study", "cli",
]  # fmt: skip


@pytest.mark.parametrize("layer", LAYERS[:-2])
def test_a_package_imports_only_from_those_above_it(layer):
    files = list(Path(spillover.__file__).parent.joinpath(*layer.split(".")).rglob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    below = "|".join(LAYERS[LAYERS.index(layer) + 1 :])
    assert files and not re.findall(rf"from spillover(?:\.| import )({below})\b", source)


def test_threats_the_store_and_reports_need_no_torch():
    imports = "import sys, spillover.cli, spillover.report.page, spillover.report.terminal"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'torch' not in sys.modules"], check=True
    )
