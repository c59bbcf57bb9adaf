"""A model in timm's own format, from any repository of the Hub or from a folder."""

import re
from pathlib import Path

from torch import nn

from spillover.errors import SpilloverError
from spillover.files import key_of
from spillover.models.architectures import kind_of, published_resize
from spillover.models.hub import explained, published_classes
from spillover.models.info import ModelInfo, family_of
from spillover.models.preprocessing import Preprocessing

FOLDER = "local-dir:"
REPOSITORY = re.compile(r"hf[-_]hub:")


def is_timm_source(reference: str) -> bool:
    """The repositories of timm's own registry are its plain names by another spelling."""
    if not REPOSITORY.match(reference):
        return reference.startswith(FOLDER)
    import timm

    name = reference.partition(":")[2]
    return name not in (f"timm/{each}" for each in (*timm.list_pretrained(), *timm.list_models()))


def open_timm(
    reference: str, folder: Path, size: int | None
) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    import timm

    source = reference
    if reference.startswith(FOLDER):
        source = f"{FOLDER}{folder / Path(reference.removeprefix(FOLDER)).expanduser()}"
    with explained(f"load {reference}"):
        network = timm.create_model(source, pretrained=True)
        if size and network.pretrained_cfg.get("fixed_input_size"):
            network = timm.create_model(source, pretrained=True, img_size=size)
    if not network.num_classes:
        raise SpilloverError(f"{reference} is not a trained classifier: it has no head.")
    published, data = network.pretrained_cfg, timm.data.resolve_model_data_config(network)
    _, height, width = data["input_size"]
    if height != width:
        raise SpilloverError(f"{reference} takes {height}x{width} images, and not square ones.")
    names = published.get("label_names") or ()
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(network.num_classes)]
    arch = published["architecture"]
    info = ModelInfo(
        reference,
        arch,
        family_of(arch),
        kind_of(network),
        classes=published_classes(names),
        code=key_of(timm.models.get_model_args(network)),
        resize=published_resize(data),
    )
    return network, Preprocessing(data["mean"], data["std"], size or height), info
