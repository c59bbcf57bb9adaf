import re
from pathlib import Path

import pytest

import spillover

LAYERS = ["data", "models", "attacks", "training", "store", "analysis", "report", "study", "cli"]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_package_imports_only_from_those_above_it(layer):
    files = list((Path(spillover.__file__).parent / layer).glob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    imported = set(re.findall(r"from spillover(?:\.| import )(\w+)", source))
    assert files and not imported & set(LAYERS[LAYERS.index(layer) + 1 :])
