import itertools
import re
import shutil
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import records
import toys

import spillover
from spillover.analysis.summary import Summary
from spillover.models.info import ModelInfo
from spillover.report import charts, heatmaps
from spillover.report.drawing import fonts
from spillover.report.page import write_report
from spillover.report.plot import Plot

pytestmark = pytest.mark.figures
HOSTILE = "=<script>$x_1$ & 50%#</script>"


def test_a_study_gets_the_papers_figures_and_a_rerun_drops_stale_ones(data, cards):
    transfer = {
        "surrogates": cards,
        "targets": cards,
        "attacks": ["fgsm", "mi-fgsm"],
        "eps": ["8/255", "12/255"],
    }
    spillover.Study(data=data, limit=8, steps=2, transfer=transfer, explain={"models": cards}).run(
        "run"
    )
    drawn = {path.stem for path in Path("run/figures").glob("*.pdf")}
    assert drawn >= {
        "heatmap-fgsm-8",
        "attacks-12",
        "cost-12",
        "white-box",
        "gallery",
        "attributions",
        "transfer-by-budget",
    }
    page = Path("run/report.html").read_text()
    assert page.count("<img") == len(drawn) and not re.search(r"(src|href)=\"(?!data:|#)", page)
    Path("run/figures/mine.pdf").touch()
    spillover.explain(cards, data, limit=4, out="run")
    assert {path.stem for path in Path("run/figures").glob("*.pdf")} == {"attributions", "mine"}


def test_targeted_attacks_are_drawn_by_their_own_measure(data, cards):
    results = spillover.transfer(
        data, surrogates=cards[0], targets=cards[:2], attacks="fgsm,targeted=true", norm="l2",
        eps=[0.8, 2], limit=8, out="run",
    )  # fmt: skip
    reached = results.table.groupby("role").targeted_success
    for name, role in (("transfer-by-budget", "transfer"), ("white-box-l2", "white-box")):
        drawn = results.figure(f"{name}-targeted").axes[0].lines[0].get_ydata()
        assert drawn.tolist() == reached.get_group(role).tolist()
    assert any("(goal)" in text.get_text() for text in results.figure("gallery").axes[0].texts)


def test_users_names_stay_text(data):
    model = spillover.load_model(toys.matcher(), name=HOSTILE)
    results = spillover.transfer(
        data, surrogates=model, targets=toys.matcher(1), attacks="fgsm", out="run"
    )
    for page in (Path("run/report.html").read_text(), results._repr_html_()):
        assert "<script>" not in page and "&lt;script&gt;" in page
    assert pd.read_csv("run/results.csv").surrogate.dropna().tolist() == ["'" + HOSTILE]
    assert r"\$x\_1\$ \& 50\%\#" in Path("run/tables/matrix-fgsm-16.tex").read_text()
    assert HOSTILE in set(results.predictions.surrogate)


@pytest.mark.parametrize("archs", [1, 4, 36])
def test_heatmap_labels_are_neither_clipped_nor_overlapping(archs):
    models = records.twins(
        [f"tf_efficientnetv2_b{index}.a_very_long_tag" for index in range(archs)]
    )
    summary = Summary(records.simulated(models, lambda s, t: 0.5, 4, np.random.default_rng(0)))
    figure = next(heatmaps.heatmaps(summary)).figure()
    figure.draw_without_rendering()
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert all(figure.bbox.contains(*b.p0) and figure.bbox.contains(*b.p1) for b in boxes)
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_the_page_opens_with_the_finding(tmp_path):
    models = records.twins(["a", "b", "vit"])
    record = records.simulated(
        models, lambda s, t: 0.2 + 0.4 * (s.training == "ST"), 200, np.random.default_rng(0)
    )
    write_report(Summary(record), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert re.search(
        r"left (39|40|41)\.\d points less accuracy.*supported", page[: page.index("<img")]
    )
    assert (tmp_path / "figures/architecture-trend.png").exists()
    assert "not testable" not in page and page[: page.index("<details")].count("<img") == 1


def test_a_run_folder_of_format_1_still_opens_whole(cli):
    shutil.copytree(Path(__file__).parent / "released/run-format-1", "run")
    released = pd.read_csv("run/results.csv")
    assert cli("report", "run").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("run/results.csv")[released.columns], released)
    assert Path("run/figures/gallery.png").exists()


def test_regimes_are_plotted_only_when_each_has_its_own_budget():
    def drawn(*levels):
        models = {f"m{i}": records.trained(f"m{i}", level, 0) for i, level in enumerate(levels)}
        models["m0"].trained["options"]["epochs"] = 9
        cells = [records.cell(name, name, np.arange(10) < 5, "pgd") for name in models]
        return list(charts.dose(Summary(records.record_of(models, cells))))

    (plot,) = drawn(0, 1, 4)
    assert plot.figure().axes[0].lines[0].get_xydata().round().tolist() == [
        [0, 50],
        [1, 50],
        [4, 50],
    ]
    assert not drawn(1, 0, 1, 4)


def test_an_audit_shows_its_figures_and_real_examples_from_the_record_alone(data, cards):
    spillover.audit(
        cards[2], data, panel=cards[:2], attacks="fgsm", eps="13/255", steps=2, limit=16, out="run"
    )
    shutil.rmtree("run/jobs")
    results = spillover.Results("run")
    card = results.scorecard
    rivals = card.propensities[card.propensities.surrogate != "c"]

    def widths(figure):
        return [bar.get_width() for bar in figure.axes[0].patches[1::2]]

    assert widths(results.figure("resistance")) == pytest.approx(card.resistance.accuracy.tolist())
    assert widths(results.figure("propensity")) == pytest.approx(rivals.success_rate.tolist())
    white_box = card.white_box.set_index((255 * card.white_box.eps).round()).accuracy
    expected = [card.clean.value, card.worst_case.value, white_box[1], white_box[13]]
    assert widths(results.figure()) == widths(card.figure()) == pytest.approx(expected)

    sheet = results.figure("examples").axes[0]
    clean, altered = np.split(np.array([image.get_array() for image in sheet.images], float), 2)
    assert np.abs(255 * altered - clean).max() == pytest.approx(13, abs=1e-3)
    rows = results.predictions.query("target == 'c' and surrogate == @card.most_dangerous")
    answers = [text.get_text()[2:] for text in sheet.texts[-4:]]
    assert answers == [toys.CLASSES[index] for index in rows.prediction[:4]]
    assert Path("run/figures/examples.png").exists()


def test_only_what_changed_is_drawn_again(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(Plot, "files", lambda p: drawn.append(p.name) or [p.key.encode()] * 2)
    record = records.simulated(records.twins("ab"), lambda s, t: 0.5, 20, np.random.default_rng(0))

    def redrawn():
        drawn.clear()
        write_report(Summary(record), tmp_path)
        return sorted(drawn)

    assert len(redrawn()) > 2
    page = (tmp_path / "report.html").read_bytes()
    assert redrawn() == [] and page == (tmp_path / "report.html").read_bytes()
    own = next(cell for cell in record.cells if cell.role == "white-box")
    own.predictions = np.ones(20, int)
    assert redrawn() == ["heatmap-mig-16", "robustness"]
    (tmp_path / "figures/robustness.pdf").write_bytes(b"cut")
    (tmp_path / "figures/training-types.png").unlink()
    assert redrawn() == ["robustness", "training-types"]


@pytest.mark.parametrize("has_font", [False, True])
def test_no_name_is_drawn_as_boxes(has_font, monkeypatch, request):
    """A letter that matplotlib's STIX font has and its main font lacks stands in for Chinese."""
    stix = str(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", lambda: [stix] * has_font)
    request.addfinalizer(fonts.fonts_for.cache_clear)
    name = "\N{HIRAGANA LETTER NO}"
    record = records.record_of(
        {name: ModelInfo(name)}, [records.cell(name, name, records.first(5))]
    )
    (plot,) = charts.white_box(Summary(record))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        plot.files()
    (label,) = plot.figure().axes[0].get_yticklabels()
    assert label.get_text() == (name if has_font else "[1]")
    assert (f"[1] is {name}" in plot.legend) != has_font


def test_only_models_that_the_study_trained_get_training_curves():
    record = records.dosed({0: 50, 1: 40})
    for name in ("net0", "net1"):
        record.models[name].trained["history"] = [{"epoch": 1, "held_out_accuracy": 50}]
    assert "training" not in records.opened(record, Path("shipped")).figure_names
    record.trained_here = ["net1"]
    figure = records.opened(record, Path("trained")).figure("training")
    assert [ax.get_title() for ax in figure.axes] == ["net1"]
