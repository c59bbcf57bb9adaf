"""CLIP as a classifier (Radford et al., 2021): each class is the embedding of a sentence."""

import hashlib
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.data import imagenet
from spillover.errors import SpilloverError
from spillover.files import key_of

PROMPT = "a photo of a {}."
PROMPTS_AT_ONCE = 128


def prompts_for(name: str, classes: Sequence[str], prompt: str | None) -> list[str]:
    if isinstance(classes, str) or len(classes) < 2:
        raise SpilloverError(
            f"{name} classifies by name, so it needs a list of two or more `classes`. Give them "
            f'to load_model, or beside arch = "{name}" in a model card (see `spillover card`).'
        )
    prompt = PROMPT if prompt is None else prompt
    if "{}" not in prompt:
        raise SpilloverError(f"The prompt '{prompt}' needs {{}} where the class's name goes.")
    words = dict(zip(imagenet.wordnet_ids(), imagenet.short_names(), strict=True))
    return [prompt.replace("{}", words.get(each, str(each)).replace("_", " ")) for each in classes]


def check_prompt(network: nn.Module, prompt: str | None, name: str) -> None:
    if prompt is not None and not isinstance(network, ZeroShot):
        raise SpilloverError(f"Only CLIP takes a `prompt`, and {name} has classes of its own.")


class ZeroShot(nn.Module):
    """The text tower runs once and is let go, so `key` stands for it and for the prompts."""

    texts: Tensor

    def __init__(self, clip: Any, tokenizer: Any, prompts: list[str]) -> None:
        super().__init__()
        tokens = tokenizer(prompts, padding=True, return_tensors="pt")
        lengths = tokens.attention_mask.sum(1)
        if lengths.max() > (most := clip.config.text_config.max_position_embeddings):
            raise SpilloverError(f"'{prompts[lengths.argmax()]}' is over CLIP's {most} tokens.")
        parts = (part.split(PROMPTS_AT_ONCE) for part in (tokens.input_ids, tokens.attention_mask))
        with torch.no_grad():
            pooled = [clip.text_model(*part).pooler_output for part in zip(*parts, strict=True)]
            texts = F.normalize(clip.text_projection(torch.cat(pooled))) * clip.logit_scale.exp()
        self.vision, self.projection = clip.vision_model, clip.visual_projection
        # Not among the weights, whose digest must not depend on how a machine rounds.
        self.register_buffer("texts", texts, persistent=False)
        dropped = {k: t for k, t in clip.state_dict().items() if k.startswith(("text", "logit"))}
        digest = hashlib.sha256(safetensors.torch.save(dropped)).hexdigest()
        self.key = key_of(prompts, tokens.input_ids.tolist(), digest)

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.projection(self.vision(images).pooler_output)) @ self.texts.T
