"""Small-image members of the paper's families, built from timm's parts.

They halve the resolution in the stem: on a few CPU cores, more updates on 16x16 feature maps
give better models than fewer updates on 32x32 ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

Builder = Callable[[int, int], nn.Module]


def _resnet(classes: int, size: int, depths: tuple[int, ...], widths: tuple[int, ...]) -> Any:
    from timm.models.resnet import BasicBlock, ResNet

    net = ResNet(BasicBlock, depths, classes, channels=widths)
    # timm's stem always gives 64 channels, which the first stage would have to project down.
    net.conv1 = nn.Conv2d(3, widths[0], 4, stride=2, padding=1, bias=False)
    net.bn1 = nn.BatchNorm2d(widths[0])
    net.maxpool = nn.Identity()
    net.layer1 = nn.Sequential(*(BasicBlock(widths[0], widths[0]) for _ in range(depths[0])))
    net.layer4 = nn.Identity()
    net.fc = nn.Linear(widths[2], classes)
    return net


def _densenet(classes: int, size: int, growth: int, blocks: tuple[int, ...]) -> Any:
    from timm.models.densenet import DenseNet

    net = DenseNet(growth, blocks, classes, bn_size=2)
    net.features.conv0 = nn.Conv2d(3, 2 * growth, 4, stride=2, padding=1, bias=False)
    net.features.pool0 = nn.Identity()
    return net


def _inverted(
    classes: int, size: int, stages: tuple[str, ...], head: int, activation: type[nn.Module]
) -> Any:
    from timm.models._efficientnet_builder import decode_arch_def
    from timm.models.efficientnet import EfficientNet

    blocks = decode_arch_def([[stage] for stage in stages])
    return EfficientNet(blocks, classes, head, stem_size=32, act_layer=activation, aa_layer="avg")


def _vit(classes: int, size: int, width: int, depth: int) -> Any:
    from timm.models.vision_transformer import VisionTransformer

    # A grid of 4 x 4 patches, whatever the size.
    return VisionTransformer(
        size, max(1, size // 4), num_classes=classes, embed_dim=width, depth=depth,
        num_heads=width // 32, mlp_ratio=2, class_token=False, global_pool="avg",
    )  # fmt: skip


ARCHITECTURES: dict[str, Builder] = {
    "resnet-small": partial(_resnet, depths=(1, 1, 1, 1), widths=(32, 64, 128, 128)),
    "resnet-large": partial(_resnet, depths=(1, 2, 1, 1), widths=(48, 96, 160, 160)),
    "densenet-small": partial(_densenet, growth=24, blocks=(1, 3, 4)),
    "densenet-large": partial(_densenet, growth=32, blocks=(1, 4, 6)),
    "mobilenet-small": partial(
        _inverted,
        stages=("ds_r1_k3_s1_c32", "ir_r2_k3_s2_e2_c64", "ir_r2_k3_s2_e3_c96"),
        head=384, activation=nn.ReLU6,
    ),
    "mobilenet-large": partial(
        _inverted,
        stages=("ds_r1_k3_s1_c32", "ir_r2_k3_s2_e3_c64", "ir_r4_k3_s2_e3_c128"),
        head=512, activation=nn.ReLU6,
    ),
    "efficientnet-small": partial(
        _inverted,
        stages=("ds_r1_k3_s1_c32", "er_r1_k3_s2_e2_c48", "ir_r2_k3_s2_e3_c96_se0.25"),
        head=384, activation=nn.SiLU,
    ),
    "efficientnet-large": partial(
        _inverted,
        stages=("cn_r1_k3_s1_c32_skip", "er_r2_k3_s2_e2_c64", "ir_r3_k3_s2_e3_c128_se0.25"),
        head=512, activation=nn.SiLU,
    ),
    "vit-small": partial(_vit, width=128, depth=3),
    "vit-large": partial(_vit, width=160, depth=5),
}  # fmt: skip
