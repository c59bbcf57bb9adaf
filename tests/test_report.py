import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import records
import toys

import spillover
from spillover.analysis.summary import Summary
from spillover.report import charts, heatmaps
from spillover.report.page import write_report
from spillover.report.style import styled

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
    models = records.twins([f"tf_efficientnetv2_b{index}.in21k_ft_in1k" for index in range(archs)])
    summary = Summary(records.simulated(models, lambda s, t: 0.5, 4, np.random.default_rng(0)))
    with styled():
        figure = next(heatmaps.heatmaps(summary)).figure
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
        with styled():
            return list(charts.dose(Summary(records.record_of(models, cells))))

    (plot,) = drawn(0, 1, 4)
    assert plot.figure.axes[0].lines[0].get_xydata().round().tolist() == [[0, 50], [1, 50], [4, 50]]
    assert not drawn(1, 0, 1, 4)


def test_an_audit_draws_the_scorecards_figures(data, cards):
    results = spillover.audit(
        cards[2], data, panel=cards[:2], attacks="fgsm", eps="13/255", steps=2, out="run"
    )
    card = results.scorecard
    rivals = card.propensities[card.propensities.surrogate != "c"]
    with styled():
        drawn = {plot.name: plot.figure.axes[0] for plot in charts.audit_bars(results.summary)}
    widths = {name: [bar.get_width() for bar in ax.patches] for name, ax in drawn.items()}
    assert widths["resistance"] == pytest.approx(card.resistance.accuracy.tolist())
    assert widths["propensity"] == pytest.approx(rivals.success_rate.tolist())
    assert Path("run/figures/resistance.png").exists()
