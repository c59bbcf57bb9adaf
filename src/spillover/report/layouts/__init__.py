"""One layout for each question that a run can ask."""

from spillover.analysis.summary import Summary
from spillover.report.layouts import attacks, audit, hardening, study
from spillover.report.outline import Outline


def outline_of(summary: Summary) -> Outline:
    if summary.audit:
        lay_out = hardening.outline if hardening.facts_of(summary) else audit.outline
        return lay_out(summary, summary.audit)
    return attacks.outline(summary) if attacks.is_the_question(summary) else study.outline(summary)
