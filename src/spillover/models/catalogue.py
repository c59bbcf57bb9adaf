"""The table of `spillover models`."""

from typing import Any

import pandas as pd

from spillover.models import small, trained_format, zoo
from spillover.models.architectures import find_architecture
from spillover.models.describing import count_parameters


def catalogue() -> pd.DataFrame:
    def row(name: str, arch: str, classes: int, weights: str, millions: Any = None) -> list[Any]:
        architecture = find_architecture(arch)
        if millions is None:
            millions = count_parameters(architecture.outline(classes)) / 1e6
        return [name, architecture.family, millions, architecture.size, weights]

    rows = [
        row(name, name, 1000, model.weights or "none", model.millions)
        for name, model in zoo.PAPER.items()
    ]
    rows += [row(name, name, 10, "none") for name in small.ARCHITECTURES]
    rows += [row(name, arch, 1000, file) for name, (arch, file) in zoo.ROBUST.items()]
    for name, folder in zoo.shipped().items():
        record = trained_format.read_description(folder)
        scores = "shipped: {clean:.1f}% clean, {attacked:.1f}% {attack} {eps}".format(
            **record["test"]
        )
        rows.append(row(name, record["arch"], record["outputs"], scores))
    return pd.DataFrame(rows, columns=["name", "family", "params (M)", "size", "weights"])
