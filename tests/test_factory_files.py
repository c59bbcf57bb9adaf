"""A file that a factory reads decides its results, so it is part of their key."""

import hashlib
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import toys

import spillover
from spillover.files import key_of

FACTORY = """
import functools, pathlib, numpy, safetensors.torch, torch, toys
{top}
def build():
    network = toys.matcher()
    network.gain = {gain}
    network.register_forward_hook(lambda module, inputs, logits: module.gain * logits)
    return network
"""
READ = "float(pathlib.Path('gain').read_text())"


def as_text(gain):
    Path("gain").write_text(str(gain))


def as_script(gain):
    toys.traced(lambda x: x * gain, torch.ones(1)).save("gain")


def as_program(gain):
    layer = torch.nn.Hardtanh(0, gain)
    torch.export.save(torch.export.export(layer, (torch.ones(1),)), "gain.pt2")


@pytest.fixture(autouse=True)
def next_process():
    def forget():
        for name in ("reader", "reader_settings"):
            sys.modules.pop(name, None)

    yield forget
    forget()


def write(gain, top=""):
    Path("reader.py").write_text(FACTORY.format(top=top, gain=gain))
    Path("reader_settings.py").write_text(f"import pathlib\nGAIN = {READ}")
    Path("card.toml").write_text('factory = "reader:build"')


def code():
    return spillover.load_model("card.toml").info.code


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("gain", "top", "save"),
    [
        (READ, "", as_text),
        ("GAIN", f"GAIN = {READ}", as_text),
        ("GAIN", "from reader_settings import GAIN", as_text),
        ("__import__('reader_settings').GAIN", "def _():\n import reader_settings", as_text),
        ("read()", f"read = functools.cache(lambda: {READ})", as_text),
        ("float(numpy.load('gain.npy'))", "", lambda gain: np.save("gain", gain)),
        (
            "float(safetensors.torch.load_file('gain')['x'])",
            "",
            lambda gain: safetensors.torch.save_file({"x": torch.tensor(gain)}, "gain"),
        ),
        ("float(torch.jit._serialization.load('gain')(torch.ones(1)))", "", as_script),
        ("float(torch.export.load('gain.pt2').module()(torch.ones(1)))", "", as_program),
    ],
)
def test_the_key_follows_a_file_however_it_is_read(gain, top, save, next_process):
    write(gain, top)
    save(1.0)
    first = code()
    assert code() == first
    next_process()
    assert code() == first
    next_process()
    save(2.0)
    assert code() != first


def test_files_that_are_written_or_never_opened_stay_out():
    write("pathlib.Path('log').write_text('x')")
    as_text(1.0)
    Path("log").touch()
    sources = b"\0".join(Path(file).read_bytes() for file in ("reader.py", toys.__file__))
    assert code() == key_of(hashlib.sha256(sources).hexdigest(), "reader:build", "{}")


def test_a_study_runs_again_when_the_file_changes(data):
    write(READ)
    options = {"attacks": ["fgsm"], "eps": [1 / 255], "allow_chance": True, "out": "run"}
    accuracies = []
    for gain in (1, -1):
        as_text(gain)
        table = spillover.robustness("card.toml", data, **options).table
        accuracies.append(table[table.attack == "clean"].accuracy.item())
    assert accuracies == [100, 0]
