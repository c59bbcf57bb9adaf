"""Harden six shipped models, and set each beside plain adversarial training of the same cost.

    python studies/hardening.py CIFAR10 OUT [START ...]

It writes OUT/hardening.csv. Like every study, it resumes when it is run again.
"""

import sys
from pathlib import Path

import pandas as pd

import spillover
from spillover.study.hardening.setup import JUDGING_ATTACKS

# For each start, the control's training budget in levels of 255: that which costs about as much
# clean accuracy as the hardening does.
CONTROLS = {
    "resnet-small-at": 7,
    "resnet-small-st": 4,
    "mobilenet-small-at": 7,
    "mobilenet-small-st": 4,
    "vit-small-at": 7,
    "vit-small-st": 4,
}
JUDGES = "cifar10/*-large-*"


def control(start: str, data: str, out: Path) -> Path:
    """Four epochs take at least the time of the hardening's training."""
    return spillover.train(
        f"cifar10/{start}", data, method="free", eps=CONTROLS[start] / 255, epochs=4,
        recipe="quick", learning_rate=0.003, out=out / f"{start}-control-{CONTROLS[start]}",
    )  # fmt: skip


def compared(start: str, data: str, out: Path) -> pd.DataFrame:
    spillover.harden(f"cifar10/{start}", data, out=out / start)
    models = {
        "hardened": out / start,
        "original": f"cifar10/{start}",
        "control": control(start, data, out),
        "adaptive": out / start / "adaptive",
    }
    judged = {"panel": JUDGES, "out": out / "judged"}
    at_8 = spillover.audit(models, data, eps="8/255", attacks=JUDGING_ATTACKS, **judged)
    table = at_8.scorecard.comparison
    del models["adaptive"]
    at_16 = spillover.audit(models, data, attacks="spill,passes=20", **judged).scorecard.comparison
    table = pd.concat([table, at_16[at_16.measure.isin(["worst case", "propensity"])]])
    return table.drop(columns="defence").rename(columns={"audited": "hardened"}).assign(start=start)


def main(data: str, out: str, *starts: str) -> None:
    table = pd.concat(compared(start, data, Path(out)) for start in starts or CONTROLS)
    table.set_index("start").round(4).to_csv(Path(out) / "hardening.csv")


if __name__ == "__main__":
    main(*sys.argv[1:])
