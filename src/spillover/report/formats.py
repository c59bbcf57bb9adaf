"""Tables as CSV, LaTeX and Markdown, in which a user's text stays text."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import pandas as pd
from rich.cells import cell_len

LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", "→": r"$\to$", "†": r"$^\dagger$", "\n": " ", "\r": " ",
    **{char: f"\\{char}" for char in "&%$#_{}"},
}  # fmt: skip
# In characters: what a line of 12 cm holds in small type, once shrunk by about a quarter.
LATEX_LINE = 115


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def to_csv(frame: pd.DataFrame) -> str:
    inert = frame.apply(lambda c: c if c.dtype.kind in "biuf" else c.map(_inert))
    inert = inert.rename(columns=_inert)
    return str(inert.to_csv(index=False, lineterminator="\n"))


def show(value: Any, digits: int = 1) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def column_blocks(widths: Sequence[int], room: int) -> list[list[int]]:
    """Columns in even groups that fit the room, each with the first column at its head."""

    def packed(room: int) -> list[list[int]]:
        blocks = [[0]]
        for column in range(1, len(widths)):
            if blocks[-1][1:] and sum(widths[each] for each in (*blocks[-1], column)) > room:
                blocks.append([0])
            blocks[-1].append(column)
        return blocks

    fewest = len(packed(room))
    return next(blocks for least in count() if len(blocks := packed(least)) <= fewest)


def cell_widths(shown: pd.DataFrame) -> list[int]:
    return [max(map(cell_len, column), default=0) for column in shown.to_numpy().T]


def _latex(text: Any) -> str:
    return str(text).translate(str.maketrans(LATEX))


def _tabular(head: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    first, *body = (" & ".join(cells) + r" \\" for cells in (head, *rows))
    align = "".join("r" if each else "l" for each in numeric)
    lines = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", first, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def to_latex(shown: pd.DataFrame) -> str:
    """A tabular that needs the booktabs package."""
    rows = [[*map(_latex, row)] for row in shown.to_numpy()]
    return _tabular([*map(_latex, shown.columns)], rows, numeric_columns(shown)) + "\n"


def to_fitted_latex(shown: pd.DataFrame, bold: Collection[tuple[int, int]]) -> str:
    """Tabulars no wider than the line, one below another. They need booktabs and graphicx."""
    widths, numeric, parts = cell_widths(shown), numeric_columns(shown), []
    head = [
        rf"\rotatebox{{90}}{{{_latex(name)}}}" if column and len(name) > width + 1 else _latex(name)
        for column, (name, width) in enumerate(zip(shown.columns, widths, strict=True))
    ]
    rows = [
        [rf"\textbf{{{_latex(c)}}}" if (r, i) in bold else _latex(c) for i, c in enumerate(row)]
        for r, row in enumerate(shown.to_numpy())
    ]
    for block in column_blocks([width + 2 for width in widths], LATEX_LINE):
        top, *body = ([row[column] for column in block] for row in (head, *rows))
        parts.append(
            r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
            "\n\\footnotesize\\setlength{\\tabcolsep}{3pt}%\n"
            f"{_tabular(top, body, [numeric[column] for column in block])}}}\n"
        )
    return "\\par\\medskip\n".join(parts)


def markdown_text(text: str) -> str:
    """One line in which nothing is markup, a link, a mention or an emoji."""
    text = re.sub(r"[\\`*_\[\]<>|~&#$!]", r"\\\g<0>", " ".join(text.split()))
    # A comment, which nothing shows, parts what GitHub would join.
    return re.sub(r"(?<=[@:])(?=\S)|(?<=www)(?=\.)", "<!-- -->", text)


def to_markdown(shown: pd.DataFrame) -> str:
    head, *body = ([*map(markdown_text, row)] for row in (shown.columns, *shown.to_numpy()))
    rule = ["--:" if numeric else "---" for numeric in numeric_columns(shown)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body))


def numeric_columns(shown: pd.DataFrame) -> list[bool]:
    pattern = re.compile(r"|[-+]?\d[\d.,/]*[*†]?( \[.*\]| \(.* to .*\)| of \d+)?")
    return [all(pattern.fullmatch(cell) for cell in column) for column in shown.to_numpy().T]
