import ast
import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("examples/*.ipynb"))


@pytest.mark.figures
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_ends_in_a_figure(path, monkeypatch):
    monkeypatch.setattr("spillover.attacks.white_box.doubts_about", lambda *_: [])
    names, shown = {}, None
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            code = ast.parse("".join(cell["source"]))
            last = code.body.pop().value if isinstance(code.body[-1], ast.Expr) else None
            exec(compile(code, path, "exec"), names)
            shown = last and eval(compile(ast.Expression(last), path, "eval"), names)
            getattr(shown, "_repr_html_", str)()
    assert shown.axes
