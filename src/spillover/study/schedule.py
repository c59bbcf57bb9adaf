"""The jobs that a study's tables call for. Nothing here touches an image or a weight."""

from dataclasses import dataclass, field

from spillover.budgets import on_a_level, show_budget
from spillover.errors import SpilloverError
from spillover.study.attack_plans import AttackPlan, AttackPlanner
from spillover.study.config import Examples, Robustness, StudyConfig, Transfer
from spillover.study.lineup import Lineup

SHARES_BUDGETS = "mig-shared"


@dataclass(frozen=True)
class Job:
    """Crafting on one model. Without a model and an attack, it makes the noise control."""

    model: str | None
    attack: AttackPlan | None
    budgets: tuple[float, ...]
    limit: int | None
    white_box: bool = False
    """The examples are scored on their own model and dropped."""

    @property
    def stops_early(self) -> bool:
        attack = self.attack
        return bool(self.white_box and attack and attack.name == "pgd" and not attack.targeted)

    @property
    def passes(self) -> int:
        """Per image, at most."""
        if self.attack is None:
            return 0
        return self.attack.passes * (len(self.budgets) if self.stops_early else 1)

    @property
    def title(self) -> str:
        budgets = ", ".join(map(show_budget, self.budgets))
        return (
            f"{self.attack.label} {budgets} on {self.model}" if self.attack else f"noise {budgets}"
        )


@dataclass(frozen=True)
class Row:
    """One budget of a job, and the models that score it."""

    job: Job
    eps: float
    targets: tuple[str, ...]
    export: bool = False


@dataclass(frozen=True)
class ExternalRow:
    examples: Examples
    targets: tuple[str, ...]
    limit: int | None


@dataclass
class Schedule:
    config: StudyConfig
    lineup: Lineup
    rows: list[Row] = field(default_factory=list)
    external: list[ExternalRow] = field(default_factory=list)
    clean: list[tuple[str, int | None]] = field(default_factory=list)
    explained: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attacks = AttackPlanner(self.config.steps, self.config.seed)
        for transfer in self.config.transfer:
            self._add_transfer(transfer)
        for robustness in self.config.robustness:
            self._add_robustness(robustness)
        if self.config.explain:
            self.explained = self.lineup.names(self.config.explain.models)
        if not (self.clean or self.explained or self.lineup.to_train()):
            raise SpilloverError("The study has no models left to measure.")

    def _budgets(self, given: list[float]) -> tuple[float, ...]:
        return tuple(sorted({eps if self.config.floats else on_a_level(eps) for eps in given}))

    def _add_rows(self, job: Job, targets: tuple[str, ...], export: bool = False) -> None:
        together = job.stops_early or (job.attack and job.attack.name == SHARES_BUDGETS)
        for eps in job.budgets:
            budgets = job.budgets if together else (eps,)
            single = Job(job.model, job.attack, budgets, job.limit, job.white_box)
            self.rows.append(Row(single, eps, targets, export))

    def add_noise(self, eps: list[float], targets: tuple[str, ...], limit: int | None) -> None:
        self._add_rows(Job(None, None, self._budgets(eps), limit), targets)

    def _add_transfer(self, table: Transfer) -> None:
        targets, limit = (
            tuple(self.lineup.names(table.targets)),
            self.config.images_for(table.limit),
        )
        surrogates = self.lineup.names(table.surrogates)
        if not targets:
            return
        self.clean += [(target, limit) for target in targets]
        self.external += [ExternalRow(examples, targets, limit) for examples in table.examples]
        if surrogates:
            self.add_noise(table.eps, targets, limit)
        for surrogate in surrogates:
            for attack in map(self.attacks.plan, table.attacks):
                if self.config.floats and (table.export or attack.jpeg):
                    raise SpilloverError("PNG and JPEG hold 8 bits, so they cannot go with floats.")
                if table.export and attack.jpeg:
                    raise SpilloverError("Crafted sets are written lossless. Leave out `jpeg`.")
                job = Job(surrogate, attack, self._budgets(table.eps), limit)
                self._add_rows(job, targets, table.export)

    def _add_robustness(self, table: Robustness) -> None:
        limit = self.config.images_for(table.limit)
        for model in self.lineup.names(table.models):
            self.clean.append((model, limit))
            for attack in map(self.attacks.plan, table.attacks):
                if attack.jpeg:
                    raise SpilloverError("`jpeg` belongs to [[transfer]], not to white-box tables.")
                self._add_rows(Job(model, attack, self._budgets(table.eps), limit, True), (model,))

    @property
    def jobs(self) -> list[Job]:
        """Grouped by model, so that each is loaded once."""
        jobs = list(dict.fromkeys(row.job for row in self.rows))
        order = {model: rank for rank, model in enumerate(dict.fromkeys(j.model for j in jobs))}
        return sorted(jobs, key=lambda job: order[job.model])

    @property
    def attacked(self) -> list[str]:
        """The models whose gradients are needed."""
        crafting = (job.model for job in self.jobs if job.model)
        return list(dict.fromkeys([*crafting, *self.explained]))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*self.attacked, *(target for target, _ in self.clean)]))

    @property
    def explain_limit(self) -> int | None:
        return self.config.images_for(self.config.explain.limit if self.config.explain else None)

    @property
    def most_images(self) -> int | None:
        limits = [limit for _, limit in self.clean] + [self.explain_limit] * bool(self.explained)
        return None if None in limits else max(filter(None, limits), default=0)
