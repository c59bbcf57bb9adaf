"""AutoAttack, from pyautoattack."""

from torch import Tensor, nn

from spillover.attacks.inputs import checked
from spillover.attacks.iteration import Budget
from spillover.budgets import parse_budget
from spillover.errors import import_extra
from spillover.models.devices import own_randomness

TARGETED_LOSS_NEEDS = 4


def autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, eps: Budget, *, seed: int = 0
) -> Tensor:
    """The standard suite (Croce and Hein, 2020), for white-box tables.

    It returns the clean image where it fails, and draws its random numbers per batch.
    """
    library = import_extra("pyautoattack", "autoattack")
    model, images, labels = checked(model, images, labels)
    budget = parse_budget(eps)
    if not budget or not len(images):
        return images.clone()
    suite = library.AutoAttack(model, norm="Linf", eps=budget, seed=seed, device=model.device)
    outputs = model.readout(images.shape[1:]).outputs
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, outputs - 1)
    if outputs < TARGETED_LOSS_NEEDS:
        suite.attacks_to_run.remove("apgd-t")
    chunk = model.engine(images.shape[1:], 0).chunk
    with own_randomness(model.device):
        crafted: Tensor = suite.run_standard_evaluation(images, labels, batch_size=chunk)[0]
    return crafted.detach().to(images)
