"""A model in the format of transformers: a trained classifier, or CLIP with class names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from spillover.data.imagenet import canonical
from spillover.data.pixels import Fitting
from spillover.errors import SpilloverError, import_extra, some
from spillover.files import key_of
from spillover.models.architectures import kind_of
from spillover.models.hub import explained, published_classes
from spillover.models.info import ModelInfo, family_of
from spillover.models.preprocessing import Preprocessing
from spillover.models.processors import measure
from spillover.models.zero_shot import ZeroShot, prompts_for

TRANSFORMERS = "transformers:"


def open_transformers(
    reference: str, folder: Path, classes: Sequence[str], prompt: str | None
) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    library = import_extra("transformers", "transformers")
    source = reference.removeprefix(TRANSFORMERS)
    if (local := folder / Path(source).expanduser()).is_dir():
        source = str(local)

    def load(part: Any, **options: Any) -> Any:
        with explained(f"load {source}"):
            return part.from_pretrained(source, trust_remote_code=False, **options)

    def load_trained(part: Any) -> Any:
        network, report = load(part, output_loading_info=True, dtype=torch.float32)
        if missing := sorted(report["missing_keys"]):
            raise SpilloverError(
                f"{source} is not a trained classifier: it has no weights for {some(missing, 3)}."
            )
        return network

    if load(library.AutoConfig).architectures == ["CLIPModel"]:
        prompts = prompts_for(reference, classes, prompt)
        whole = load_trained(library.AutoModel)
        network = ZeroShot(whole, load(library.AutoTokenizer), prompts)
        names = canonical(tuple(classes)) or None
        code = key_of(whole.config.to_json_string(), network.key)
    else:
        network = whole = load_trained(library.AutoModelForImageClassification)
        labels = whole.config.id2label
        names = published_classes([labels[index] for index in range(whole.config.num_labels)])
        code = whole.config.to_json_string()
    processor = load(library.AutoImageProcessor)
    measured = measure(lambda image: processor(image, return_tensors="pt").pixel_values[0], source)
    family = family_of(whole.config.model_type)
    fitting = Fitting("squash" if measured.squashes else "crop", round(measured.crop_fraction, 3))
    if getattr(processor, "resample", None) == Image.Resampling.BILINEAR:
        fitting = fitting._replace(filter="bilinear")
    info = ModelInfo(
        reference, None, family, kind_of(network), None, names, code, resize=str(fitting)
    )
    return network, measured.preprocessing, info
