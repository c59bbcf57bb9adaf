"""What to train, and the recipes that fill in the rest (no torch)."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import Field, model_validator

from spillover.settings import Budget, Settings, check_budgets
from spillover.threat import Norm, Threat

Method = Literal["standard", "free", "pgd", "trades", "free-ig"]
RecipeName = Literal["quick", "fine-tune", "few-photos", "paper-cnn", "paper-vit", "paper"]
TRAINING_BUDGET = 2 / 255


class TrainingOptions(Settings):
    """Unset values come from the recipe."""

    recipe: RecipeName | None = None
    pretrained: bool = False
    epochs: int | None = Field(None, ge=1)
    replays: int = Field(4, ge=1)
    eps: Budget = TRAINING_BUDGET
    norm: Norm = "linf"
    step_size: Budget | None = None
    path_points: int = Field(16, ge=1, le=10_000)
    batch_size: int | None = Field(None, ge=2)
    learning_rate: float | None = Field(None, gt=0)
    flip: bool = True
    patience: int | None = Field(None, ge=1)
    stop_at_accuracy: float | None = Field(None, gt=0, le=100)
    size: int | None = Field(None, ge=1, le=4096)
    limit: int | None = Field(None, ge=4)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _budget_fits_its_norm(self) -> Self:
        check_budgets(self, self.eps, self.norm)
        return self

    @property
    def threat(self) -> Threat:
        return Threat(self.norm, self.eps)


@dataclass(frozen=True)
class Recipe:
    name: str
    optimizer: Literal["muon", "sgd", "adamw"]
    learning_rate: float
    weight_decay: float
    batch_size: int
    epochs: int
    schedule: Literal["trapezoid", "staircase", "cosine"]
    augment: Literal["none", "shift", "inception"]
    clip_norm: float | None = None
    patience: int | None = None
    size: int | None = None
    target_updates: int | None = None
    """Large data gets fewer epochs, to stay near this many updates."""

    def rate_at(self, update: int, per_epoch: int) -> float:
        total = self.epochs * per_epoch
        if self.schedule == "staircase":
            return self.learning_rate * 0.1 ** (update // (8 * per_epoch))
        if self.schedule == "cosine":
            warmup = total / 10
            if update < warmup:
                return self.learning_rate * update / warmup
            turn = math.pi * (update - warmup) / (total - warmup)
            return self.learning_rate * (1 + math.cos(turn)) / 2
        rise, fall = (update + 1) / (0.03 * total), (total - update) / (0.8 * total)
        return self.learning_rate * min(rise, 1, fall)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("quick", "muon", 0.008, 0.05, 128, 20, "trapezoid", "shift", target_updates=6000),
        Recipe(
            "fine-tune", "adamw", 5e-4, 0.05, 32, 5, "cosine", "shift", clip_norm=1,
            target_updates=6000,
        ),
        # Table 2.
        Recipe("paper-cnn", "sgd", 0.1, 1e-4, 256, 90, "staircase", "none", patience=5, size=224),
        Recipe("paper-vit", "adamw", 1e-3, 0.1, 256, 300, "cosine", "inception", 1, size=224),
    )
}  # fmt: skip
RECIPES["few-photos"] = replace(
    RECIPES["fine-tune"], name="few-photos", epochs=40, augment="inception"
)
# Attention has no BatchNorm to absorb large steps.
VIT_RATE_FACTOR = {"quick": 0.4, "fine-tune": 0.2, "few-photos": 0.2}
FEWEST_BATCHES = 8


def recipe_named(options: TrainingOptions, is_vit: bool) -> Recipe:
    name = options.recipe or ("fine-tune" if options.pretrained else "quick")
    return RECIPES[f"paper-{'vit' if is_vit else 'cnn'}" if name == "paper" else name]


def resolve_recipe(options: TrainingOptions, is_vit: bool, images: int) -> Recipe:
    """Nothing here depends on the method, so ST and AT twins get the same updates."""
    recipe = recipe_named(options, is_vit)
    batch_size, epochs = recipe.batch_size, recipe.epochs
    if recipe.target_updates:
        batch_size = min(batch_size, max(16, images // FEWEST_BATCHES))
    batch_size = min(options.batch_size or batch_size, images)
    if recipe.target_updates:
        per_epoch = images // batch_size * options.replays
        epochs = max(1, min(epochs, round(recipe.target_updates / per_epoch)))
    rate = recipe.learning_rate * (VIT_RATE_FACTOR.get(recipe.name, 1) if is_vit else 1)
    return replace(
        recipe,
        batch_size=batch_size,
        epochs=options.epochs or epochs,
        learning_rate=options.learning_rate or rate,
        patience=options.patience or recipe.patience,
    )
