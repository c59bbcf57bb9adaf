"""Every built-in transfer attack, at its own cost and at 50 passes, from four surrogates.

    python studies/leaderboard.py CIFAR10 NIPS2017 OUT [SURROGATE ...]

All attacks run on a few images. The best published ones then meet ours on more images, and at
16/255. Each finished row is added to OUT/SURROGATE.csv, and one that is there is not run again,
so the work can move to another machine with that file alone. `over_spill` is a paired difference
from `spill` as crafted on the row's machine: in accuracy, or on the targeted board in success.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import spillover

Attacks = dict[str, tuple[str, int | None]]
"""For each label, an attack and the passes that it is given."""


class Ground(NamedTuple):
    """`spill` was tuned on none of these surrogates, targets or images."""

    surrogate: str
    targets: list[str]
    layered: list[str]
    """The attacks that need this surrogate's kind of layers."""
    few: int = 32
    many: int = 96


PRETRAINED = [
    "densenet121.tv_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_tiny.fb_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
]
SHIPPED = [f"cifar10/{arch}-large-*" for arch in ("densenet", "efficientnet", "vit")]
GROUNDS = {
    "resnet34": Ground("resnet34.a1_in1k", PRETRAINED, ["bpa"]),
    "deit_tiny": Ground("deit_tiny_patch16_224.fb_in1k", PRETRAINED, ["pna+patchout", "tgr"]),
    "resnet-large-st": Ground("cifar10/resnet-large-st", SHIPPED, ["bpa"], 200, 512),
    "resnet-large-at": Ground("cifar10/resnet-large-at", SHIPPED, ["bpa"], 200, 512),
}  # fmt: skip
PUBLISHED = [
    "mi-fgsm", "ni-fgsm", "dim", "tim", "sgm", "sim", "mumodig", "bfa", "ilpd", "admix", "vmi-fgsm",
    "bsr", "sia", "ssa", "pgn", "mef",
]  # fmt: skip
SHORTENED: Attacks = {"ops@200": ("ops,samples=19", None), "mig@200": ("mig,steps=10", None)}
OURS: Attacks = {name: (name, None) for name in ("spill", "mig-warp", "mig-fast")}
OURS["spill@10"] = ("spill", 10)
CHEAP_WHEN_SMALL = ["fgsm", "pgd", "mig"]
TARGETED = ["mi-fgsm", "logit", "cfm", "spill"]
UNUSED = [
    "baseline", "difference", "difference_low", "difference_high", "seeds", "lowest_seed",
    "highest_seed", "defended", "seconds",
]  # fmt: skip


def row(
    ground: Ground, data: str, attacks: Attacks, label: str, images: int, eps: str, out: Path
) -> pd.DataFrame:
    shared = {"surrogates": ground.surrogate, "targets": ground.targets, "eps": eps}
    tables = [
        shared | {"attacks": f"{attack},label={each}", "passes": passes}
        for each, (attack, passes) in attacks.items()
        if each in ("spill", label)
    ]
    results = spillover.Study(data=data, limit=images, transfer=tables).run(out=out)
    found, labels = results.leaderboard().drop(columns=UNUSED), results.table.attack
    lead, low, high = results.difference(labels == label, labels == "spill")
    own = found[found.attack == label]
    return own.assign(over_spill=lead, over_spill_low=low, over_spill_high=high).round(4)


def boards(name: str, cifar10: str, nips: str, out: Path) -> None:
    ground, path = GROUNDS[name], out / f"{name}.csv"
    is_small = ground.targets == SHIPPED
    data, published = cifar10 if is_small else nips, PUBLISHED + ground.layered

    def kept(title: str, attacks: Attacks, images: int, eps: str = "8/255") -> pd.DataFrame:
        table = pd.read_csv(path) if path.exists() else pd.DataFrame(columns=["board", "attack"])
        done = set(table.attack[table.board == title])
        for label in (each for each in attacks if each not in done):
            found = row(ground, data, attacks, label, images, eps, out / name).assign(board=title)
            table = pd.concat([table, found], ignore_index=True).astype({"n": int})
            table = table.sort_values(["board", "success_rate"], ascending=[True, False])
            table.to_csv(path, index=False)
        return table[table.board == title]

    own_cost = {each: (each, None) for each in published + CHEAP_WHEN_SMALL * is_small} | SHORTENED
    at_50 = {f"{each}@50": (each, 50) for each in [*published, "ops", "mig"] if each != "sim"}
    at_50["sim"] = own_cost["sim"]
    finalists = dict(OURS)
    for title, rivals in {"50 passes": at_50, "own cost": own_cost}.items():
        rows = kept(title, OURS | rivals, ground.few).set_index("attack")
        best = rows.accuracy[list(rivals)].idxmin()
        finalists[best] = rivals[best]
    finalists["mig@200"] = SHORTENED["mig@200"]
    kept("final", finalists, ground.many)
    kept("final, 16/255", finalists, ground.few, "16/255")
    if is_small:
        aimed = {each: (f"{each},targeted=true", None) for each in TARGETED}
        kept("targeted", aimed, ground.few)


def main(cifar10: str, nips: str, out: str, *surrogates: str) -> None:
    for name in surrogates or GROUNDS:
        boards(name, cifar10, nips, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
