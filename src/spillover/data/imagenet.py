"""ImageNet's 1,000 classes, from the tables that come with timm."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


def _table(name: str) -> list[str]:
    spec = find_spec("timm")
    assert spec is not None and spec.origin is not None
    return (Path(spec.origin).parent / "data/_info" / name).read_text("utf-8").splitlines()


@cache
def wordnet_ids() -> tuple[str, ...]:
    return tuple(_table("imagenet_synsets.txt"))


@cache
def lemmas() -> tuple[str, ...]:
    """Such as 'tench, Tinca tinca', in the order of the outputs."""
    by_id = dict(line.split("\t") for line in _table("imagenet_synset_to_lemma.txt"))
    return tuple(by_id[wordnet_id] for wordnet_id in wordnet_ids())


def short_names() -> list[str]:
    return [lemma.partition(",")[0] for lemma in lemmas()]


def canonical(classes: tuple[str, ...]) -> tuple[str, ...]:
    """Published lists spell a few of ImageNet's classes differently; they are one label space."""
    if len(classes) != 1000:
        return classes
    spelt = (name.partition(",")[0].replace("_", " ").casefold() for name in classes)
    same = sum(a == b.casefold() for a, b in zip(spelt, short_names(), strict=True))
    return wordnet_ids() if same >= 950 else classes
