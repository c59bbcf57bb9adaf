"""A figure of the report. Matplotlib is imported only if one has to be drawn."""

import hashlib
import io
import json
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spillover.files import key_of
from spillover.report.shapes import Shape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 150
FORMATS = ("png", "pdf")
# Outside Latin and our own signs, all of which matplotlib's font has.
UNUSUAL = re.compile(r"[^\x00-\u017f→…✓✗†]+")


@dataclass(frozen=True)
class Plot:
    name: str
    section: str
    caption: str
    shape: Shape

    @cached_property
    def _text(self) -> str:
        return json.dumps(self.shape, default=_digest, ensure_ascii=False)

    @cached_property
    def _lettering(self) -> tuple[list[str], dict[str, str]]:
        """Further font files, and a stand-in for each word that no installed font can draw."""
        if not (words := list(dict.fromkeys(UNUSUAL.findall(self._text)))):
            return [], {}
        from spillover.report.drawing.fonts import fonts_for

        files, missing = fonts_for(frozenset("".join(words)))
        lost = [word for word in words if not missing.isdisjoint(word)]
        return files, {word: f"[{number}]" for number, word in enumerate(lost, 1)}

    @property
    def legend(self) -> str:
        """The caption, and what the stand-ins stand for."""
        meanings = ", ".join(f"{mark} is {word}" for word, mark in self._lettering[1].items())
        return self.caption + f" {meanings}." * bool(meanings)

    @property
    def key(self) -> str:
        """Covers all that decides how it looks."""
        return key_of(self._text, self._lettering, DPI, _drawing_code())

    def figure(self) -> "Figure":
        from spillover.report.drawing import draw

        files, stand_ins = self._lettering
        return draw(_reworded(self.shape, stand_ins) if stand_ins else self.shape, files)

    def files(self) -> list[bytes]:
        """In each of the formats."""
        from spillover.report.drawing.style import styled

        figure, buffers = self.figure(), {kind: io.BytesIO() for kind in FORMATS}
        with styled(self._lettering[0]):
            for kind, buffer in buffers.items():
                metadata = {"CreationDate": None} if kind == "pdf" else {}
                figure.savefig(buffer, format=kind, dpi=DPI, metadata=metadata)
                # Laying out costs as much as drawing, and the next format can keep this layout.
                figure.set_layout_engine(None)
        return [buffer.getvalue() for buffer in buffers.values()]


def _digest(value: Any) -> list[Any]:
    array = np.asarray(value)
    return [array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()]


def _reworded(part: Any, stand_ins: dict[str, str]) -> Any:
    if isinstance(part, str):
        return UNUSUAL.sub(lambda word: stand_ins.get(word[0], word[0]), part)
    if isinstance(part, list | tuple):
        return getattr(part, "_make", type(part))(_reworded(each, stand_ins) for each in part)
    return part


@cache
def _drawing_code() -> str:
    sources = sorted(Path(__file__).with_name("drawing").glob("*.py"))
    return key_of(version("matplotlib"), [path.read_text(encoding="utf-8") for path in sources])
