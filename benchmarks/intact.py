"""Attacks that need the network's own layers, beside their peers, in images per second.

    python benchmarks/intact.py NIPS2017

`own` is a user's function: on `load_model`'s Classifier, and for its peer on timm's network.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from passes import EPS, MODELS, SCALE, stock
from timing import isolated, publish, sample, seconds

import spillover
from spillover import attacks

RESNET, VIT = MODELS[0], MODELS[-1]
STEPS = 5
# For each attack: its model, torchattack's class, and what that class must be told.
CASES = {
    "own": (RESNET, None, {}),
    "sgm": (RESNET, "SGM", {"hook_cfg": "resnet18"}),
    "ilpd": (RESNET, "ILPD", {"feature_layer_cfg": "layer2"}),
    "tgr": (VIT, "TGR", {"hook_cfg": "vit_base_patch16_224"}),
}


def own(model, images, labels):
    crafted = images
    for _ in range(STEPS):
        crafted = crafted.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(crafted), labels), crafted)
        crafted = (crafted + EPS / STEPS * gradient.sign()).clamp(0, 1)
    return crafted


def rate(name: str, data: str, is_peer: bool) -> float:
    import timm
    import torchattack

    model_name, peer, options = CASES[name]
    if not peer:
        attack = partial(own, stock(model_name) if is_peer else spillover.load_model(model_name))
    elif is_peer:
        # torchattack hooks the attention weights, which a fused kernel does not have.
        timm.layers.set_fused_attn(False)
        normalise, network = stock(model_name)
        device = next(network.parameters()).device
        attack = getattr(torchattack, peer)(
            network, normalise, device, eps=EPS, steps=STEPS, **options
        )
    else:
        model = spillover.load_model(model_name)
        sizes = {"step_size": EPS / STEPS} if name == "ilpd" else {}
        attack = partial(getattr(attacks, name), model, eps=EPS, steps=STEPS, **sizes)
    images, labels = sample(data, 8 * SCALE, 224)
    return len(images) / min(seconds(lambda: attack(images, labels)) for _ in range(2))


if __name__ == "__main__":
    rows = []
    for name, (model, *_) in CASES.items():
        ours, theirs = (isolated(rate, name, sys.argv[1], is_peer) for is_peer in (False, True))
        rows.append(
            {"attack": name, "model": model, "spillover": ours, "peer": theirs}
            | {"speedup": ours / theirs}
        )
    publish("intact", rows)
