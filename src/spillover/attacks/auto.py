"""AutoAttack, from pyautoattack."""

from torch import Tensor, nn

from spillover.attacks.declaring import declare
from spillover.attacks.inputs import Budget, checked
from spillover.engine.devices import own_randomness
from spillover.errors import import_extra
from spillover.threat import Norm, Threat

TARGETED_LOSS_NEEDS = 4


@declare(lambda a: 1000, source="Croce and Hein, 2020")
def autoattack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: Budget,
    *,
    norm: Norm = "linf",
    seed: int = 0,
) -> Tensor:
    """The standard suite, for white-box tables.

    It returns the clean image where it fails, and draws its random numbers per batch.
    """
    library = import_extra("pyautoattack", "autoattack")
    model, images, labels = checked(model, images, labels)
    budget = Threat.of(eps, norm).eps
    if not budget or not len(images):
        return images.clone()
    if model.grey and images.shape[1] > 1 and norm != "linf":
        # Its budget is over one channel. A change to the luma is that change to every channel.
        luma = (images * model.preprocessing.luma.to(images)).sum(1, keepdim=True).clamp(0, 1)
        change = autoattack(model, luma, labels, eps, norm=norm, seed=seed) - luma
        return (images + change).clamp(0, 1)
    suite = library.AutoAttack(
        model, norm=norm.capitalize(), eps=budget, seed=seed, device=model.device
    )
    outputs = model.readout(images.shape[1:]).outputs
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, outputs - 1)
    if outputs < TARGETED_LOSS_NEEDS:
        suite.attacks_to_run.remove("apgd-t")
    chunk = model.engine(images.shape[1:], 0).chunk
    with own_randomness(model.device):
        crafted: Tensor = suite.run_standard_evaluation(images, labels, batch_size=chunk)[0]
    return crafted.detach().to(images)
