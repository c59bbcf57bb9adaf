"""What each kind of page says before anything is unfolded."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import records
import tomli_w

from spillover.report.page import write_report

MODEL = {"net": (90, 30, 20, 45)}


def first_screen(record):
    results = records.opened(record, Path("run"))
    write_report(results.summary, results.folder)
    page = Path("run/report.html").read_text(encoding="utf-8")
    unfolded = page[page.index("<body") : page.index("<details")].replace("</p", "\n</p")
    return html.unescape(re.sub("<[^>]*>", "", unfolded))


def commands(text):
    return [shlex.split(line) for line in re.findall("spillover .*", text)]


def test_an_audit_makes_three_statements_and_says_where_the_model_stands():
    text = first_screen(records.audited(MODEL, min_clean=70, min_resistance=25))
    for expected in (
        "Fails 1 of 2 gates: net gets 90.0% of 100 images right, and 2.0% once",
        "min-clean passes: clean accuracy is 90.0",
        "min-resistance fails",
        "from 90.0% to 30.0% at 16/255",
        "to 20.0% at 4/255 and 2.0% at 16/255",
        "get 50.0% of their right answers wrong",
        "ranks 2 of 3 models for accuracy",
        "ranks 1 of 3 for least harm",
        "with --limit 289",
    ):
        assert expected in text
    assert "surrogate" not in text and not Path("run/tables/claims.csv").exists()


def test_a_large_audit_with_every_gate_stays_under_600_words():
    panel = [f"{kind}{index}" for kind in ("standard", "robust") for index in range(7)]
    gates = {"min_clean": 85, "min_resistance": 25, "max_propensity": 55, "max_regression": 1}
    gates |= {"min_white_box": 18, "white_box_eps": 4 / 255}
    text = first_screen(records.audited(MODEL | {"old": MODEL["net"]}, panel, **gates))
    assert "with the weights at 4/255 is 20.0" in text
    assert text.count(" fails: ") == 9 and len(text.split()) < 600


def test_what_was_not_measured_is_said_with_its_remedy():
    weak = first_screen(records.audited(MODEL, ["standard"]))
    alone = first_screen(records.audited(MODEL, []))
    assert "understated" in weak and "--train-panel" in commands(weak)[0]
    assert "Without the weights: not measured" in alone
    assert "--train-panel" not in first_screen(records.audited(MODEL))


def test_names_and_paths_stay_text_in_commands_and_markdown():
    name, path = "<b>[x](y) @all | `z`", "/models/it's $(here) ```.toml"
    settings = {"data": "/my photos", "audit": {"model": {name: path}, "panel": ["/p.toml"]}}
    record = records.audited({name: MODEL["net"]})
    text = first_screen(replace(record, settings=tomli_w.dumps(settings)))
    expected = ["spillover", "harden", path, "--data", "/my photos", "--panel", "/p.toml"]
    summary = Path("run/summary.md").read_text(encoding="utf-8")
    assert commands(text) == commands(summary) == [[*expected, "--out", "hardened"]]
    assert name in text and "\n````sh\n" in summary
    assert r"\<b\>\[x\](y) @<!-- -->all \| \`z\`" in summary and "<b>" not in summary
    settings = {"data": "<object from Python>", "audit": {"model": "<Sequential from Python>"}}
    text = first_screen(replace(record, settings=tomli_w.dumps(settings)))
    assert commands(text)[0][2:5] == ["MODEL", "--data", "PATH"]
    first_screen(records.rivals({"pgd": {"t": 5}}))
    assert not Path("run/summary.md").exists()


def test_a_hardening_is_told_as_before_and_after():
    text = first_screen(records.hardened())
    assert (
        "At 16/255, hardening took net's accuracy attacked without the weights from 20.0% to "
        "70.0%, harm to other models from 60.0% to 10.0%, and clean accuracy from 90.0% to 88.0% "
        "(within noise)."
    ) in text
    assert "fine-tunes it: its harm to other models goes from 10.0% to 40.0%" in text
    assert not re.search("reading these attacks|allowed|flatter", text)
    bars = records.opened(records.hardened(), Path("run")).figure().axes[0].patches[1::2]
    expected = [90, 88, 20, 70, 0, 10, 0, 1, 60, 10, 40]
    assert [bar.get_width() for bar in bars] == pytest.approx(expected)


def test_a_hardening_owns_up_to_what_flatters_it():
    leak = {"label_leak": {"value": 80, "low": 71, "high": 87, "chance": 50}}
    record = records.hardened(checks=leak, allowed_clean_loss=1, trained_against=["robust"])
    text = first_screen(record)
    for expected in ("reading these attacks", "more than the 1 allowed", "1 of those models too"):
        assert expected in text


def test_a_hardening_that_gained_nothing_is_not_called_one():
    text = first_screen(records.hardened(worst_case=22))
    assert "Nothing was gained" in text and "hardening" not in text.lower()


def test_a_dose_is_not_told_as_one_twin():
    text = first_screen(records.dosed({0: 70, 1: 50, 4: 20, 8: 35}))
    assert "70.0% accuracy after standard training, and 20.0% after training at 4/255" in text
    assert "twins" not in text


def test_a_white_box_table_leads_with_each_models_strongest_attack():
    kept = {("a-ST", "fgsm"): 90, ("a-ST", "pgd"): 10, ("a-AT", "fgsm"): 60, ("a-AT", "pgd"): 40}
    cells = [records.cell(m, m, records.first(n), attack) for (m, attack), n in kept.items()]
    text = first_screen(records.record_of(records.twins("a"), cells))
    assert "a-AT kept 40.0% accuracy under white-box pgd" in text and "weakest had 10.0%" in text
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert re.findall("<summary>(.*)</", page) == ["Settings"]


def test_an_unknown_training_is_named_in_words():
    record = records.dosed({0: 70, 1: 50, 4: 20})
    record.models["denA-AT"] = replace(record.models["denA-AT"], training=None)
    first_screen(record)
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "AT→unknown" in page and "?" not in page
