"""The attack classes of torchattack and torchattacks, as functions that honour a study's threat."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.overrides import TorchFunctionMode

from spillover.attacks.inputs import Budget, checked
from spillover.attacks.iteration import check_reach
from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier, evaluating
from spillover.threat import Norm, Threat, parse_number

BUDGETS = ("eps", "max_epsilon")
# Set from the study and the model, so not a user's to give.
SUPPLIED = {"model", "normalize", "device", "norm", "clip_min", "clip_max", *BUDGETS}


def library_of(candidate: Any) -> str | None:
    """Whose attack class it is, or inherits from."""
    bases = candidate.__mro__ if inspect.isclass(candidate) else ()
    packages = (base.__module__.partition(".")[0] for base in bases if base.__name__ == "Attack")
    return next((package for package in packages if package in RUNNERS), None)


def release_of(library: str) -> str:
    return f"{library} {metadata.version(library)}"


def adapted(attack: type, library: str) -> Callable[..., Tensor]:
    name, theirs = attack.__name__, inspect.signature(attack).parameters
    budget = next((key for key in BUDGETS if key in theirs), None)
    if budget is None or "model" not in theirs:
        lacking = "keeps to no budget" if budget is None else "takes no model"
        raise SpilloverError(f"{library}:{name} {lacking}, so a study cannot compare it.")
    # Neither library states a class's norm, except in its name.
    own_norm = "l2" if name.endswith("L2") else "linf"

    def function(
        model: nn.Module, images: Tensor, labels: Tensor, eps: Budget, *, norm: Norm = "linf",
        targeted: bool = False, **given: Any,
    ) -> Tensor:  # fmt: skip
        threat = Threat.of(eps, norm)
        if "norm" not in theirs and norm != own_norm:
            raise SpilloverError(f"{name} works in {own_norm}, and the budget is in {norm}.")
        model, images, labels = checked(model, images, labels)
        if not threat.eps:
            return images.clone()
        classes = model.readout(images.shape[1:]).outputs
        known: dict[str, Any] = {
            budget: threat.eps, "norm": norm.capitalize(), "device": model.device,
            "num_classes": classes, "n_classes": min(classes, 10),
            "hook_cfg": model.info.arch or "",
        }  # fmt: skip
        arguments = {key: value for key, value in known.items() if key in theirs}
        arguments |= {key: _as_number(value) for key, value in given.items()}
        settings = {key: parameter.default for key, parameter in theirs.items()} | arguments
        if settings.get("alpha"):
            check_reach(threat, settings.get("steps", 1), settings["alpha"])
        with RUNNERS[library](attack, model, targeted, arguments) as run:
            return run(images.to(model.device), labels.to(model.device)).detach().to(images)

    signature = inspect.signature(function)
    ours = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    own = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for key, parameter in theirs.items()
        if key not in {*SUPPLIED, *signature.parameters}
        and parameter.kind is not Parameter.VAR_KEYWORD
    ]
    function.__name__ = name
    vars(function)["__signature__"] = signature.replace(parameters=[*ours, *own])
    return function


def _as_number(value: Any) -> Any:
    is_fraction = isinstance(value, str) and re.fullmatch(r"[\d.]+/[\d.]+", value)
    return parse_number(value) if is_fraction else value


class Surrogate(nn.Module):
    """A copy of the model, with the network's layers under the names that torchattack looks for.

    It is a copy because that library's attacks hook and replace layers for good.
    """

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        spare = copy.deepcopy(model)
        # Some attacks differentiate features of an input that needs no gradient.
        for weights in spare.parameters():
            weights.requires_grad_(weights.is_floating_point())
        # Hooks on attention never fire under a fused kernel.
        for layer in spare.modules():
            if getattr(layer, "fused_attn", False):
                vars(layer)["fused_attn"] = False
        self._modules = spare.network._modules
        self._logits, self._count_queries = spare.plain, model.count_queries
        self._count_passes = model.count_passes

    def forward(self, images: Tensor) -> Tensor:
        """A backward pass counts if it leaves the logits or reaches the input."""
        count, logits = len(images), self._logits(images := images.view_as(images))
        unspent = [count]

        def spend(gradient: Any) -> None:
            self._count_passes(count)
            self._count_queries(-unspent.pop() if unspent else 0)

        self._count_queries(count)
        if ends := [end for end in (images, logits) if end.requires_grad]:
            register_multi_grad_hook(ends, spend, mode="any")
        return logits


class _OnOneDevice(TorchFunctionMode):
    """torchattack's L2T sends tensors to CUDA wherever the model is."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].to(self._device) if func is Tensor.cuda else func(*args, **kwargs or {})


@contextmanager
def _torchattack(
    attack: type, model: Classifier, targeted: bool, arguments: dict[str, Any]
) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    if targeted and not _reads(attack, "targeted"):
        raise SpilloverError(f"{attack.__name__} has no targeted mode.")
    made = attack(model=Surrogate(model), **arguments, **({"targeted": True} if targeted else {}))
    with _OnOneDevice(model.device):
        yield made


def _reads(attack: type, attribute: str) -> bool:
    """A class may store an option and never look at it."""
    methods = inspect.getmembers(attack, inspect.isfunction)
    codes = (inspect.unwrap(method).__code__ for name, method in methods if name != "__init__")
    return any(attribute in code.co_names for code in codes)


@contextmanager
def _torchattacks(
    attack: type, model: Classifier, targeted: bool, arguments: dict[str, Any]
) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    made = attack(model=model, **arguments)
    if targeted and "targeted" not in made.supported_mode:
        raise SpilloverError(f"{attack.__name__} has no targeted mode.")
    if targeted:
        made.set_mode_targeted_by_label(quiet=True)
    with evaluating(model.network):
        yield made


RUNNERS = {"torchattack": _torchattack, "torchattacks": _torchattacks}
