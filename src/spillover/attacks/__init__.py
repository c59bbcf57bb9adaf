"""Attacks: functions of (model, images, labels, eps) that return floats in [0,1]."""

from collections.abc import Callable
from typing import Any

from spillover.attacks.auto import autoattack
from spillover.attacks.backward import bpa, pna, sgm, tgr
from spillover.attacks.batch import Objective, Views
from spillover.attacks.combining import combinable, combine
from spillover.attacks.declaring import declare
from spillover.attacks.flatness import mef, pgn
from spillover.attacks.integrated import (
    input_gradients,
    integrated_gradients,
    mig,
    mig_fast,
    mig_shared,
    mig_warp,
    mumodig,
)
from spillover.attacks.iteration import Part, iterate
from spillover.attacks.objectives import bfa, cfm, ilpd, logit
from spillover.attacks.sign import fgsm, mi_fgsm, ni_fgsm, noise, pgd, pgd_paper, vmi_fgsm
from spillover.attacks.spilling import spill
from spillover.attacks.transformed import admix, bsr, dim, ops, patchout, sia, sim, ssa, tim
from spillover.attacks.white_box import apgd, cascade, square

__all__ = [
    "Objective",
    "Part",
    "Views",
    "admix",
    "apgd",
    "autoattack",
    "bfa",
    "bpa",
    "bsr",
    "cascade",
    "cfm",
    "combinable",
    "combine",
    "declare",
    "dim",
    "fgsm",
    "ilpd",
    "input_gradients",
    "integrated_gradients",
    "iterate",
    "logit",
    "mef",
    "mi_fgsm",
    "mig",
    "mig_fast",
    "mig_shared",
    "mig_warp",
    "mumodig",
    "ni_fgsm",
    "noise",
    "ops",
    "patchout",
    "pgd",
    "pgd_paper",
    "pgn",
    "pna",
    "sgm",
    "sia",
    "sim",
    "spill",
    "square",
    "ssa",
    "tgr",
    "tim",
    "vmi_fgsm",
]

BUILT_IN: dict[str, Callable[..., Any]] = {
    name.replace("_", "-"): globals()[name]
    for name in __all__
    if hasattr(globals()[name], "declaration")
}
