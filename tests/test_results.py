"""Results and Scorecard, as a notebook meets them."""

import doctest
import inspect
from dataclasses import replace
from pathlib import Path

import pytest
import records

import spillover
from spillover import SpilloverError
from spillover.report.page import rebuild_report
from spillover.report.scorecard import Scorecard


@pytest.fixture
def results():
    record = records.rivals({"pgd": {"a": 40, "b": 90}, "mi-fgsm": {"a": 10, "b": 50}}, {"a": 50})
    record.cells = [replace(cell, eps=cell.eps / 2) for cell in record.cells]
    record.cells += [
        replace(c, defence="jpeg", predictions=0 * c.predictions) for c in record.cells
    ]
    return records.opened(record, Path("runs/attacks"))


def test_matrix_never_picks_an_attack(results):
    with pytest.raises(SpilloverError, match="pgd at 8/255, mi-fgsm at 8/255. Choose"):
        results.matrix()
    assert results.matrix("pgd")["s-ST"].tolist() == [40, 90]
    assert results.matrix("pgd", defence="jpeg")["s-ST"].tolist() == [100, 100]
    assert results.matrix("pgd", measure="success_rate")["s-ST"].tolist() == [20, 10]


def test_means_and_differences_of_success_rates(results):
    rows = results.table
    pgd, momentum = ((rows.attack == name) & (rows.defence == "") for name in ("pgd", "mi-fgsm"))
    assert results.mean(pgd).value == 65
    assert results.mean(pgd, "success_rate").value == rows.success_rate[pgd].mean() == 15
    lead = results.difference(momentum, pgd, "success_rate")
    assert 35 < lead.low < lead.value == 50 < lead.high < 65
    for measure, message in (("success", "mean 'success_rate'"), ("targeted_success", "have no")):
        with pytest.raises(SpilloverError, match=message):
            results.mean(pgd, measure)


def test_each_figure_and_table_is_at_hand_by_name(results):
    points = [line.get_xydata().tolist() for line in results.figure().axes[0].lines]
    assert points == [[[20, 65]], [[20, 15]]] and results.figure_names == ["cost-8"]
    assert results.figure()._repr_png_().startswith(b"\x89PNG")
    assert results.frame("leaderboard-8").equals(results.leaderboard())
    rebuild_report(results.folder)
    assert sorted(results.table_names) == sorted(
        f.stem for f in results.folder.glob("tables/*.csv")
    )
    with pytest.raises(SpilloverError, match="Did you mean 'cost-8'"):
        results.figure("cost")


def test_they_display_their_answer_and_their_table(results):
    card = records.opened(records.audited({"<i>": (90, 30, 20, 45)}), Path("audit")).scorecard
    for shown in (repr(results), results._repr_html_()):
        assert "mi-fgsm comes first" in shown and "80.0" in shown
    for shown in (repr(card), card._repr_html_()):
        assert "With the weights" in shown and "30.0 [21.9, 39.6]" in shown
    assert "<i>" not in card._repr_html_() and len(repr(card).splitlines()) < 20


@pytest.mark.parametrize("kind", [spillover.Results, Scorecard])
def test_every_member_has_a_docstring_whose_examples_run(kind, results):
    records.opened(records.audited({"net": (90, 30, 20, 45)}), Path("runs/audit"))
    members = [kind, *(member for name, member in vars(kind).items() if name[0] != "_")]
    names = {"spillover": spillover}
    for member in members:
        for example in doctest.DocTestParser().get_examples(inspect.cleandoc(member.__doc__)):
            exec(example.source, names)
    assert list(Path().glob("*.pdf" if kind is Scorecard else "*.svg"))
