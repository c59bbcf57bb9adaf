"""Where in someone else's code an exception arose."""

import traceback
from pathlib import Path

from spillover.reads import is_installed

# Frames in these only pass an error on.
MESSENGERS = {"torch", "importlib", "contextlib.py"}


def place_of(error: BaseException) -> str:
    """Lines for a message: the user's last file and line, or else a library's other than torch."""
    frames = [
        (path, frame)
        for frame in traceback.extract_tb(error.__traceback__)
        if not (path := Path(frame.filename)).is_relative_to(Path(__file__).parent)
        and not frame.filename.startswith("<frozen")
    ]
    own = [frame for path, frame in frames if not is_installed(path)]
    if not (found := own or [frame for path, frame in frames if not MESSENGERS & set(path.parts)]):
        return ""
    last = found[-1]
    return f"\n  {last.filename}, line {last.lineno}, in {last.name}\n    {last.line}".rstrip()
