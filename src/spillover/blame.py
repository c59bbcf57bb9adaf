"""Where in someone else's code an exception arose."""

import sysconfig
import traceback
from pathlib import Path

OURS = Path(__file__).parent
INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def place_of(error: BaseException) -> str:
    """Lines for a message: the user's last file and line, or else a library's other than torch."""
    frames = [
        (path, frame)
        for frame in traceback.extract_tb(error.__traceback__)
        if not (path := Path(frame.filename)).is_relative_to(OURS)
        and not frame.filename.startswith("<frozen")
    ]
    own = [frame for path, frame in frames if not any(map(path.is_relative_to, INSTALLED))]
    foreign = [
        frame
        for path, frame in frames
        if not {"torch", "importlib", "contextlib.py"} & set(path.parts)
    ]
    if not (found := own or foreign):
        return ""
    last = found[-1]
    return f"\n  {last.filename}, line {last.lineno}, in {last.name}\n    {last.line}".rstrip()
