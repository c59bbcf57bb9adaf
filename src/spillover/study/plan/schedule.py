"""The jobs that a study's tables call for. Nothing here touches an image or a weight."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from spillover.errors import SpilloverError
from spillover.models.defences import Defence
from spillover.named import Named
from spillover.study.plan.attack_plans import AttackPlan, AttackPlanner
from spillover.study.plan.config import Examples, Robustness, StudyConfig, Transfer
from spillover.study.plan.roster import Roster
from spillover.threat import Threat

# What one member of an audit's panel does to another only ranks the audited model among them.
RANKING_IMAGES = 256


class Model(NamedTuple):
    """A model of the roster, behind the defences with these labels."""

    name: str
    defences: tuple[str, ...] = ()

    @property
    def defence(self) -> str:
        return "+".join(self.defences)

    def __str__(self) -> str:
        return f"{self.name} behind {self.defence}" if self.defences else self.name


@dataclass(frozen=True)
class Job:
    """Crafting on one model. Without a model and an attack, it makes the noise control."""

    model: Model | None
    attack: AttackPlan | None
    threats: tuple[Threat, ...]
    limit: int | None
    white_box: bool = False
    """The examples are scored on their own model and dropped."""

    @property
    def is_table(self) -> bool:
        attack = self.attack
        return bool(self.white_box and attack and attack.declared.table and not attack.targeted)

    @property
    def passes(self) -> float | None:
        """Per image, if the attack declares them. A table may take fewer."""
        passes = self.attack.passes if self.attack else 0
        return passes and passes * (len(self.threats) if self.is_table else 1)

    @property
    def title(self) -> str:
        budgets = ", ".join(map(str, self.threats))
        return (
            f"{self.attack.label} {budgets} on {self.model}" if self.attack else f"noise {budgets}"
        )


@dataclass(frozen=True)
class Row:
    """One budget of a job, and the models that score it."""

    job: Job
    threat: Threat
    targets: tuple[Model, ...]
    export: bool = False
    scored: int | None = None
    """They score only this many of its first images."""


@dataclass(frozen=True)
class ImportRow:
    examples: Examples
    table: Transfer
    targets: tuple[Model, ...]
    limit: int | None


def rows_of(job: Job, targets: tuple[Model, ...], export: bool = False) -> list[Row]:
    together = job.is_table or (job.attack and job.attack.declared.shares_budgets)
    return [
        Row(job if together else replace(job, threats=(threat,)), threat, targets, export)
        for threat in job.threats
    ]


def jobs_of(rows: Iterable[Row]) -> list[Job]:
    """Grouped by model, so that each is loaded once."""
    jobs = list(dict.fromkeys(row.job for row in rows))
    order = {model: rank for rank, model in enumerate(dict.fromkeys(job.model for job in jobs))}
    return sorted(jobs, key=lambda job: order[job.model])


class Schedule:
    def __init__(self, config: StudyConfig) -> None:
        self.config, self.roster = config, Roster(config)
        self.attacks = AttackPlanner(config.steps, config.seed)
        self.rows: list[Row] = []
        self.imports: list[ImportRow] = []
        self.clean: list[tuple[Model, int | None]] = []
        qualities = {attack.jpeg for table in config.transfer for attack in table.attacks}
        compressions = {q: Defence({"name": "jpeg", "quality": q}) for q in filter(None, qualities)}
        stated = [Defence(named) for named in config.defence]
        self._labels = _label_defences([*stated, *compressions.values()])
        self.defences = {self._labels[d.key]: d for d in (*compressions.values(), *stated)}
        self._compression = {quality: self._labels[d.key] for quality, d in compressions.items()}
        self._fronts = list(dict.fromkeys([(), *((self._labels[d.key],) for d in stated)]))
        audit, names = config.audit, self.roster.names
        audited = names([audit.model, *audit.others]) if audit else []
        self.audited = [Model(name) for name in audited]
        self._only_in_panel = set(names(audit.panel if audit else ())) - set(audited)
        for transfer in config.transfer:
            self._add_transfer(transfer)
        for robustness in config.robustness:
            self._add_robustness(robustness)
        explained = self.roster.names(config.explain.models if config.explain else ())
        self.explained = [Model(name) for name in explained]
        if not (self.clean or self.explained or self.roster.to_train()):
            raise SpilloverError("The study has no models left to measure.")

    def _threats(self, table: Transfer | Robustness) -> tuple[Threat, ...]:
        threats = (Threat(table.norm, eps) for eps in table.eps)
        return tuple(sorted({t if self.config.floats else t.in_8_bits() for t in threats}))

    def _defended(self, names: list[str], jpeg: int | None = None) -> tuple[Model, ...]:
        first = (self._compression[jpeg],) if jpeg else ()
        return tuple(
            Model(name, first + front)
            for name in names
            for front in ([()] if name in self._only_in_panel else self._fronts)
        )

    def _add_transfer(self, table: Transfer) -> None:
        names, limit = self.roster.names(table.targets), self.config.images_for(table.limit)
        surrogates = self.roster.names(table.surrogates)
        if not names:
            return
        attacks = self.attacks.plans(table) if surrogates else []
        # The controls pass through whatever the examples do.
        qualities = dict.fromkeys([None, *(attack.jpeg for attack in attacks)])
        everyone = tuple(dict.fromkeys(m for q in qualities for m in self._defended(names, q)))
        self.clean += [(target, limit) for target in everyone]
        self.imports += [ImportRow(e, table, self._defended(names), limit) for e in table.examples]
        if surrogates:
            self.rows += rows_of(Job(None, None, self._threats(table), limit), everyone)
        for surrogate in surrogates:
            for attack in attacks:
                if table.export and self.config.floats:
                    raise SpilloverError("PNG holds 8 bits, so it cannot go with floats.")
                if table.export and attack.jpeg:
                    raise SpilloverError("Crafted sets are written lossless. Leave out `jpeg`.")
                job = Job(Model(surrogate), attack, self._threats(table), limit)
                targets = self._defended(names, attack.jpeg)
                ranked = tuple(t for t in targets if {surrogate, t.name} <= self._only_in_panel)
                self.rows += rows_of(
                    job, tuple(t for t in targets if t not in ranked), table.export
                )
                self.rows += [
                    replace(r, scored=RANKING_IMAGES) for r in rows_of(job, ranked) if ranked
                ]

    def _add_robustness(self, table: Robustness) -> None:
        limit = self.config.images_for(table.limit)
        for model in self._defended(self.roster.names(table.models)):
            self.clean.append((model, limit))
            for attack in self.attacks.plans(table):
                if attack.jpeg:
                    raise SpilloverError("For a white-box table behind JPEG, use --defence jpeg.")
                self.rows += rows_of(
                    Job(model, attack, self._threats(table), limit, True), (model,)
                )

    @property
    def needing_gradients(self) -> list[Model]:
        jobs = (j for j in jobs_of(self.rows) if j.attack and j.attack.declared.needs_gradient)
        return list(dict.fromkeys([*(job.model for job in jobs if job.model), *self.explained]))

    @property
    def models(self) -> list[Model]:
        attacked = (job.model for job in jobs_of(self.rows) if job.model)
        return list(dict.fromkeys([*attacked, *self.explained, *(m for m, _ in self.clean)]))

    @property
    def explain_limit(self) -> int | None:
        return self.config.images_for(self.config.explain.limit if self.config.explain else None)

    @property
    def most_images(self) -> int | None:
        limits = [limit for _, limit in self.clean] + [self.explain_limit] * bool(self.explained)
        return None if None in limits else max(filter(None, limits), default=0)


def _label_defences(defences: list[Defence]) -> dict[str, str]:
    """By key. A defence's name is its label, unless the study has it with other settings too."""
    unique = {defence.key: defence for defence in reversed(defences)}
    variants = Counter(defence.name for defence in unique.values())

    def label(defence: Defence, named: Named) -> str:
        settings = ",".join(f"{name}={value}" for name, value in defence.arguments.items())
        return named.label or defence.name + f"({settings})" * (variants[defence.name] > 1)

    labels = {key: label(defence, defence.named) for key, defence in unique.items()}
    if len(set(labels.values())) < len(labels):
        raise SpilloverError("Two different defences have one label. Give each its own `label`.")
    return labels
