"""Write report.html, with its figures and tables as files beside it."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2

from spillover.analysis.audit import gained_no_robustness
from spillover.analysis.summary import Summary
from spillover.files import read_json, write_atomically, write_json
from spillover.models import trained_format
from spillover.report import charts, heatmaps, pictures
from spillover.report.formats import numeric_columns, to_csv, to_latex
from spillover.report.style import Plot, styled
from spillover.report.tables import Table, all_tables
from spillover.report.wording import finding
from spillover.store.record import read_record
from spillover.store.run_folder import RunFolder

REPORT = "report.html"
RESULTS = "results.csv"
WRITTEN = ".written.json"
SECTIONS = (
    "Audit", "Regimes", "Transfer", "Claims", "Architecture", "White-box", "Mechanism", "Gallery",
    "Training", "Settings",
)  # fmt: skip


def write_report(summary: Summary, folder: Path) -> None:
    record = summary.record
    write_atomically(folder / RESULTS, to_csv(summary.results))
    title = f"Audit of {summary.audit.model}" if summary.audit else "Spillover report"
    _write_page(
        folder, _plots(summary), all_tables(summary), title=title,
        finding=finding(summary) or ["The models were trained; nothing was measured on them."],
        notes=record.notes, environment=record.environment, settings=record.settings,
    )  # fmt: skip


def rebuild_report(path: Path) -> Path:
    """Of a run folder, or of a trained model."""
    if trained_format.is_trained(path):
        record = trained_format.read_finished(path)
        with trained_format.owned(path):
            write_training_report(record, path)
    else:
        folder = RunFolder(path)
        folder.check()
        with folder.owned():
            write_report(Summary(read_record(folder)), path)
    return path / REPORT


def _plots(summary: Summary) -> Iterator[Plot]:
    for draw in (
        charts.audit_bars, charts.dose, heatmaps.heatmaps, charts.transfer_curves,
        charts.strength_and_cost, charts.architecture_trend, charts.white_box_curves,
        pictures.attributions, charts.agreement, pictures.gallery,
    ):  # fmt: skip
        yield from draw(summary)
    trained = {name: model.trained for name, model in summary.models.items() if model.trained}
    yield from charts.training_curves({name: record["history"] for name, record in trained.items()})


def training_finding(record: dict[str, Any]) -> list[str]:
    best, robust = record["best"], record["best"]["held_out_pgd_accuracy"]
    sentence = (
        f"{record['arch']} ({record['method']}) reached {best['held_out_accuracy']:.1f}% on "
        f"{record['images']['held_out']:,} held-out training images"
        + ("" if robust is None else f", and {robust:.1f}% under PGD at its training budget")
        + f", in epoch {best['epoch']}."
    )
    sentences = [sentence]
    if record["stopped"]:
        sentences.append(f"Training stopped early: {record['stopped']}.")
    if gained_no_robustness(record):
        sentences.append("It is not robust. Train for longer, or with a smaller budget.")
    return sentences


def write_training_report(record: dict[str, Any], folder: Path) -> None:
    settings = {key: value for key, value in record.items() if key not in {"history", "versions"}}
    _write_page(
        folder, charts.training_curves({record["arch"]: record["history"]}), [],
        title=f"Training of {record['arch']}", finding=training_finding(record), notes=[],
        environment=record["versions"], settings=json.dumps(settings, indent=1, ensure_ascii=False),
    )  # fmt: skip


def _write_page(folder: Path, plots: Iterable[Plot], tables: list[Table], **text: Any) -> None:
    files: dict[str, bytes | str] = {}
    shown = []
    with styled():
        for plot in plots:
            png = files[f"figures/{plot.name}.png"] = plot.render("png")
            files[f"figures/{plot.name}.pdf"] = plot.render("pdf")
            shown.append(
                {
                    "section": plot.section,
                    "caption": plot.caption,
                    "png": base64.b64encode(png).decode(),
                    "width": round(100 * plot.figure.get_figwidth()),
                }
            )
    for table in tables:
        files[f"tables/{table.name}.csv"] = to_csv(table.numbers)
        files[f"tables/{table.name}.tex"] = to_latex(table.shown)
    _replace_files(folder, files)

    used = {"Settings", *(table.section for table in tables), *(each["section"] for each in shown)}
    source = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        sections=[section for section in SECTIONS if section in used],
        pictures=shown,
        tables=tables,
        numeric_columns=numeric_columns,
        **text,
    )
    write_atomically(folder / REPORT, page)


def _replace_files(folder: Path, files: dict[str, bytes | str]) -> None:
    """A figure of an earlier study must not pass for this one's; a user's own files stay."""
    index = folder / WRITTEN
    for name in set(read_json(index) if index.exists() else ()) - files.keys():
        if Path(name).parent.name in {"figures", "tables"}:
            (folder / Path(name).parent.name / Path(name).name).unlink(missing_ok=True)
    write_json(index, list(files))
    for name, content in files.items():
        write_atomically(folder / name, content)
