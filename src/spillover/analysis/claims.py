"""A verdict on each of the paper's seven claims. An effect above zero favours the claim."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import pandas as pd

from spillover.analysis.frames import KINDS, family_pair, kind_pair
from spillover.analysis.intervals import Estimate, Measure, mean_of
from spillover.analysis.matrices import Analysis, Matrix
from spillover.analysis.mechanism import similarity
from spillover.store.record import Cell

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
NOT_TESTABLE = "not testable"
FEWEST_UNITS = 3
AGREEING_SHARE = 0.75
FEWEST_IMAGES = 20
NO_WEAKER_MARGIN = 1.0

COLUMNS = [
    "claim", "part", "attack", "eps", "norm", "defence", "verdict", "effect", "effect_low",
    "effect_high", "units_agree", "units", "pairs_agree", "pairs",
]  # fmt: skip


@dataclass(frozen=True)
class Finding:
    """Units are what must agree: twin architectures in claims 1 to 4."""

    verdict: str = NOT_TESTABLE
    effect: Estimate | None = None
    units: Sequence[bool] = ()
    pairs: Sequence[bool] = ()

    def cells(self) -> list[Any]:
        counts = (sum(self.units), len(self.units), sum(self.pairs), len(self.pairs))
        return [self.verdict, *(self.effect or [float("nan")] * 3), *counts]


def judge(differences: dict[Any, list[Measure]], margin: float = 0.0) -> Finding:
    """`differences` holds, for each unit, the difference on each of its pairs."""
    units = [mean_of(pairs) for pairs in differences.values() if pairs]
    if not units:
        return Finding()
    overall = mean_of(units)
    effect, verdict = overall.estimate(), INCONCLUSIVE
    agree = [unit.value > -margin for unit in units]
    if len(units) >= FEWEST_UNITS and overall.counted.sum() >= FEWEST_IMAGES:
        needed = AGREEING_SHARE * len(units)
        if effect.low > -margin and sum(agree) >= needed:
            verdict = SUPPORTED
        elif effect.high < -margin and sum(unit.value < -margin for unit in units) >= needed:
            verdict = CONTRADICTED
    pairs = [pair.value > -margin for own in differences.values() for pair in own]
    return Finding(verdict, effect, agree, pairs)


def all_of(parts: Sequence[Finding]) -> Finding:
    """A claim of several parts has the figures of its weakest."""
    tested = [part for part in parts if part.effect]
    if not tested:
        return Finding()
    verdicts = {part.verdict for part in parts}
    verdict = (
        CONTRADICTED
        if CONTRADICTED in verdicts
        else SUPPORTED
        if verdicts == {SUPPORTED}
        else INCONCLUSIVE
    )
    deciding = [part for part in tested if part.verdict == verdict] or tested
    return replace(min(deciding, key=lambda part: part.effect or ()), verdict=verdict)


def twin_advantage(analysis: Analysis, cells: Sequence[Cell]) -> Finding:
    """The accuracy that an ST surrogate leaves, less what its AT twin leaves, on each target."""
    groups = _grouped(
        cells, lambda c: (analysis.surrogate(c).arch, c.target, analysis.surrogate(c).training)
    )
    differences = defaultdict(list)
    for (arch, target, training), standard in groups.items():
        if arch and training == "ST" and (robust := groups.get((arch, target, "AT"))):
            differences[arch].append(analysis.measure(standard) - analysis.measure(robust))
    return judge(differences)


def _grouped(cells: Sequence[Cell], key: Callable[[Cell], Hashable]) -> dict[Any, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return dict(groups)


def _ordering(analysis: Analysis, matrix: Matrix) -> dict[str, Finding]:
    """Over the pairs of architectures that have all four combinations of training."""

    def place(cell: Cell) -> Hashable:
        surrogate, target = analysis.surrogate(cell), analysis.target(cell)
        return surrogate.arch, target.arch, f"{surrogate.training}→{target.training}"

    groups = {key: analysis.measure(c) for key, c in _grouped(matrix.pairs, place).items()}
    whole = [
        archs
        for archs in dict.fromkeys(key[:2] for key in groups)
        if all(archs)
        and all((*archs, f"{a}→{b}") in groups for a, b in product(("ST", "AT"), repeat=2))
    ]
    orderings = [("AT→AT", other) for other in ("AT→ST", "ST→ST", "ST→AT")]
    parts = {}
    for strong, weak in [*orderings, ("AT→ST", "ST→AT"), ("ST→ST", "ST→AT")]:
        differences = defaultdict(list)
        for archs in whole:
            differences[archs[0]].append(groups[*archs, weak] - groups[*archs, strong])
        parts[f"{strong} > {weak}"] = judge(differences)
    return parts


def _by_kind(analysis: Analysis, matrix: Matrix) -> dict[str, Finding]:
    groups = _grouped(matrix.pairs, lambda c: kind_pair(analysis.surrogate(c), analysis.target(c)))
    names = (f"{a}→{b}" for a, b in product(KINDS.values(), repeat=2))
    return {name: twin_advantage(analysis, groups.get(name, [])) for name in names}


def _within_family(analysis: Analysis, matrix: Matrix) -> Finding:
    standard = [
        c
        for c in matrix.pairs
        if analysis.surrogate(c).training == analysis.target(c).training == "ST"
    ]
    groups = _grouped(
        standard, lambda c: (c.target, family_pair(analysis.surrogate(c), analysis.target(c)))
    )
    return judge(
        {
            target: [analysis.measure(others) - analysis.measure([cell]) for cell in kin]
            for (target, relation), kin in groups.items()
            if relation == "same family" and (others := groups.get((target, "different family")))
        }
    )


def _matched(
    analysis: Analysis, cells: Sequence[Cell], first: set[str], second: str
) -> Iterator[tuple[Cell, Measure]]:
    """The first attacks' accuracy less the second's, where models and budget are the same."""
    for rivals in _grouped(cells, lambda c: (c.surrogate, c.target, c.eps)).values():
        a, b = (
            [c for c in rivals if analysis.base_attack(c.attack) in names]
            for names in (first, {second})
        )
        if a and b:
            yield a[0], analysis.measure(a) - analysis.measure(b)


def _mig_over_pgd(analysis: Analysis, cells: Sequence[Cell]) -> Finding:
    differences, pairs = defaultdict(list), [*filter(analysis.enters_means, cells)]
    for cell, difference in _matched(analysis, pairs, {"pgd", "pgd-paper"}, "mig"):
        differences[cell.surrogate].append(difference)
    return judge(differences)


def _shared_no_weaker(analysis: Analysis, cells: Sequence[Cell]) -> Finding:
    """At the largest budget the two are one attack, so it is left out."""
    largest = max(
        (c.eps or 0 for c in cells if analysis.base_attack(c.attack) == "mig-shared"), default=0
    )
    differences = defaultdict(list)
    smaller = [cell for cell in cells if (cell.eps or 0) < largest]
    for cell, difference in _matched(analysis, smaller, {"mig"}, "mig-shared"):
        differences[cell.surrogate, cell.eps].append(difference)
    return judge(differences, NO_WEAKER_MARGIN)


def _agreement(analysis: Analysis) -> Finding:
    """Each pair of AT models against the same two architectures as ST, or else against all ST."""
    groups: dict[str | None, dict[Any, list[Measure]]] = defaultdict(lambda: defaultdict(list))
    for a, b in combinations((analysis.models[name] for name in analysis.record.explained), 2):
        if a.training == b.training and not a.shares_arch(b) and not a.shares_weights(b):
            archs = frozenset((a.arch or a.name, b.arch or b.name))
            groups[a.training][archs].append(similarity(analysis, "attribution", a.name, b.name))
    if not groups["ST"]:
        return Finding()
    overall = mean_of(pair for pairs in groups["ST"].values() for pair in pairs)
    return judge(
        {
            archs: [mean_of(pairs) - mean_of(groups["ST"].get(archs, [overall]))]
            for archs, pairs in groups["AT"].items()
        }
    )


def verdicts(analysis: Analysis) -> pd.DataFrame:
    """Claims 1 to 5 are judged on each untargeted matrix. Effects are points, or in 7 a cosine."""
    rows = []

    def add(claim: str, finding: Finding, matrix: Matrix, part: str = "") -> None:
        rows.append([claim, part, *matrix.place, *finding.cells()])

    for matrix in [m for m in analysis.matrices if not m.targeted] or [Matrix("", None)]:
        for claim, training in (("1", "AT"), ("2", "ST")):
            cells = [cell for cell in matrix.pairs if analysis.target(cell).training == training]
            add(claim, twin_advantage(analysis, cells), matrix)
        for claim, parts in (("3", _ordering(analysis, matrix)), ("4", _by_kind(analysis, matrix))):
            add(claim, whole := all_of(list(parts.values())), matrix)
            for part, finding in parts.items() if whole.effect else ():
                add(claim, finding, matrix, part)
        add("5", _within_family(analysis, matrix), matrix)
    attacked = [cell for cell in analysis.record.cells if cell.surrogate and not cell.defence]
    for norm, cells in (_grouped(attacked, lambda cell: cell.norm) or {"": []}).items():
        for claim, test in (("6a", _mig_over_pgd), ("6b", _shared_no_weaker)):
            rows.append([claim, "", "", None, norm, "", *test(analysis, cells).cells()])
    add("7", _agreement(analysis), Matrix("", None))
    return pd.DataFrame(rows, columns=COLUMNS)
