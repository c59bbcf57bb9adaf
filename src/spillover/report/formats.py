"""Tables as CSV and LaTeX, in which a user's text stays text."""

import math
import re
from typing import Any

import pandas as pd

LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", "→": r"$\to$", "†": r"$^\dagger$", "\n": " ", "\r": " ",
    **{char: f"\\{char}" for char in "&%$#_{}"},
}  # fmt: skip


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def to_csv(frame: pd.DataFrame) -> str:
    inert = frame.map(_inert).rename(columns=_inert)
    return str(inert.to_csv(index=False, lineterminator="\n"))


def show(value: Any, digits: int = 1) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def to_latex(shown: pd.DataFrame) -> str:
    """A tabular that needs the booktabs package."""

    def line(cells: Any) -> str:
        return " & ".join(str(cell).translate(str.maketrans(LATEX)) for cell in cells) + r" \\"

    align = "".join("r" if numeric else "l" for numeric in numeric_columns(shown))
    head = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", line(shown.columns), r"\midrule"]
    body = [line(row) for row in shown.to_numpy()]
    return "\n".join([*head, *body, r"\bottomrule", r"\end{tabular}", ""])


def numeric_columns(shown: pd.DataFrame) -> list[bool]:
    pattern = re.compile(r"|-?\d[\d.,/]*[*†]?( \[.*\]| \(.* to .*\)| of \d+)?")
    return [all(pattern.fullmatch(cell) for cell in column) for column in shown.to_numpy().T]
