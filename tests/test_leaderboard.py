"""The leaderboard on records that can be worked out by hand, and the costs that it shows."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import records
from scipy.ndimage import gaussian_filter

import spillover
from spillover.report import terminal
from spillover.report.labels import DisplayNames
from spillover.report.page import write_report
from spillover.study.run import crafting
from spillover.study.run.distortion import distortion


def opened(record):
    return records.opened(record, Path("run"))


def test_rows_are_success_rates_against_the_best_baseline():
    left = {"pgd": {"a": 40, "b": 90}, "my:attack": {"a": 10, "b": 50}, "dim": {"a": 30, "b": 40}}
    left["torchattack:X"] = {"a": 20, "b": 50}
    record = records.rivals(left, clean={"a": 50})
    record.cells += [
        replace(c, defence="jpeg", predictions=0 * c.predictions) for c in record.cells
    ]
    record.cells += [records.cell("", "s-ST", records.first(100), "clean", 0.0)]
    record.cells += [records.cell("s-ST", "s-ST", records.first(0), attack) for attack in left]
    results = opened(record)
    board = results.leaderboard().set_index("attack")
    assert board.success_rate.to_dict() == {
        "my:attack": 65,
        "torchattack:X": 55,
        "dim": 50,
        "pgd": 15,
    }
    assert board.index[0] == "my:attack" and board.difference.tolist() == [10, 0, -5, -40]
    assert board.loc["dim", ["a", "b", "a behind jpeg", "s-ST"]].tolist() == [40, 60, 0, 100]
    assert board.defended.tolist() == [0] * 4 and board.accuracy["dim"] == 35
    own = board.loc["my:attack"]
    # The two intervals overlap, so only pairing tells the attacks apart.
    assert (
        own.difference_low > 0 and own.success_rate_low < board.success_rate_high["torchattack:X"]
    )
    assert results.finding.startswith("my:attack comes first of 4 attacks, with a mean success")
    assert "10.0 points above torchattack:X." in results.finding


def test_attacks_meet_on_the_same_models_and_images():
    record = records.rivals({"a": {"t": 50, "u": 0}, "b": {"t": 10}, "c": {"t": 0}})
    record.cells.pop()
    record.cells.append(records.cell("u", "t", records.first(0), "c"))
    short = next(cell for cell in record.cells if cell.attack == "b")
    short.images, short.predictions = short.images[:40], short.predictions[:40]
    results = opened(record)
    board = results.leaderboard()
    assert board[["attack", "n", "t"]].to_numpy().tolist() == [["b", 40, 75], ["a", 40, 0]]
    assert "u" not in board and "other models: c." in repr(results)
    assert board.success_rate_high[1] > 5


def test_only_seeds_are_pooled():
    attacks = {
        "dim": {"name": "dim", "seed": 0},
        "dim(seed=1)": {"name": "dim", "seed": 1},
        "long": {"name": "dim", "seed": 2, "steps": 50},
        "one": {"name": "<f from Python>"},
        "two": {"name": "<f from Python>"},
    }
    left = {label: {"t": 10 * kept} for kept, label in enumerate(attacks, 1)}
    board = opened(records.rivals(left, attacks=attacks)).leaderboard()
    assert board.attack.tolist() == ["dim", "long", "one", "two"]
    found = board.loc[0, ["seeds", "success_rate", "lowest_seed", "highest_seed"]]
    assert found.tolist() == [2, 85, 80, 90]


def test_a_targeted_attack_shows_targeted_success_everywhere():
    record = records.rivals({"aimed": {"t": 0}, "other": {"t": 10}, "plain": {"t": 50}})
    record.cells.append(records.cell("s-ST", "s-ST", records.first(0), "aimed"))
    for cell in (cell for cell in record.cells if cell.attack in ("aimed", "other")):
        cell.goals = np.where(records.first(30), 1, 2)
    results = opened(record)
    board = results.leaderboard().set_index("attack")
    assert board.success_rate.to_dict() == {"plain": 50, "aimed": 30, "other": 20}
    assert board.targeted.tolist() == [False, True, True]
    assert results.matrix("aimed").loc["t", ["clean", "s-ST"]].tolist() == [0, 30]
    assert results.mean(results.table.attack == "aimed").value == 30
    assert results.white_box["aimed 16/255 (targeted success)"].tolist() == [30]
    write_report(results.summary, results.folder)
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "targeted success of 30.0%" in page and ">90.0" not in page
    record.cells = [cell for cell in record.cells if cell.attack in ("clean", "aimed")]
    assert "targeted success from 0.0% to 30.0%" in opened(record).finding


def test_a_wide_board_fits_a_page_and_a_terminal(capsys, monkeypatch):
    targets = [f"owner/target{index}.a1_in1k" for index in range(30)]
    left = {"weak": dict.fromkeys(targets, 60), "strong": dict.fromkeys(targets, 25)}
    results = opened(records.rivals(left))
    write_report(results.summary, results.folder)
    latex = Path("run/tables/leaderboard-16.tex").read_text()
    assert latex.count(r"\textbf{75.0}") == 30 and r"\textbf{40" not in latex
    assert max(line.count("&") for line in latex.splitlines()) < 20 and "owner" not in latex
    assert targets[0] in Path("run/tables/leaderboard-16.csv").read_text()
    monkeypatch.setattr(terminal, "console", lambda: terminal.Console(width=80))
    terminal.print_results(results)
    words = capsys.readouterr().out.split()
    assert words.count("40.0") == 31 and "target29" in words


def test_display_names_stay_distinct():
    names = ["zoo/a", "zoo/b", "new/b", "ViT-Tiny/16-st", "zoo/c+vit.augreg_in21k_ft_in1k"]
    assert [*map(DisplayNames(names), names)] == ["a", *names[1:4], "c+vit"]


@pytest.mark.parametrize("side", [11, 200])
def test_ssim_is_wangs(side):
    random = np.random.default_rng(0)
    clean = gaussian_filter(random.random((3, side, side + 2, 3)), (0, 1, 1, 0)) * 255
    x, y = clean.astype(np.uint8), (0.8 * clean + 20 * random.random(clean.shape)).astype(np.uint8)

    def mean(values):
        return gaussian_filter(values, (0, 1.5, 1.5, 0), truncate=3.5)[:, 5:-5, 5:-5]

    a, b, c1, c2 = x / 255, y / 255, 0.01**2, 0.03**2
    variances = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
    top = (2 * mean(a) * mean(b) + c1) * (2 * (mean(a * b) - mean(a) * mean(b)) + c2)
    expected = (top / (mean(a) ** 2 + mean(b) ** 2 + c1) / (variances + c2)).mean((1, 2, 3))
    for examples in (y, b.astype(np.float32)):
        assert distortion(examples, x)["ssim"] == pytest.approx(expected, abs=1e-5)
    assert "ssim" not in distortion(y[:, :10], x[:, :10])


def test_a_set_keeps_its_seconds_and_an_older_one_has_none(data, cards, work, monkeypatch):
    clock = count(step=4)
    monkeypatch.setattr(crafting, "time", SimpleNamespace(perf_counter=lambda: next(clock)))

    def run():
        transfer = {"surrogates": cards[0], "targets": cards[1], "attacks": "fgsm"}
        robustness = {"models": cards[0], "attacks": ["fgsm", "pgd"], "eps": "16/255"}
        study = spillover.Study(
            data=data, limit=8, steps=1, transfer=transfer, robustness=robustness
        )
        return study.run("run")

    results = run()
    assert results.leaderboard().seconds.tolist() == [4 / 8]
    pictures, ssim = (
        results.summary.record.pictures,
        results.table.set_index(["attack", "target"]).ssim,
    )
    first = distortion(pictures["gallery_crafted"][0].astype(np.uint8), pictures["gallery_clean"])
    assert ssim["fgsm", "b"] == ssim["fgsm", "a"] == pytest.approx(first["ssim"].mean(), abs=0.02)
    assert ssim["clean", "b"] == 1 > ssim["noise", "b"] and np.isnan(ssim["worst", "a"])
    for shard in Path("run/jobs").glob("craft-*/*.npz"):
        with np.load(shard) as arrays:
            older = {name: arrays[name] for name in arrays if name not in ("seconds-0", "ssim-0")}
        np.savez(shard, **older)
    work.crafted.clear()
    board = run().leaderboard()
    assert not work.crafted and board.seconds.isna().all() and board.ssim[0] == ssim["fgsm", "b"]


def test_clean_errors_can_count_as_successes():
    record = records.rivals({"pgd": {"a": 40, "b": 90}, "dim": {"a": 10, "b": 50}}, {"a": 50})
    board = records.opened(replace(record, count_clean_errors=True), Path("run")).leaderboard()
    assert board[["success_rate", "a", "b"]].to_numpy().tolist() == [[70, 90, 50], [35, 60, 10]]
