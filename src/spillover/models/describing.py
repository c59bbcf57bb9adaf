"""What a study measures of a model: its digests, its answers, and the key to its results."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spillover.engine.devices import own_randomness, without_tf32
from spillover.engine.passes import Shape, probe_images
from spillover.files import key_of
from spillover.models.classifier import Classifier
from spillover.models.info import ModelInfo
from spillover.user_code import source_digest

ANSWERED_CLASSES = 8


def count_parameters(network: nn.Module) -> int:
    """With BatchNorm's statistics, as the paper counts them."""
    buffers = (b for name, b in network.named_buffers() if name.endswith(("_mean", "_var")))
    return sum(p.numel() for p in network.parameters()) + sum(b.numel() for b in buffers)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Quantised layers keep their weights in tuples."""
    if isinstance(value, Tensor):
        yield value.int_repr() if value.is_quantized else value
    elif isinstance(value, tuple | list):
        yield from (tensor for part in value for tensor in _tensors_in(part))


def _digest(tensors: Any, start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for tensor in _tensors_in(tensors):
        flat = tensor.detach().cpu().contiguous().view(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_digests(model: Classifier) -> list[str]:
    def weights(network: Any) -> list[Any]:
        # Freezing turns TorchScript's weights into constants of its code.
        if (held := network.state_dict()) or not hasattr(network, "code_with_constants"):
            return list(held.values())
        return list(network.code_with_constants[1].const_mapping.values())

    return [_digest(weights(member.network))[:20] for member in model.members]


def _behaviour(model: Classifier, shape: Shape) -> str:
    """A live module has no file to name it: its classes' source, and what it does to a probe."""
    probe = probe_images(shape, 2, model.device).requires_grad_(model.has_gradient(shape))
    with torch.enable_grad(), own_randomness(model.device, 0):
        logits = model.plain(probe)
        gradient = probe.requires_grad and torch.autograd.grad(logits.square().sum(), probe)
    modules = sorted({type(module).__module__ for module in model.network.modules()})
    digest = _digest([logits, gradient], repr(model.network).encode())
    return key_of(digest, [source_digest(module) for module in modules])


def describe(model: Classifier, image_size: Shape, live_members: int) -> ModelInfo:
    """`live_members` of its members came as Python objects, and not from files."""
    members = model.members
    size = min(filter(None, (member.size for member in members)), default=None)
    shape = (3, *((size, size) if size else image_size))
    readout, weights = model.readout(shape), weights_digests(model)
    with torch.no_grad(), own_randomness(model.device, 0), without_tf32(model.device):
        answers = model.plain(probe_images(shape, 2, model.device))[:, :ANSWERED_CLASSES]
    parts = [(m.info.arch, m.info.code, m.preprocessing.settings()) for m in members]
    live = [_behaviour(model, shape)] * live_members if live_members else []
    defences = [d for m in dict.fromkeys([model, *members]) for d in m.defences]
    # Only what is unusual enters the key, so a plain model keeps the results that it has.
    unusual = [d.key for d in defences] + [
        [m.readout(shape).part, m.readout(shape).hidden, *vars(m.nature(shape)).values()]
        for m in members
        if m.readout(shape).part or m.readout(shape).hidden or any(vars(m.nature(shape)).values())
    ]
    seen = [member.info.seen for member in members if member.info.seen is not None]
    return replace(
        model.info,
        seen=np.concatenate(seen) if seen else None,
        key=key_of(weights, parts, live, readout.outputs, *unusual),
        parameters=count_parameters(model),
        size=size,
        outputs=readout.outputs,
        grey=model.grey,
        weights=weights,
        member_archs=[m.info.arch for m in members if m.info.arch and m is not model],
        defences=[defence.describe() for defence in defences],
        answers=answers.nan_to_num(0, 0, 0).flatten().tolist(),
        votes=model.votes(shape),
        batch_dependent=any(member.nature(shape).batch_dependent for member in members),
    )
