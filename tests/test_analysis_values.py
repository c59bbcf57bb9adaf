"""Figures of the analysis on records small enough to work out by hand."""

from itertools import product

import numpy as np
import pytest
import records
from test_analysis import verdicts

from spillover.analysis import claims
from spillover.analysis.intervals import Measure
from spillover.analysis.summary import Summary


def bits(text):
    return np.array([*text]) == "1"


def test_success_and_controls_are_on_the_targets_clean_correct_images():
    cells = [
        records.cell("", "b-ST", bits("1111100000"), "clean", 0.0),
        records.cell("", "b-ST", bits("1111000000"), "noise"),
        records.cell("a-ST", "b-ST", bits("1000010000")),
    ]
    summary = Summary(records.record_of(records.twins("ab"), cells))
    assert summary.results.success_rate.tolist() == [0, 20, 80]
    row = summary.means.iloc[0]
    assert (row.accuracy, row.success_rate) == (20, 80)
    assert (row.clean_accuracy, row.noise_accuracy) == (50, 40)


def test_groups_are_named_from_the_surrogate_to_the_target():
    models = records.twins(["resSmall", "vitLarge"])
    cells = [
        records.cell("resSmall-ST", "vitLarge-AT", np.arange(10) < 9),
        records.cell("vitLarge-AT", "resSmall-ST", np.arange(10) < 2),
    ]
    means = Summary(records.record_of(models, cells)).means
    found = means.set_index(["group", "surrogate_training"]).accuracy
    assert found["smaller→larger", "ST"] == found["CNN→ViT", "ST"] == 90
    assert found["larger→smaller", "AT"] == found["ViT→CNN", "AT"] == 20
    assert set(means.group[means.by == "family"]) == {"different family"}


@pytest.mark.parametrize(("kin", "verdict"), [(0.2, "supported"), (0.8, "contradicted")])
def test_claim_5_favours_less_accuracy_within_a_family(kin, verdict):
    models = records.twins(["resA", "resB", "denA", "denB"])
    record = records.simulated(
        models, lambda s, t: kin if s.family == t.family else 0.5, 400, np.random.default_rng(0)
    )
    table = verdicts(record)
    assert table.verdict["5"] == verdict
    assert table.effect["5"] == pytest.approx(100 * (0.5 - kin), abs=4)


@pytest.mark.parametrize(("robust", "verdict"), [(0.6, "supported"), (0.1, "contradicted")])
def test_claim_7_favours_a_higher_cosine_among_robust_models(robust, verdict):
    models = records.twins(["a", "b", "c"])
    record = records.simulated(models, lambda s, t: 0.5, 30, np.random.default_rng(0))
    both = [s.training == t.training == "AT" for s, t in product(models.values(), repeat=2)]
    cosines = np.where(both, robust, 0.3).reshape(6, 6, 1) + np.linspace(-0.1, 0.1, 30)
    record.explained = list(models)
    record.pictures = {"attribution_cosine": cosines, "gradient_cosine": -cosines}
    table = verdicts(record)
    assert table.verdict["7"] == verdict and table.effect["7"] == pytest.approx(robust - 0.3)


def test_agreement_is_correlated_with_the_success_rate():
    models, names = records.twins("abc"), ["a-ST", "b-ST", "c-ST"]
    alike = np.array([[1, 0.2, 0.4], [0.2, 1, 0.6], [0.4, 0.6, 1]])
    cells = [records.cell("", name, np.ones(10, bool), "clean", 0.0) for name in names]
    cells += [
        records.cell(names[s], names[t], np.arange(10) >= 10 * alike[s, t] - 0.5)
        for s, t in product(range(3), repeat=2)
    ]
    record = records.record_of(models, cells)
    record.explained = names
    record.pictures = {"attribution_cosine": alike[..., None], "gradient_cosine": -alike[..., None]}
    row = Summary(record).correlations.iloc[0]
    assert (row.pairs, row.attribution, row.gradient) == pytest.approx((6, 1, -1))


def test_a_verdict_needs_twenty_images_and_an_interval_clear_of_zero():
    def judged(values):
        measure = Measure.of(np.array(values, float), np.arange(len(values)), len(values))
        return claims.judge({unit: [measure] for unit in "abc"}).verdict

    assert (judged([1] * 20), judged([1] * 19)) == ("supported", "inconclusive")
    assert judged([1, -0.9] * 20) == judged([-1, 0.9] * 20) == "inconclusive"
