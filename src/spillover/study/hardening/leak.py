"""Has a model learnt to read the label off a perturbation?"""

from torch import Tensor

from spillover import attacks
from spillover.analysis.intervals import wilson
from spillover.models.classifier import Classifier
from spillover.threat import Threat


def label_leak(
    model: Classifier, surrogate: Classifier, images: Tensor, labels: Tensor, threat: Threat
) -> dict[str, float]:
    """Each perturbation is laid over an image of another class. It should not name its own.

    `chance` is how often those images are given that label anyway.
    """
    change = attacks.mi_fgsm(surrogate, images, labels, threat.eps, norm=threat.norm) - images
    order = labels.argsort(stable=True)
    hosts = order.roll(len(order) // 2)
    order, hosts = (each[labels[hosts] != labels[order]] for each in (order, hosts))
    named, anyway = (
        wilson((model.predict(shown) == labels[order]).cpu().numpy())
        for shown in ((images[hosts] + change[order]).clamp(0, 1), images[hosts])
    )
    return named._asdict() | {"chance": anyway.value}
