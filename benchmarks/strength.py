"""The accuracy that each attack leaves at 16/255, with paired differences.

    python benchmarks/strength.py nips NIPS2017 OUT
    python benchmarks/strength.py cifar10 CIFAR10 OUT

mig-warp was tuned with a MobileNetV2 surrogate, ResNet-18 and ViT-Tiny targets and the last 48
NIPS images of the seeded order. Its rows here have other surrogates, targets and images.
"""

import sys

from timing import publish

import spillover

SHORT_MIG = {"name": "mig", "steps": 10}
RESNET, VIT = "resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SMALL = "cifar10/*-small-*"
# Targets, then each comparison: surrogates, attack, reference and images.
STUDIES = {
    "nips": (
        [
            "densenet121.tv_in1k",
            "densenet201.tv_in1k",
            "resnet50.a1_in1k",
            "mobilenetv2_100.ra_in1k",
        ],
        [
            (RESNET, "mig-fast", SHORT_MIG, 300),
            (RESNET, "mig-warp", SHORT_MIG, 128),
            (VIT, "mig-fast", SHORT_MIG, 96),
            (VIT, "mig-warp", SHORT_MIG, 96),
        ],
    ),
    "cifar10": (
        ["cifar10/*-large-*"],
        [
            (SMALL, "mig-fast", "mig", 1000),
            (SMALL, "mig-warp", "mig", 1000),
            (SMALL, "mi-fgsm", "mig", 1000),
        ],
    ),
}


def main(name: str, data: str, out: str) -> None:
    targets, comparisons = STUDIES[name]
    rows = []
    for surrogates, attack, reference, limit in comparisons:
        results = spillover.transfer(
            data, surrogates=surrogates, targets=targets, attacks=[attack, reference],
            limit=limit, out=out,
        )  # fmt: skip
        table = results.table
        transfers = table[table.role == "transfer"]
        for group, cells in transfers.groupby(
            "surrogate" if name == "nips" else "surrogate_training"
        ):
            own, other = cells[cells.attack == attack], cells[cells.attack != attack]
            difference = results.difference(*(table.index.isin(c.index) for c in (own, other)))
            rows.append(
                {
                    "attack": attack,
                    "reference": other.attack.iloc[0],
                    "surrogate": group,
                    "n": limit,
                }
                | {"accuracy": own.accuracy.mean(), "reference_accuracy": other.accuracy.mean()}
                | dict(zip(("difference", "low", "high"), difference, strict=True))
                | {"rms": own.rms.mean(), "reference_rms": other.rms.mean()}
            )
        publish(f"strength-{name}", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
