"""The commands as they are used from a notebook."""

import inspect
from pathlib import Path

import pytest
import torch
import toys

import spillover
from spillover import SpilloverError

COMMANDS = ["transfer", "robustness", "craft", "explain", "audit", "harden", "train"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_signature_shows_the_usual_keywords_and_a_docstring_an_example(name):
    command = getattr(spillover, name)
    assert {"limit", "seed", "device", "progress"} <= inspect.signature(command).parameters.keys()
    assert f"{name}(" in command.__doc__.partition(">>>")[2]


def test_a_run_needs_no_folder_and_can_be_silent(data, cards, capsys):
    results = spillover.robustness(cards[0], data, eps=0.2, limit=4, progress=False)
    assert results.table.accuracy.tolist() == [100, 0] and capsys.readouterr().err == ""
    assert not results.folder.is_relative_to(Path.cwd())
    spillover.robustness(cards[0], data, eps=0.2, limit=4)
    assert "cascade" in capsys.readouterr().err


def test_errors_name_keywords_in_python_and_flags_in_the_terminal(data, cards, cli):
    with pytest.raises(SpilloverError, match="Did you mean 'attacks'"):
        spillover.robustness(cards[0], data, attack="pgd")
    with pytest.raises(SpilloverError, match="floats=True") as refused:
        spillover.robustness(cards[0], data, eps=0.001)
    assert "--" not in str(refused.value)
    assert (
        "--floats" in cli("robustness", cards[0], "--data", data, "--eps", 0.001, "--out", "r").err
    )
    torch.save({}, "w.pt")
    with pytest.raises(SpilloverError, match="spillover card w.pt --data PATH --out"):
        spillover.load_model("w.pt")
    with pytest.raises(SpilloverError, match=r"got a Sequential\)$"):
        spillover.robustness(cards[0], data, limit=toys.smooth_net())


def test_a_flag_that_takes_one_value_cannot_repeat(data, cards, cli):
    refused = cli("robustness", cards[0], "--data", data, "--seed", 0, "--seed=1", "--out", "run")
    assert refused.status == 2 and "--seed takes one value" in refused.err


def test_training_out_of_memory_is_a_message(data, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("spillover.training.trainer.Trainer.train_on", full)
    with pytest.raises(SpilloverError, match="ran out of memory with a batch of 16"):
        spillover.train("resnet-small", data, out="model")
