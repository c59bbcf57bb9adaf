"""The files that a report wrote. What is unchanged is neither drawn nor written again."""

import hashlib
from pathlib import Path

from spillover.files import key_of, read_json, write_atomically, write_json

INDEX = ".written.json"
SUMMARY = "summary.md"


class Written:
    def __init__(self, folder: Path) -> None:
        self.folder, index = folder, folder / INDEX
        earlier = read_json(index) if index.exists() else {}
        # Format 1 listed only the names.
        self._earlier = earlier if isinstance(earlier, dict) else dict.fromkeys(earlier)
        self._files: dict[str, tuple[bytes, str]] = {}

    def _on_disk(self, name: str) -> bytes | None:
        path = self.folder / name
        return path.read_bytes() if path.is_file() else None

    def kept(self, name: str, key: str) -> bytes | None:
        """The file, if it was made from this key and has not been touched since."""
        content = self._on_disk(name)
        return content if content and self._earlier.get(name) == _stamp(content, key) else None

    def add(self, name: str, content: bytes | str, key: str = "") -> None:
        content = content.encode() if isinstance(content, str) else content
        self._files[name] = content, _stamp(content, key)

    def save(self) -> None:
        """A figure of an earlier study must not pass for this one's; a user's own files stay."""
        for name in self._earlier.keys() - self._files.keys():
            if name == SUMMARY or Path(name).parent.as_posix() in {"figures", "tables"}:
                (self.folder / name).unlink(missing_ok=True)
        if (stamps := {name: stamp for name, (_, stamp) in self._files.items()}) != self._earlier:
            write_json(self.folder / INDEX, stamps)
        for name, (content, _) in self._files.items():
            if content != self._on_disk(name):
                write_atomically(self.folder / name, content)


def _stamp(content: bytes, key: str) -> str:
    return key_of(key, hashlib.sha256(content).hexdigest())
