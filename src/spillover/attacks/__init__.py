"""Attacks: functions of (model, images, labels, eps) that return floats in [0,1]."""

from spillover.attacks.auto import autoattack
from spillover.attacks.integrated import (
    input_gradients,
    integrated_gradients,
    mig,
    mig_fast,
    mig_shared,
    mig_warp,
)
from spillover.attacks.sign import fgsm, mi_fgsm, ni_fgsm, noise, pgd, pgd_paper, vmi_fgsm
from spillover.attacks.transformed import admix, bsr, dim, sim, tim

__all__ = [
    "admix",
    "autoattack",
    "bsr",
    "dim",
    "fgsm",
    "input_gradients",
    "integrated_gradients",
    "mi_fgsm",
    "mig",
    "mig_fast",
    "mig_shared",
    "mig_warp",
    "ni_fgsm",
    "noise",
    "pgd",
    "pgd_paper",
    "sim",
    "tim",
    "vmi_fgsm",
]
