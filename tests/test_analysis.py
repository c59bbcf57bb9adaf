from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import records
import scipy.stats
import torch
import toys

import spillover
from spillover.analysis import claims
from spillover.analysis.intervals import Measure, wilson
from spillover.analysis.summary import Summary

MODELS = records.twins(["resA", "resB", "denA", "vitA"])


def verdicts(record):
    table = Summary(record).claims
    return table[table.part == ""].set_index("claim")


def test_table_4_gives_the_papers_table_1(shared):
    table = pd.read_csv(shared / "paper/table4.csv").dropna()
    cells = [
        records.cell(
            f"{r.surrogate}-{r.surrogate_training}", f"{r.target}-{r.target_training}",
            np.arange(2000) < round(20 * r.accuracy),
        )
        for r in table.itertuples()
    ]  # fmt: skip
    summary = Summary(records.record_of(records.twins({*table.surrogate, *table.target}), cells))
    means = summary.means.set_index(["group", "surrogate_training", "target_training"]).accuracy
    found = [means["all", s, t] for s in ("AT", "ST") for t in ("AT", "ST")]
    assert found == pytest.approx([13.16, 26.58, 48.09, 32.88], abs=0.005)
    assert means["CNN→CNN", "AT", "AT"] == pytest.approx(9.02, abs=0.005)
    assert summary.claims.pairs_agree[:2].tolist() == [32, 27]


@pytest.mark.parametrize(("right", "count"), [(0, 10), (3, 10), (1, 1), (1700, 2000)])
def test_wilson_matches_scipy(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson(np.arange(count) < right)[1:] == pytest.approx(100 * np.array(expected))


def test_the_paired_bootstrap_matches_scipys():
    random = np.random.default_rng(0)
    first = random.normal(size=400)
    second = first + random.normal(0.1, 0.2, 400)
    a, b = (Measure.of(values, np.arange(400), 400) for values in (first, second))
    expected = scipy.stats.bootstrap(
        (first - second,), np.mean, method="percentile", random_state=0
    )
    assert (a - b).estimate()[1:] == pytest.approx(tuple(expected.confidence_interval), abs=0.002)


@pytest.mark.parametrize("effect", [0.0, 0.1])
def test_intervals_cover_and_no_effect_is_inconclusive(effect):
    random, covered, found = np.random.default_rng(0), [], []
    for _ in range(300):
        record = records.simulated(
            MODELS, lambda s, t: 0.4 - effect * (s.training == "AT"), 150, random
        )
        summary = Summary(record)
        finding = claims.twin_advantage(summary, summary.matrices[0].pairs)
        covered.append(finding.effect.low <= 100 * effect <= finding.effect.high)
        found.append(finding.verdict)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert found.count("supported" if effect else "inconclusive") >= 0.92 * 300


def test_each_claim_is_judged_by_itself():
    def accuracy(s, t):
        groups = {"ATAT": 0.1, "ATST": 0.5, "STAT": 0.7, "STST": 0.3}
        return groups[s.training + t.training]

    table = verdicts(records.simulated(MODELS, accuracy, 500, np.random.default_rng(0)))
    assert table.verdict.to_dict() == {
        "1": "supported", "2": "contradicted", "3": "supported", "4": "inconclusive",
        "5": "inconclusive", "6a": "not testable", "6b": "not testable", "7": "not testable",
    }  # fmt: skip
    assert table.effect["1"] == pytest.approx(60, abs=3) and table.pairs["1"] == 12


def test_one_strong_twin_or_too_few_twins_prove_nothing():
    random = np.random.default_rng(0)

    def one_sided(s, t):
        return 0.5 + (s.training == "AT") * (-0.45 if s.arch == "resA" else 0.05)

    table = verdicts(records.simulated(MODELS, one_sided, 2000, random))
    assert table.effect_low["1"] > 0 and table.verdict["1"] == "inconclusive"
    two = records.twins(["a", "b"])
    table = verdicts(
        records.simulated(two, lambda s, t: 0.2 + 0.5 * (s.training == "ST"), 500, random)
    )
    assert table.effect_low["1"] > 0 and table.verdict["1"] == "inconclusive"


def test_white_box_and_twin_cells_stay_out_of_means():
    record = records.simulated(
        MODELS, lambda s, t: float(s.arch != t.arch), 30, np.random.default_rng(0)
    )
    assert set(Summary(record).means.accuracy) == {100}


def test_attacks_are_compared_on_matching_cells():
    record = records.simulated(MODELS, lambda s, t: 0.2, 300, np.random.default_rng(0))
    for attack, eps, share in (
        ("pgd", 16, 0.6),
        ("mig-shared", 16, 0.2),
        ("mig-shared", 4, 0.9),
        ("mig", 4, 0.5),
    ):
        right = np.arange(300) < 300 * share
        record.cells += [records.cell(s, "vitA-ST", right, attack, eps / 255) for s in MODELS]
    table = verdicts(record)
    assert (table.verdict["6a"], table.verdict["6b"]) == ("supported", "contradicted")
    assert table.effect["6b"] == pytest.approx(-40)


def test_similarities_are_cosines_of_the_attributions(data, cards):
    row = spillover.explain(cards[:2], data, out="run").similarities.iloc[0]
    images, labels = toys.tensors(64)
    maps = (
        spillover.attacks.integrated_gradients(toys.matcher(s), images, labels).sum(1).flatten(1)
        for s in (0, 1)
    )
    assert row.attribution == pytest.approx(float(torch.cosine_similarity(*maps).mean()), abs=1e-3)


def test_regimes_pool_seeds_and_nothing_else():
    models, cells = records.twins(["resA", "denA"]), []
    left = {(0, 0): 40, (0, 1): 50, (2, 0): 10, (2, 1): 30, (4, 0): 5}
    for (level, seed), accuracy in left.items():
        name = f"net{level}-seed{seed}"
        models[name] = records.trained(name, level, seed)
        cells += [
            records.cell(name, "denA-AT", np.arange(100) < accuracy),
            records.cell(name, "denA-ST", np.arange(100) < 2),
            records.cell(name, "resA-AT", np.ones(100, bool)),
            records.cell(name, name, np.arange(100) < 10 * level, "pgd"),
        ]
    table = Summary(records.record_of(models, cells)).regimes.set_index(["measure", "regime"])
    on_robust = table.loc["transfer to AT", ["seeds", "accuracy", "lowest_seed", "highest_seed"]]
    assert on_robust.T.to_dict("list") == {
        "net0": [2, 45, 40, 50], "net2": [2, 20, 10, 30], "net4": [1, 5, 5, 5],
    }  # fmt: skip
    assert table.loc["white-box"].accuracy.tolist() == [0, 20, 40]
    assert (255 * table.loc["white-box"].training_eps).round().tolist() == [0, 2, 4]
    for name in ("net0-seed1", "net2-seed1", "net4-seed0"):
        models[name] = replace(models[name], trained={})
    assert Summary(records.record_of(models, cells)).regimes.empty
