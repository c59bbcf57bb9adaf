"""What did training one model reach?"""

from typing import Any

from spillover.analysis.audit import gained_no_robustness
from spillover.report.outline import Block, Outline, Point


def outline(record: dict[str, Any]) -> Outline:
    best, robust = record["best"], record["best"]["held_out_pgd_accuracy"]
    sentence = (
        f"{record['arch']} ({record['method']}) reached {best['held_out_accuracy']:.1f}% on "
        f"{record['images']['held_out']:,} held-out training images"
        + ("" if robust is None else f", and {robust:.1f}% under PGD at its training budget")
        + f", in epoch {best['epoch']}."
    )
    points = [Point(f"Training stopped early: {record['stopped']}.")] if record["stopped"] else []
    if gained_no_robustness(record):
        text = "It is not robust. Train for longer, or with a smaller budget."
        points.append(Point(text, tone="warning"))
    block = Block(points=points, figures=["training"])
    return Outline(f"Training of {record['arch']}", Point(sentence), [block])
