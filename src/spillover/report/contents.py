"""The figures of a report, in the order of the page."""

from collections.abc import Iterator

from spillover.analysis.summary import Summary
from spillover.report import charts, heatmaps, pictures
from spillover.report.audit_charts import audit_bars
from spillover.report.labels import DisplayNames
from spillover.report.layouts import hardening
from spillover.report.leaderboard import strength_and_cost
from spillover.report.plot import Plot

OF_AUDITS = (hardening.plots, audit_bars, pictures.audit_examples, heatmaps.heatmaps)
OF_STUDIES = (
    strength_and_cost, charts.dose, charts.training_types, heatmaps.heatmaps,
    charts.transfer_curves, charts.architecture_trend,
)  # fmt: skip
OF_BOTH = (charts.white_box, pictures.attributions, charts.agreement, pictures.gallery)


def all_plots(summary: Summary) -> Iterator[Plot]:
    for plots in (*(OF_AUDITS if summary.audit else OF_STUDIES), *OF_BOTH):
        yield from plots(summary)
    short, here = DisplayNames(summary.models), summary.record.trained_here
    histories = {short(n): m.trained["history"] for n, m in summary.models.items() if n in here}
    yield from charts.training_curves(histories)
