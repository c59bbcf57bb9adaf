"""A study, as a TOML file, the command line and Python all describe it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from spillover.data.labels import ClassOrder
from spillover.data.pixels import Resize
from spillover.engine.devices import Precision
from spillover.models.info import Kind, Training
from spillover.named import Named
from spillover.settings import Budget, Settings, check_budgets
from spillover.threat import Norm, Threat
from spillover.training.recipes import TRAINING_BUDGET, Method, TrainingOptions

DEFAULT_TRANSFER_ATTACK = "mig-fast"
TRANSFER_BUDGET = 16 / 255
# Of budgets in a table, and of tables of one kind.
MOST = 1000
Count = Annotated[int, Field(ge=1)]
Steps = Annotated[int, Field(ge=1, le=100_000)]
# A name or path, or from Python an nn.Module.
Model = Any


class Attack(Named):
    jpeg: int | None = Field(None, ge=1, le=100)


class Examples(Settings):
    """A set crafted elsewhere. What is not stated comes from its manifest, if it has one."""

    path: str
    surrogate: str | None = None
    training: Training | None = None
    arch: str | None = None
    family: str | None = None
    kind: Kind | None = None
    attack: str | None = None
    eps: Budget | None = None
    norm: Norm | None = None
    lossy: bool = False
    targeted: bool = False
    """They aim at the classes of their own target column, or of the clean data's."""


def _examples_table(given: Any) -> Any:
    given = given if isinstance(given, dict | Examples) else {"path": given}
    return given | {"path": str(given["path"])} if "path" in given else given


@dataclass(frozen=True)
class ToTrain:
    name: str
    arch: str
    method: Method
    options: TrainingOptions


class Train(TrainingOptions):
    """One model for each architecture, method, budget and seed. `standard` has no budget."""

    arch: list[str] = Field(min_length=1)
    method: list[Method] = Field(["standard", "free"], min_length=1)
    eps: list[Budget] = Field([TRAINING_BUDGET], min_length=1)  # type: ignore[assignment]
    seed: list[NonNegativeInt] = Field([0], min_length=1)  # type: ignore[assignment]
    name: str = "{arch}-{method}"
    public: bool = False
    """Take public weights for `standard` where they exist, as the paper does."""

    def models(self) -> Iterator[ToTrain]:
        shared = {key: getattr(self, key) for key in TrainingOptions.model_fields}
        for arch, method in product(self.arch, self.method):
            for eps, seed in product(self.eps[:1] if method == "standard" else self.eps, self.seed):
                options = TrainingOptions(**shared | {"eps": eps, "seed": seed})
                yield ToTrain(self._name_of(arch, method, eps, seed), arch, method, options)

    def _name_of(self, arch: str, method: Method, eps: float, seed: int) -> str:
        name, is_standard = self.name, method == "standard"
        if len(self.eps) > 1 and not is_standard and "{eps}" not in name:
            name += "-eps{eps}"
        if len(self.seed) > 1 and "{seed}" not in name:
            name += "-seed{seed}"
        short = {"standard": "st", "free": "at"}.get(method, method)
        levels = f"{0 if is_standard else Threat(self.norm, eps).amount:.6g}"
        for key, text in {"arch": arch, "method": short, "eps": levels, "seed": str(seed)}.items():
            name = name.replace(f"{{{key}}}", text)
        return name


class Robustness(Settings):
    models: list[Model] = Field(min_length=1)
    attacks: list[Attack] = Field(["cascade"], validate_default=True)
    eps: list[Budget] = Field([level / 255 for level in range(1, 6)], min_length=1, max_length=MOST)
    norm: Norm = "linf"
    limit: Count | None = None

    @model_validator(mode="after")
    def _budgets_fit(self) -> Self:
        check_budgets(self, self.eps, self.norm)
        return self


class Transfer(Settings):
    surrogates: list[Model] = Field(default_factory=list)
    examples: list[Annotated[Examples, BeforeValidator(_examples_table)]] = Field([])
    targets: list[Model] = Field(min_length=1)
    attacks: list[Attack] = Field([DEFAULT_TRANSFER_ATTACK], validate_default=True)
    eps: list[Budget] = Field([TRANSFER_BUDGET], min_length=1, max_length=MOST)
    norm: Norm = "linf"
    limit: Count | None = None
    passes: Steps | None = None
    """Gives every attack this many for each image, or as near below as its settings allow."""
    attack_seeds: list[NonNegativeInt] = Field(default_factory=list, max_length=MOST)
    export: bool = False
    """Also write each set as PNG files."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.surrogates and not self.examples:
            raise ValueError("give at least one surrogate, or examples crafted elsewhere")
        if self.surrogates:
            check_budgets(self, self.eps, self.norm)
        elif "eps" in self.model_fields_set and len(self.eps) > 1:
            raise ValueError("examples have one eps; a study file can give each set its own")
        return self


class Explain(Settings):
    models: list[Model] = Field(min_length=1)
    limit: Count = 64
    path_points: Steps = 20


Percent = Annotated[float | None, Field(ge=0, le=100)]


class Audit(Settings):
    """Which models of the study the scorecard is about, and the gates' thresholds in percent."""

    model: Model
    others: list[Model] = Field(default_factory=list)
    """They stand beside the model, which alone is gated."""
    panel: list[Model] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)
    robust_eps: Budget | None = None
    """The L-infinity budget at which a member must keep some accuracy, to count as robust."""
    min_resistance: Percent = None
    max_propensity: Percent = None
    min_clean: Percent = None
    min_white_box: Percent = None
    white_box_eps: Budget | None = None
    max_regression: Percent = None
    """In points, against each of the others."""
    hardening: dict[str, Any] | None = None
    """What `harden` did, for its report."""

    @field_validator("min_resistance", "max_propensity", "min_clean", "min_white_box")
    @classmethod
    def _percent(cls, value: float | None) -> float | None:
        if value is not None and 0 < value < 1:
            raise ValueError(f"thresholds are in percent: did you mean {100 * value:g}?")
        return value

    @model_validator(mode="after")
    def _gates_are_whole(self) -> Self:
        if self.min_white_box is not None and not self.white_box_eps:
            raise ValueError("min_white_box needs its budget, above 0, as white_box_eps")
        if self.max_regression is not None and not self.others:
            raise ValueError("max_regression needs a second model to compare with")
        return self


class StudyConfig(Settings):
    data: Any = None
    limit: Count | None = None
    """Caps every table's images. Training has its own."""
    size: int | None = Field(None, ge=1, le=4096)
    model_size: int | None = Field(None, ge=1, le=4096)
    resize: Resize = "crop"
    steps: Steps | None = None
    norm: Norm = "linf"
    """The default of every table."""
    defence: list[Named] = Field(default_factory=list)
    """Each target and white-box model is also scored behind each of these."""
    seed: int = Field(0, ge=0, lt=2**32)
    device: str | None = None
    precision: Precision = "auto"
    floats: bool = False
    count_clean_errors: bool = False
    """In the leaderboard, an image that a target got wrong anyway counts as a success."""
    skip_corrupt: bool = False
    allow_chance: bool = False
    class_order: ClassOrder | None = None
    only: list[str] = Field(default_factory=list)
    """Keep only these architectures of the [[train]] tables, to rehearse a large study."""
    training: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """Defaults for every [[train]] table."""
    train: list[Train] = Field(default_factory=list, max_length=MOST)
    robustness: list[Robustness] = Field(default_factory=list, max_length=MOST)
    transfer: list[Transfer] = Field(default_factory=list, max_length=MOST)
    explain: Explain | None = None
    audit: Audit | None = None

    @model_validator(mode="before")
    @classmethod
    def _share_defaults(cls, given: Any) -> Any:
        training, norm = given.get("training", {}), {"norm": given.get("norm", "linf")}
        if not isinstance(training, dict):
            return given
        shared = {"train": {"seed": given.get("seed", 0)} | norm | training}
        for kind, defaults in (shared | {"transfer": norm, "robustness": norm}).items():
            tables = given.get(kind, [])
            tables = tables if isinstance(tables, list | tuple) else [tables]
            given = given | {kind: [defaults | t if isinstance(t, dict) else t for t in tables]}
        return given

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not (self.train or self.robustness or self.transfer or self.explain):
            raise ValueError("a study needs [[train]], [[robustness]], [[transfer]] or [explain]")
        if self.audit and any(0 in table.eps for table in self.transfer):
            raise ValueError("an audit at a budget of 0 would pass any model")
        return self

    def images_for(self, limit: int | None) -> int | None:
        return min(filter(None, (limit, self.limit)), default=None)

    def model_references(self) -> Iterator[Model]:
        if self.audit:
            yield from (self.audit.model, *self.audit.others, *self.audit.panel)
        for transfer in self.transfer:
            yield from (*transfer.surrogates, *transfer.targets)
        for robustness in self.robustness:
            yield from robustness.models
        yield from self.explain.models if self.explain else ()

    def needs_data(self) -> bool:
        crafts = any(table.surrogates for table in self.transfer)
        return bool(crafts or self.train or self.robustness or self.explain)
