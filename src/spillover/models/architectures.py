"""An architecture's name becomes a network: a paper name, a small-image member, or timm's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spillover.data.pixels import Fitting, Resize
from spillover.errors import SpilloverError, nearest
from spillover.models import small, zoo
from spillover.models.hub import explained
from spillover.models.info import Kind, family_of

HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Architecture:
    name: str
    """The same for every spelling and set of weights, so that twins are recognised."""
    timm_name: str | None
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    has_weights: bool = False
    fixed_size: bool = False
    resize: Resize = "crop"
    """How the pipeline of its published weights brings a photograph to its size."""

    @property
    def family(self) -> str:
        return family_of(self.name)

    @property
    def source(self) -> str:
        """A name that finds this architecture, with these weights, again."""
        return self.name if self.name in zoo.PAPER else self.timm_name or self.name

    def outline(self, classes: int, size: int | None = None) -> nn.Module:
        """The layers and their shapes, with no memory behind them."""
        # Imported out here, or any tensor that it makes on import would be hollow too.
        import timm  # noqa: F401

        with torch.device("meta"):
            return self.build(classes, size or self.size)

    def is_vit(self) -> bool:
        return kind_of(self.outline(2)) == "vit"

    def build(
        self, classes: int | None, size: int, pretrained: bool = False, channels: int = 3
    ) -> nn.Module:
        """With `classes` None, the pretrained head is kept."""
        import timm

        from spillover.models.nasnet import NASNetMobile

        if pretrained and not self.has_weights:
            raise SpilloverError(
                f"{self.timm_name or self.name} has no pretrained weights. "
                "Train it with `spillover train`, or describe your own with `spillover card`."
            )
        if self.name in small.ARCHITECTURES:
            return small.ARCHITECTURES[self.name](classes or 1000, size)
        if self.name == "NASNetMobile":
            return NASNetMobile(classes or 1000)
        options: dict[str, Any] = {"num_classes": classes, "in_chans": channels}
        if self.fixed_size:
            options["img_size"] = size
        if self.name == "ViT-Tiny/32":
            options["patch_size"] = 32
        with explained(f"{'download the weights of' if pretrained else 'build'} {self.timm_name}"):
            network: nn.Module = timm.create_model(self.timm_name, pretrained, **options)
        return network


def find_architecture(name: str) -> Architecture:
    if name in small.ARCHITECTURES:
        return Architecture(name, None, 32, HALF, (0.25, 0.25, 0.25))
    if name == "NASNetMobile":
        return Architecture(name, None, 224, HALF, HALF)
    if name == "ViT-Tiny/32":
        return Architecture(name, "vit_tiny_patch16_224", 224, HALF, HALF, fixed_size=True)
    import timm

    timm_name = (zoo.PAPER[name].weights or "") if name in zoo.PAPER else name
    timm_name = re.sub(r"^(hf[-_]hub:)?timm/", "", timm_name)
    timm_name = timm.models.get_deprecated_models().get(timm_name) or timm_name
    arch, _, tag = timm_name.partition(".")
    tagged = timm.list_pretrained()
    if not timm.is_model(arch) or (tag and timm_name not in tagged):
        known = [*zoo.PAPER, *small.ARCHITECTURES, *zoo.shipped(), *zoo.ROBUST]
        known = [*known, *tagged] if tag else [*known, *timm.list_models()]
        raise SpilloverError(
            f"Unknown model '{name}'.{nearest(name, known)} `spillover models` lists names."
        )
    config = timm.models.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
    return Architecture(
        arch,
        f"{arch}.{config.tag}" if config.tag else arch,
        config.input_size[-1],
        tuple(config.mean),
        tuple(config.std),
        config.has_weights,
        config.fixed_input_size,
        published_resize(config.to_dict()),
    )


def published_resize(config: Mapping[str, Any]) -> Resize:
    """From a timm configuration. Padding is not reproduced: such a model sees a whole crop."""
    from timm.data import DEFAULT_CROP_PCT

    mode = "squash" if config.get("crop_mode") == "squash" else "crop"
    fraction = min(config.get("crop_pct") or DEFAULT_CROP_PCT, 1)
    is_bilinear = config.get("interpolation") == "bilinear"
    return str(Fitting(mode, fraction, "bilinear" if is_bilinear else "bicubic"))


def kind_of(network: nn.Module) -> Kind | None:
    """Anything with self-attention counts as a ViT, hybrids included."""
    for module in network.modules():
        projections = ("qkv", "query", "q_proj", "q", "in_proj_weight")
        if any(getattr(module, name, None) is not None for name in projections):
            return "vit"
    return "cnn" if sum(isinstance(m, nn.Conv2d) for m in network.modules()) > 1 else None
