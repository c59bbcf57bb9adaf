"""The paper's 36 architectures, and the trained models that have a name here."""

from pathlib import Path
from typing import NamedTuple


class PaperModel(NamedTuple):
    millions: float
    """Parameters as the paper counts them, with BatchNorm statistics."""
    weights: str | None
    """The timm weights nearest to the paper's. The tag matters: bare names give others."""


PAPER = {
    "DenseNet121": PaperModel(8.1, "densenet121.tv_in1k"),
    "DenseNet169": PaperModel(14.3, "densenet169.tv_in1k"),
    "DenseNet201": PaperModel(20.2, "densenet201.tv_in1k"),
    "ResNet50": PaperModel(25.6, "resnet50.tv_in1k"),
    "ResNet101": PaperModel(44.7, "resnet101.tv_in1k"),
    "ResNet152": PaperModel(60.4, "resnet152.tv_in1k"),
    "ResNetRS50": PaperModel(35.7, "resnetrs50.tf_in1k"),
    "ResNetRS101": PaperModel(63.7, "resnetrs101.tf_in1k"),
    "ResNetRS152": PaperModel(86.8, "resnetrs152.tf_in1k"),
    "EfficientNetB0": PaperModel(5.3, "tf_efficientnet_b0.aa_in1k"),
    "EfficientNetB1": PaperModel(7.9, "tf_efficientnet_b1.aa_in1k"),
    "EfficientNetB2": PaperModel(9.2, "tf_efficientnet_b2.aa_in1k"),
    "EfficientNetB3": PaperModel(12.3, "tf_efficientnet_b3.aa_in1k"),
    "EfficientNetB4": PaperModel(19.5, "tf_efficientnet_b4.aa_in1k"),
    "EfficientNetB6": PaperModel(43.3, "tf_efficientnet_b6.aa_in1k"),
    "EfficientNetB7": PaperModel(66.7, "tf_efficientnet_b7.aa_in1k"),
    "EfficientNetV2B0": PaperModel(7.2, "tf_efficientnetv2_b0.in1k"),
    "EfficientNetV2B1": PaperModel(8.2, "tf_efficientnetv2_b1.in1k"),
    "EfficientNetV2B2": PaperModel(10.2, "tf_efficientnetv2_b2.in1k"),
    "EfficientNetV2B3": PaperModel(14.5, "tf_efficientnetv2_b3.in1k"),
    "EfficientNetV2S": PaperModel(21.6, "tf_efficientnetv2_s.in1k"),
    "EfficientNetV2M": PaperModel(54.4, "tf_efficientnetv2_m.in1k"),
    "EfficientNetV2L": PaperModel(119.0, "tf_efficientnetv2_l.in1k"),
    "MobileNet": PaperModel(4.3, "mobilenetv1_100.ra4_e3600_r224_in1k"),
    "MobileNetV2": PaperModel(3.5, "mobilenetv2_100.ra_in1k"),
    "MobileNetV3Small": PaperModel(2.6, "tf_mobilenetv3_small_100.in1k"),
    "MobileNetV3Large": PaperModel(5.5, "tf_mobilenetv3_large_100.in1k"),
    "NASNetMobile": PaperModel(5.3, None),
    "NASNetLarge": PaperModel(88.9, "nasnetalarge.tf_in1k"),
    "ViT-Tiny/16": PaperModel(5.7, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    "ViT-Tiny/32": PaperModel(6.1, None),
    "ViT-Small/16": PaperModel(22.1, "vit_small_patch16_224.augreg_in21k_ft_in1k"),
    "ViT-Small/32": PaperModel(22.9, "vit_small_patch32_224.augreg_in21k_ft_in1k"),
    "ViT-Base/16": PaperModel(86.6, "vit_base_patch16_224.augreg_in21k_ft_in1k"),
    "ViT-Base/32": PaperModel(88.2, "vit_base_patch32_224.augreg_in21k_ft_in1k"),
    "ViT-Large/16": PaperModel(304.3, "vit_large_patch16_224.augreg_in21k_ft_in1k"),
}
PAPER_SURROGATES = ("DenseNet121", "EfficientNetB0", "MobileNetV2", "ViT-Tiny/16")

SHIPPED_FOLDER = Path(__file__).parent / "shipped"

# Salman et al., "Do Adversarially Robust ImageNet Models Transfer Better?" (2020).
ROBUST_REPOSITORY = "madrylab/robust-imagenet-models"
ROBUST_ARCHITECTURES = ("resnet18", "resnet50", "wide_resnet50_2")
ROBUST = {
    f"robust/{arch}-{suffix}": (arch, f"{arch}_{file}.ckpt")
    for arch in ROBUST_ARCHITECTURES
    for suffix, file in {
        "st": "l2_eps0",
        **{f"eps{eps}": f"linf_eps{eps:.1f}" for eps in (1, 2, 4, 8)},
    }.items()
}


def shipped() -> dict[str, Path]:
    folders = sorted(path.parent for path in SHIPPED_FOLDER.glob("*/*/model.json"))
    return {folder.relative_to(SHIPPED_FOLDER).as_posix(): folder for folder in folders}
