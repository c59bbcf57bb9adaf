"""What a page says before anything is unfolded. HTML, Markdown and text all follow it."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spillover.report.formats import markdown_text, to_markdown
from spillover.report.table import Table


class Point(NamedTuple):
    text: str
    lead: str = ""
    """A few words in bold before the text."""
    tone: str = ""
    """pass, fail or warning."""
    command: str = ""

    def __str__(self) -> str:
        return f"{self.lead}: {self.text}" if self.lead else self.text


class Block(NamedTuple):
    """Its figures and tables are named, and one that the report lacks is passed over."""

    heading: str = ""
    points: Sequence[Point] = ()
    figures: Sequence[str] = ()
    tables: Sequence[str] = ()


@dataclass(frozen=True)
class Outline:
    title: str
    answer: Point
    """One sentence."""
    blocks: Sequence[Block] = ()
    steps: Sequence[Point] = ()
    """What to do next."""
    key: str = ""
    """How to read the figures."""

    @property
    def points(self) -> list[Point]:
        return [self.answer, *(point for block in self.blocks for point in block.points)]

    def to_text(self) -> str:
        lines = [*map(str, self.points), *["", "What to do next"] * bool(self.steps)]
        for step in self.steps:
            lines += [str(step), *[f"  {step.command}"] * bool(step.command)]
        return "\n".join(lines)

    def to_markdown(self, tables: Iterable[Table], notes: Iterable[str]) -> str:
        parts = [f"## {markdown_text(self.title)}", _markdown(self.answer)]
        parts.append("\n".join(f"- {_markdown(point)}" for point in self.points[1:]))
        for table in tables:
            parts += [to_markdown(table.shown), markdown_text(table.caption)]
        parts += [*map(markdown_text, notes), "### What to do next" * bool(self.steps)]
        for step in self.steps:
            fence = "`" * max([2, *map(len, re.findall("`+", step.command))]) + "`"
            parts += [_markdown(step), f"{fence}sh\n{step.command}\n{fence}" * bool(step.command)]
        return "\n\n".join(filter(None, [*parts, markdown_text(self.key)])) + "\n"

    def to_notebook(self, tables: Iterable[Table]) -> str:
        parts = [
            f"<p><b>{html.escape(p.lead)}{':' * bool(p.lead)}</b> {html.escape(p.text)}</p>"
            for p in self.points
        ]
        for table in tables:
            parts += [f"<h4>{html.escape(table.title)}</h4>", table.shown.to_html(index=False)]
            parts.append(f"<p><small>{html.escape(table.caption)}</small></p>")
        return "".join(parts)


def _markdown(point: Point) -> str:
    sign = {"pass": "✅ ", "fail": "❌ ", "warning": "⚠️ "}.get(point.tone, "")
    return (
        sign + f"**{markdown_text(point.lead)}:** " * bool(point.lead) + markdown_text(point.text)
    )
