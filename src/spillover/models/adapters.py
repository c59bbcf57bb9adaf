"""Classifiers from other libraries: transformers, and ONNX files."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spillover.data.imagenet import canonical
from spillover.errors import SpilloverError, first_line, import_extra
from spillover.models.architectures import kind_of
from spillover.models.info import ModelInfo, family_of
from spillover.models.preprocessing import Preprocessing

TRANSFORMERS_PREFIX = "transformers:"


class OnnxNetwork(nn.Module):
    """Forward only. A file with a fixed batch size, or with NHWC input, is fed as it expects."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        runtime = import_extra("onnxruntime", "onnx")
        try:
            self.session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        except Exception as error:
            raise SpilloverError(f"{path} is not a whole ONNX model: {first_line(error)}") from None
        (self.input, *others) = self.session.get_inputs()
        if others or len(self.input.shape) != 4 or self.input.type != "tensor(float)":
            raise SpilloverError(f"{path} must take one input: a batch of float32 images.")
        self.channels_last = self.input.shape[1] not in (1, 3) and self.input.shape[3] in (1, 3)
        # Large models keep their weights in a file beside the graph, which names it.
        graph = path.read_bytes()
        beside = [p for p in sorted(path.parent.iterdir()) if p.is_file() and p != path]
        digest = hashlib.sha256(graph)
        for part in beside:
            if b"location\x12" in graph and part.name.encode() in graph:
                digest.update(part.read_bytes())
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor:
        array = images.detach().cpu().numpy()
        array = array.transpose(0, 2, 3, 1) if self.channels_last else array
        size = self.input.shape[0] if isinstance(self.input.shape[0], int) else len(array)
        filled = np.resize(array, (-(-len(array) // size) * size, *array.shape[1:]))
        try:
            outputs = [
                self.session.run(None, {self.input.name: filled[start : start + size]})[0]
                for start in range(0, len(filled), size)
            ]
        except Exception as error:
            raise RuntimeError(" ".join(str(error).split())) from None
        return torch.from_numpy(np.concatenate(outputs)[: len(array)]).to(images.device)


def open_transformers(reference: str, name: str) -> tuple[nn.Module, Preprocessing, ModelInfo]:
    library = import_extra("transformers", "transformers")
    try:
        network, report = library.AutoModelForImageClassification.from_pretrained(
            reference, output_loading_info=True, dtype=torch.float32, trust_remote_code=False
        )
        processor = library.AutoImageProcessor.from_pretrained(reference, trust_remote_code=False)
    except Exception as error:
        raise SpilloverError(f"Could not load {reference}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise SpilloverError(f"{reference} is not a trained classifier: its head has no weights.")
    config = network.config
    names = tuple(config.id2label[index] for index in range(config.num_labels))
    classes = None if names[0] == "LABEL_0" else canonical(names)
    family = family_of(config.model_type)
    info = ModelInfo(name, None, family, kind_of(network), None, classes, config.to_json_string())
    return network, _processing(processor, reference), info


def _processing(processor: Any, reference: str) -> Preprocessing:
    settings = processor.to_dict()
    unusual = [k for k in ("rescale_offset", "do_flip_channel_order") if settings.get(k)]
    if unusual or "data_config" in settings or not settings.get("do_rescale", True):
        raise SpilloverError(
            f"{reference} prepares images in a way that is not a mean and a std. "
            "Wrap it in a factory, in a model card."
        )
    scale = 255 * settings.get("rescale_factor", 1 / 255)
    normalises = settings.get("do_normalize", True)
    mean, std = (settings["image_mean"], settings["image_std"]) if normalises else (0, 1)
    sides = settings["crop_size"] if settings.get("do_center_crop") else settings["size"]
    side = sides.get("height") or sides["shortest_edge"]
    return Preprocessing(np.atleast_1d(mean) / scale, np.atleast_1d(std) / scale, side)
