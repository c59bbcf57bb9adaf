"""An audit's charts: its answer, and the model beside the panel."""

from collections.abc import Iterator

from spillover.analysis.audit import AuditFigures
from spillover.analysis.intervals import Estimate
from spillover.analysis.summary import Summary
from spillover.report.audit_words import white_box_lines
from spillover.report.charts import TRAINING_SERIES
from spillover.report.labels import DisplayNames
from spillover.report.plot import Plot
from spillover.report.shapes import Bar, Bars


def exposure(card: AuditFigures) -> Plot:
    def bar(heading: str, series: int, estimate: Estimate | None) -> Bar:
        value, low, high = estimate or (None, None, None)
        return Bar("", series, value, low, high, heading)

    bars = [
        bar("Not attacked", 0, card.clean),
        bar(f"Attacked without the weights, at {card.threat}", 1, card.worst_case),
        *(bar(f"Attacked with the weights, at {t}", 1, left) for t, left in white_box_lines(card)),
    ]
    caption = "The model's accuracy: longer is safer."
    return Plot("exposure", "Scorecard", caption, Bars("images that it gets right (%)", bars))


def audit_bars(summary: Summary) -> Iterator[Plot]:
    if not (card := summary.audit):
        return
    yield exposure(card)
    short = DisplayNames(summary.models)
    if len(ranking := card.robustness_ranking) > 1:
        bars = [
            Bar("this model", 1, value) if name == card.model else Bar(short(name), None, value)
            for name, value in ranking.items()
        ]
        caption = f"Accuracy attacked with the weights, at {card.robust_threat}: longer is safer."
        yield Plot("standing", "Scorecard", caption, Bars("images that it gets right (%)", bars))
    if len(rivals := card.propensities[card.propensities.surrogate != card.model]):
        bars = [
            Bar(short(row.surrogate), None, row.success_rate, mark=row.audited)
            for row in rivals.itertuples()
        ]
        caption = "Each model's harm to others. The mark is this model's, on the same ones."
        yield Plot("propensity", "Scorecard", caption, Bars("right answers made wrong (%)", bars))
    if len(card.resistance):
        bars = [
            Bar(f"{short(name)} {training}".strip(), TRAINING_SERIES.get(training), *estimate)
            for name, training, *estimate in card.resistance.to_numpy()
        ]
        caption = "Resistance, by surrogate."
        yield Plot("resistance", "Scorecard", caption, Bars("audited model's accuracy (%)", bars))
