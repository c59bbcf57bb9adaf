"""Installed fonts for the letters that matplotlib's own font lacks, such as Chinese."""

import zlib
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

OWN_FONT = "DejaVu Sans"


@cache
def fonts_for(letters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """The font files to add, and the letters that none of them has."""
    missing, files = _lacking(font_manager.findfont(OWN_FONT), letters), list[str]()
    # Matplotlib's cached list would miss a font that was installed after it.
    installed = font_manager.findSystemFonts() if missing else []
    for file in sorted(installed, key=lambda file: ("bold" in file.lower(), file)):
        if missing and (left := _lacking(file, missing)) != missing:
            missing, files = left, [*files, file]
    return files, missing


def _lacking(file: str, letters: frozenset[str]) -> frozenset[str]:
    with suppress(OSError, RuntimeError):
        font = FT2Font(file)
        # Bitmap fonts cannot be scaled, and macOS's Last Resort has a box for every letter.
        if font.scalable and "LastResort" not in font.family_name.replace(" ", ""):
            return frozenset(letter for letter in letters if not font.get_char_index(ord(letter)))
    return letters


@cache
def family_of(file: str) -> str:
    """Registers the file for plain and bold text alike, whatever weight it has."""
    family = f"spillover {zlib.crc32(file.encode())}"
    for weight in (400, 700):
        entry = font_manager.FontEntry(fname=file, name=family, weight=weight, size="scalable")
        font_manager.fontManager.ttflist.append(entry)
    return family
