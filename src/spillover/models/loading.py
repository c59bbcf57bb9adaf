"""`load_model`: whatever names a model becomes a Classifier."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from spillover.data import imagenet
from spillover.engine.devices import Precision, choose_device
from spillover.engine.watching import has_own_hooks
from spillover.errors import SpilloverError
from spillover.models import trained, trained_format, zoo
from spillover.models.adapters import KerasNetwork, OnnxNetwork, adapted
from spillover.models.architectures import find_architecture, kind_of
from spillover.models.cards import Card, Parts, open_card
from spillover.models.classifier import Classifier, Ensemble
from spillover.models.defences import Defence
from spillover.models.hub import HUB
from spillover.models.info import ModelInfo, Training
from spillover.models.keras_applications import KERAS
from spillover.models.keras_files import KERAS_FILES
from spillover.models.preprocessing import Preprocessing
from spillover.models.published import is_published, open_published
from spillover.models.zero_shot import ZeroShot, check_prompt
from spillover.settings import read_toml

WEIGHT_FILES = (".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".onnx", ".bin", *KERAS_FILES)
ADVERSARIAL_TAG = re.compile(r"(^|_)(adv|ap)(_|$)")


def load_model(
    model: str | os.PathLike[str] | nn.Module | Sequence[Any],
    *,
    precision: Precision = "auto",
    device: str | torch.device | None = None,
    name: str | None = None,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    prompt: str | None = None,
    training: Training | None = None,
    arch: str | None = None,
    defence: Any = (),
    network: nn.Module | None = None,
) -> Classifier:
    """Load a timm name, a zoo name, a trained folder or a card, or wrap an nn.Module.

    A list gives an ensemble. A module is shared, not copied or changed, and stays on its
    device; without `mean` and `std` it must take [0,1] pixels. A `defence`, or a list of them,
    goes in front and is part of the model. CLIP needs `classes`, and puts each into `prompt`.
    A folder that was trained from a module takes a `network` of that kind, and copies it.
    """
    if precision not in get_args(Precision):
        raise SpilloverError(f"The precision is auto, fp32 or bf16, not '{precision}'.")
    model = adapted(model)
    if (mean is None) != (std is None) or (mean is not None and not isinstance(model, nn.Module)):
        raise SpilloverError("`mean` and `std` come together, and only with an nn.Module.")
    given = defence if isinstance(defence, list | tuple) else [defence]
    defences = [each if isinstance(each, Defence) else Defence(each) for each in given]
    if isinstance(model, Classifier) and has_own_hooks(model):
        return _wrapped_whole(model, precision, name, defences)
    defences += model.defences if isinstance(model, Classifier) else []
    model = model.members if isinstance(model, Ensemble) else model
    if isinstance(model, list | tuple):
        options: dict[str, Any] = {"precision": precision, "device": device, "size": size}
        options |= {"classes": classes, "prompt": prompt}
        return Ensemble([load_model(member, **options) for member in model], defences)

    if isinstance(model, nn.Module):
        network, preprocessing, info = _from_module(model, mean, std)
        if isinstance(network, ZeroShot) and (classes or prompt):
            raise SpilloverError(f"Load {info.name} again to give it other classes or a prompt.")
        here = next((p.device for p in network.parameters()), torch.device("cpu"))
        if device is not None and choose_device(device) != here:
            network = copy.deepcopy(network).to(choose_device(device))
    else:
        network, preprocessing, info = _from_name(str(model), size, classes or (), prompt, network)
        network.eval().requires_grad_(False).to(choose_device(device))
        defences += map(Defence, (info.card or info.trained.get("start", {})).get("defence", ()))
    check_prompt(network, prompt, info.name)
    preprocessing.size = size or preprocessing.size
    stated: dict[str, Any] = {"name": name, "training": training, "arch": arch}
    stated["classes"] = classes and imagenet.canonical(tuple(classes))
    info = replace(info, **{fact: value for fact, value in stated.items() if value})
    # A head of 1,001 is ImageNet after a background class, unless it is known to be otherwise.
    background = not info.trained and len(info.classes or ()) != 1001
    precision = "fp32" if isinstance(network, OnnxNetwork | KerasNetwork) else precision
    background |= info.trained.get("start", {}).get("background", False)
    classifier = Classifier(network, preprocessing, info, precision, background, defences)
    if info.classes and classifier.size:
        check_class_count(classifier, (3, classifier.size, classifier.size))
    return classifier


def _wrapped_whole(
    model: Classifier, precision: Precision, name: str | None, defences: list[Defence]
) -> Classifier:
    """Taking its network out would leave its hooks behind."""
    info = replace(model.info, name=name or model.info.name)
    return Classifier(model, Preprocessing(size=model.size), info, precision, defences=defences)


def check_class_count(model: Classifier, shape: Sequence[int]) -> int:
    outputs = model.readout(shape).outputs
    if model.info.classes and len(model.info.classes) != outputs:
        raise SpilloverError(
            f"{model.info.name} has {outputs} outputs but {len(model.info.classes)} class names."
        )
    return outputs


def is_on_disk(reference: str | os.PathLike[str]) -> bool:
    path = Path(reference).expanduser()
    return path.is_file() or trained_format.is_trained(path)


def _from_module(module: nn.Module, mean: Any, std: Any) -> Parts:
    if isinstance(module, Classifier):
        return module.network, copy.deepcopy(module.preprocessing), module.info
    preprocessing = Preprocessing() if mean is None else Preprocessing(mean, std)
    if isinstance(module, KerasNetwork):
        preprocessing.size = module.size
        return module, preprocessing, ModelInfo(module.name, kind=module.kind)
    return module, preprocessing, ModelInfo(type(module).__name__, kind=kind_of(module))


def _from_name(
    reference: str,
    size: int | None,
    classes: Sequence[str],
    prompt: str | None,
    network: nn.Module | None = None,
) -> Parts:
    path = Path(reference).expanduser()
    if is_published(reference):
        return open_published(reference, Path(), size, classes, prompt)
    if path.suffix.lower() == ".toml":
        given = {"classes": list(classes), "prompt": prompt}
        table = read_toml(path) | {key: value for key, value in given.items() if value}
        return open_card(Card.checked(table, path), path.resolve().parent, path.stem)

    def build(origin: str | None) -> nn.Module:
        if network is None and origin is None:
            raise SpilloverError(
                f"{path} was trained from a Python object, so it needs that network's code. Call "
                f"load_model with network=, or give its {trained_format.BEST} to a card's factory."
            )
        return (
            copy.deepcopy(network) if network else _from_name(str(origin), size, classes, prompt)[0]
        )

    if trained_format.is_trained(path):
        return trained.open_trained(path, path.resolve().name, trained_format.BEST, build)
    if trained_format.is_trained(path.parent) and path.name in (
        trained_format.BEST,
        trained_format.LAST,
    ):
        return trained.open_trained(path.parent, path.stem, path.name, build)
    if reference in zoo.shipped():
        return trained.open_trained(zoo.shipped()[reference], reference, trained_format.BEST, build)
    if reference in zoo.ROBUST:
        arch, file = zoo.ROBUST[reference]
        card = Card(
            arch=arch,
            weights=f"{HUB}{zoo.ROBUST_REPOSITORY}/{file}",
            size=224,
            resize="crop,fraction=0.875,filter=bilinear",
            training="ST" if reference.endswith("-st") else "AT",
            classes=list(imagenet.wordnet_ids()),
        )
        return open_card(card, Path(), reference)
    if path.is_file() or reference.startswith(HUB):
        raise SpilloverError(
            f"{reference} needs a model card, which says how to build and feed it. Write one, and "
            f"give that: spillover card {reference} --data PATH --out MODEL.toml"
        )
    if reference.startswith(KERAS):
        raise SpilloverError(
            f"{reference} has no weights. Give it as the `arch` of a model card, with its .h5 file "
            "as `weights` (see `spillover card`)."
        )
    try:
        return _pretrained(reference, size)
    except SpilloverError:
        if path.is_dir():
            trained_format.read_description(path)
        if (
            path.is_absolute()
            or reference.startswith(".")
            or reference.lower().endswith(WEIGHT_FILES)
            or (path.parent != Path() and path.parent.is_dir())
        ):
            raise SpilloverError(f"{path} does not exist.") from None
        raise


def _pretrained(name: str, size: int | None) -> Parts:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    architecture = find_architecture(name)
    network = architecture.build(None, size or architecture.size, pretrained=True)
    if not getattr(network, "num_classes", 0):
        raise SpilloverError(f"{name} has no classifier. Fine-tune it: train {name} --pretrained.")
    subset = infer_imagenet_subset(network)
    tag = str(architecture.timm_name).partition(".")[2]
    info = ModelInfo(
        name,
        architecture.name,
        architecture.family,
        kind_of(network),
        "AT" if ADVERSARIAL_TAG.search(tag) else "ST",
        tuple(ImageNetInfo(subset).label_names()) if subset else None,
        source=architecture.timm_name,
        resize=architecture.resize,
    )
    return network, Preprocessing(architecture.mean, architecture.std, architecture.size), info
