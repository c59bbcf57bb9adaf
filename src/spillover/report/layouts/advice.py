"""What to do after an audit, as commands on the user's own model and images."""

import shlex
import tomllib
from pathlib import PurePath
from typing import Any

from spillover.analysis.audit import AuditFigures
from spillover.report.outline import Point


def _argument(source: Any, placeholder: str) -> str:
    """As the study file has it. An object from Python has no name that a command could take."""
    if isinstance(source, dict) and len(source) == 1:
        (source,) = source.values()
    is_named = isinstance(source, str) and not source.endswith(" from Python>")
    return source if is_named else placeholder


def next_steps(card: AuditFigures, settings: str) -> list[Point]:
    study = tomllib.loads(settings)
    audit = study.get("audit", {})
    given = [_argument(audit.get("model"), "MODEL"), "--data", _argument(study.get("data"), "PATH")]
    members = [_argument(member, "MODEL") for member in audit.get("panel", ())]
    # Named models have classes for which there is a default panel, and the user's files may not.
    is_own = any(PurePath(member).is_absolute() for member in members)
    panel = [word for member in members if is_own for word in ("--panel", member)]
    steps, budget = [], ["--norm", "l2", "--eps", f"{card.eps:g}"] if card.norm == "l2" else []
    if needed := max((gate.images_needed or 0 for gate in card.gates), default=0):
        steps.append(Point(f"To settle the close gates, repeat this audit with --limit {needed}."))
    if card.robust_worst_case is None:
        command = ["spillover", "audit", *given, *budget, "--train-panel", "--out", "runs/panel"]
        text = "To measure what is missing, train a panel on your images, as an attacker would."
        steps.append(Point(text, command=shlex.join(command)))
    text = "To lower the risk, fine-tune the model. The result is audited beside the original."
    command = ["spillover", "harden", *given, *budget, *panel, "--out", "hardened"]
    return [*steps, Point(text, command=shlex.join(command))]
