"""Write report.html, with its figures and tables as files beside it."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from spillover.analysis.summary import Summary
from spillover.files import write_atomically
from spillover.models import trained_format
from spillover.report import charts, formats
from spillover.report.contents import all_plots as _plots
from spillover.report.layouts import outline_of, training
from spillover.report.outline import Outline
from spillover.report.plot import DPI, FORMATS, Plot
from spillover.report.table import Table
from spillover.report.tables import all_tables
from spillover.report.written import SUMMARY, Written
from spillover.store.record import read_record
from spillover.store.run_folder import RunFolder

REPORT = "report.html"
RESULTS = "results.csv"
PIXELS_PER_INCH = 100
SECTIONS = (
    "Scorecard", "Leaderboard", "Regimes", "Transfer", "Claims", "Architecture", "White-box",
    "Mechanism", "Gallery", "Training", "Settings",
)  # fmt: skip


def write_report(summary: Summary, folder: Path) -> None:
    record, outline, tables = summary.record, outline_of(summary), all_tables(summary)
    files = Written(folder)
    files.add(RESULTS, formats.to_csv(summary.results))
    if summary.audit:
        main = [table for table in tables if table.in_terminal]
        files.add(SUMMARY, outline.to_markdown(main, record.notes))
    _write_page(
        files, outline, _plots(summary), tables,
        notes=record.notes, environment=record.environment, settings=record.settings,
    )  # fmt: skip


def rebuild_report(path: Path) -> Path:
    """Of a run folder, or of a trained or hardened model."""
    if trained_format.is_trained(path) and (judging := path / trained_format.JUDGING).exists():
        with trained_format.owned(path):
            write_atomically(path / REPORT, rebuild_report(judging).read_bytes())
    elif trained_format.is_trained(path):
        record = trained_format.read_finished(path)
        with trained_format.owned(path):
            write_training_report(record, path)
    else:
        folder = RunFolder(path)
        folder.check()
        with folder.owned():
            write_report(Summary(read_record(folder)), path)
    return path / REPORT


def training_finding(record: dict[str, Any]) -> list[str]:
    return [*map(str, training.outline(record).points)]


def write_training_report(record: dict[str, Any], folder: Path) -> None:
    settings = {key: value for key, value in record.items() if key not in {"history", "versions"}}
    _write_page(
        Written(folder), training.outline(record),
        charts.training_curves({record["arch"]: record["history"]}), [], notes=[],
        environment=record["versions"], settings=json.dumps(settings, indent=1, ensure_ascii=False),
    )  # fmt: skip


def _picture(files: Written, plot: Plot) -> dict[str, Any]:
    names, key = [f"figures/{plot.name}.{kind}" for kind in FORMATS], plot.key
    kept = [content for name in names if (content := files.kept(name, key))]
    png, _ = contents = kept if len(kept) == len(names) else plot.files()
    for name, content in zip(names, contents, strict=True):
        files.add(name, content, key)
    # A PNG's header holds its width.
    width = int.from_bytes(png[16:20]) * PIXELS_PER_INCH // DPI
    encoded = base64.b64encode(png).decode()
    return {"section": plot.section, "caption": plot.legend, "png": encoded, "width": width}


def _write_page(
    files: Written, outline: Outline, plots: Iterable[Plot], tables: list[Table], **text: Any
) -> None:
    pictures = {plot.name: _picture(files, plot) for plot in plots}
    for table in tables:
        files.add(f"tables/{table.name}.csv", formats.to_csv(table.numbers))
        is_fitted = table.section == "Leaderboard"
        latex = (
            formats.to_fitted_latex(table.shown, table.bold)
            if is_fitted
            else formats.to_latex(table.shown)
        )
        files.add(f"tables/{table.name}.tex", latex)
    # What the outline does not take is folded away in its section.
    by_name = {table.name: table for table in tables}
    blocks = [
        block._replace(
            figures=_taken(pictures, block.figures), tables=_taken(by_name, block.tables)
        )
        for block in outline.blocks
    ]
    folds = [
        (
            section,
            [picture for picture in pictures.values() if picture["section"] == section],
            [table for table in by_name.values() if table.section == section],
        )
        for section in SECTIONS
    ]
    source = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    files.add(
        REPORT,
        template.render(outline=outline, blocks=blocks, folds=folds, formats=formats, **text),
    )
    files.save()


def _taken(items: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return [items.pop(name) for name in names if name in items]
