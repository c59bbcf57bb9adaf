"""Checkpoints as training frameworks and older releases wrote them."""

import collections
import enum
import os
import pickle
import re
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision
import toys
from torch import nn

import spillover
from spillover import SpilloverError
from spillover.models.checkpoints import load_strictly, read_checkpoint, read_weights

FILE = Path("weights.any")


def network(seed=0):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=4)


RAW, AVERAGED = network(1).state_dict(), network(2).state_dict()


def loaded(**options):
    fresh = network()
    load_strictly(fresh, read_checkpoint(FILE, **options).weights, FILE)
    return fresh.state_dict()


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": RAW, "state_dict_ema": AVERAGED},
        {"model": RAW, "model_ema": {f"module.{key}": t for key, t in AVERAGED.items()}},
        {"model": RAW, "model_ema": None},
        {"model": AVERAGED, "state_dict": RAW},
        {"ema": AVERAGED, "model": RAW},
    ],
)
def test_the_weights_are_those_that_timm_loads(content):
    torch.save(content, FILE)
    theirs = timm.create_model("test_resnet", num_classes=4, checkpoint_path=FILE)
    assert same(loaded(), theirs.state_dict())


def test_torchs_own_averaged_model_loads():
    averaged = torch.optim.swa_utils.AveragedModel(network(2))
    torch.save({"model": RAW, "model_ema": averaged.state_dict()}, FILE)
    assert same(loaded(), AVERAGED)


def test_the_choice_is_reported_and_a_card_can_change_it(data):
    torch.save({"state_dict": RAW, "state_dict_ema": AVERAGED}, FILE)
    card = f'arch = "test_resnet"\nweights = "{FILE}"\nmean = 0\nstd = 1\nsize = 12\n'
    Path("m.toml").write_text(card)
    spillover.robustness("m.toml", data, attacks="fgsm", eps="1/255", limit=4, out="run")
    assert "under state_dict_ema, not state_dict" in Path("run/report.html").read_text()
    Path("m.toml").write_text(card + 'entry = "state_dict"')
    assert same(spillover.load_model("m.toml").network.state_dict(), RAW)
    with pytest.raises(SpilloverError, match="no weights under 'raw'.*state_dict_ema, state_dict"):
        loaded(entry="raw")


def adam_state():
    trained = network()
    optimiser = torch.optim.Adam(trained.parameters())
    trained(torch.rand(2, 3, 32, 32)).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


@pytest.mark.parametrize(
    "layout",
    [
        lambda: {"state_dict": [RAW], "epoch": 1},
        lambda: (RAW, adam_state(), 7),
        lambda: {"run": {"weights": RAW}, "best": torch.tensor(0.9), "rng": torch.get_rng_state()},
        lambda: {"state_dict": {f"classifier.net.{key}": t for key, t in RAW.items()}},
        lambda: {"state_dict": RAW, "model_ema": network(2)},
    ],
)
def test_the_only_weights_are_found_wherever_they_are(layout):
    torch.save(layout(), FILE)
    assert same(loaded(), RAW) and not read_checkpoint(FILE).notes


def test_several_sets_without_a_usual_name_are_not_guessed_among():
    torch.save({"state_dict": [RAW, AVERAGED]}, FILE)
    with pytest.raises(SpilloverError, match=r"several sets.*state_dict\.0, state_dict\.1"):
        loaded()
    assert same(loaded(entry="state_dict.1"), AVERAGED)


def test_a_file_that_holds_itself_is_read():
    content = {"weights": RAW}
    content["model"] = [content] * 100
    torch.save(content, FILE)
    assert same(loaded(), RAW)


@pytest.fixture
def foreign(monkeypatch):
    """Objects like Lightning's and OmegaConf's, of a package that is gone when they are read."""
    package = types.ModuleType("framework")
    for name, base in {"Attributes": dict, "Items": list, "Node": object}.items():
        setattr(package, name, type(name, (base,), {"__module__": "framework"}))
    package.Stage = enum.Enum("Stage", "FIT", module="framework")
    monkeypatch.setitem(sys.modules, "framework", package)
    node = package.Node()
    node.__dict__.update(
        kinds=[list, dict, int], cache=collections.defaultdict(dict, a={}), up=node
    )
    extras = {package.Stage.FIT: package.Items([node, {1, 2}, b"raw"]), "keys": range(3)}
    extras["rare"] = torch.zeros(2, dtype=torch.uint16)
    state = {key: nn.Parameter(t) if t.ndim > 1 else t for key, t in RAW.items()}
    return package.Attributes(state_dict=state, hyper_parameters=extras)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_any_protocol_and_any_companion_objects(foreign, protocol, zipped):
    torch.save(foreign, FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    del sys.modules["framework"]
    assert same(loaded(), RAW)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_plain_pickle(protocol):
    FILE.write_bytes(pickle.dumps({"model": RAW}, protocol))
    assert same(loaded(), RAW)


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_a_file_runs(protocol):
    nested = Call(torch.storage._load_from_bytes, (pickle.dumps(Call(open, ("sprung", "w"))),))
    for trap in (Call(exec, ("open('sprung', 'w')",)), Call(Path.touch, (Path("sprung"),)), nested):
        torch.save({"model": RAW, "x": trap}, FILE, pickle_protocol=protocol)
        assert same(loaded(), RAW)
    torch.save({"model": RAW, "x": Call(os.mkdir, ("sprung",))}, FILE, pickle_protocol=protocol)
    with pytest.raises(SpilloverError, match="without running code"):
        loaded()
    assert not Path("sprung").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_whole_modules_are_refused():
    for zipped in (True, False):
        torch.save(network(), FILE, pickle_protocol=4, _use_new_zipfile_serialization=zipped)
        with pytest.raises(SpilloverError, match="whole pickled module"):
            read_weights(FILE)
    toys.traced(nn.Linear(2, 2), torch.ones(2)).save(FILE)
    with pytest.raises(SpilloverError, match=r"torch\.jit\.load"):
        read_weights(FILE)
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "model.pt2")
    with pytest.raises(SpilloverError, match=r"torch\.export\.load"):
        read_weights(Path("model.pt2"))


def test_content_and_not_the_suffix_says_what_a_file_is():
    safetensors.torch.save_file(RAW, FILE)
    assert same(loaded(), RAW)
    with pytest.raises(SpilloverError, match="needs a model card.*spillover card"):
        spillover.load_model(FILE)
    FILE.write_text("resnet18")


def test_densenet_keys_from_before_layers_lost_their_dots():
    def densenet():
        return torchvision.models.DenseNet(4, (2, 2), 8, num_classes=3)

    state, fresh = densenet().state_dict(), densenet()
    old = {
        "module." + re.sub(r"(denselayer\d\.[a-z]+)(\d)", r"\1.\2", key): tensor
        for key, tensor in state.items()
        if "num_batches" not in key
    }
    assert "module.features.denseblock1.denselayer1.norm.1.weight" in old
    load_strictly(fresh, old, "old")
    assert same(fresh.state_dict(), state)
