"""What comes from the Hugging Face Hub: its files, its class names, and why a download failed."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from spillover.data import imagenet
from spillover.errors import SpilloverError

HUB = "hf://"
LONGEST_REASON = 700


@contextmanager
def explained(action: str) -> Iterator[None]:
    """The Hub's client raises many kinds of error, whose first line is often a bare status."""
    try:
        yield
    except SpilloverError:
        raise
    except Exception as error:
        reason = textwrap.shorten(str(error), LONGEST_REASON) or type(error).__name__
        raise SpilloverError(f"Could not {action}: {reason}") from error


def locate(weights: str, folder: Path) -> Path:
    if not weights.startswith(HUB):
        return folder / Path(weights.replace("\\", "/")).expanduser()
    from huggingface_hub import hf_hub_download

    with explained(f"download {weights} (as {HUB}owner/repository/file)"):
        owner, repository, file = weights.removeprefix(HUB).split("/", 2)
        return Path(hf_hub_download(f"{owner}/{repository}", file))


def published_classes(names: Sequence[str]) -> tuple[str, ...] | None:
    """Without the background class that some put before ImageNet's, and without placeholders."""
    if not names or names[0] == "LABEL_0":
        return None
    if imagenet.canonical(tuple(names[1:])) == imagenet.wordnet_ids():
        return imagenet.wordnet_ids()
    return imagenet.canonical(tuple(names))
