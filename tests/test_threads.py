import itertools
import time
from types import SimpleNamespace

import pytest
import torch
import toys
from torch.nn.modules.module import register_module_forward_hook

import spillover
from spillover import attacks
from spillover.engine import threads
from spillover.study.commands import audit_study
from spillover.study.plan.estimate import training_speed


@pytest.fixture
def machine(monkeypatch):
    """Four threads, on cores of which `free` are free. `used` has the threads of each pass."""
    state, ticks = SimpleNamespace(free=4, threads=4, used=[]), itertools.count()
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads.free_cores, "_last", None)
    monkeypatch.setattr(threads, "LOOK_EVERY_SECONDS", 0)
    monkeypatch.setattr(
        threads, "read_clocks", lambda: threads.Reading(t := next(ticks) / 1e3, t * state.free)
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda n: setattr(state, "threads", n))
    state.network = toys.smooth_net()
    state.network.register_forward_hook(lambda *_: state.used.append(state.threads))
    return state


@pytest.mark.parametrize(("free", "expected"), [(0.2, 1), (2.3, 2), (3.8, 4), (16, 4)])
def test_an_attack_takes_the_free_cores_and_gives_the_setting_back(machine, free, expected):
    machine.free = free
    attacks.pgd(machine.network, *toys.tensors(), 0.03)
    assert machine.used[-1] == expected and machine.threads == 4


def test_a_stated_number_of_threads_is_kept(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    machine.free = 1
    attacks.pgd(machine.network, *toys.tensors(), 0.03)
    assert set(machine.used) == {4}


def test_training_takes_the_free_cores(machine, data):
    machine.free = 2
    spillover.train(machine.network, data, epochs=1, allow_chance=True, out="model")
    assert machine.used[-1] == 2 and machine.threads == 4


def estimate_an_attack(cli, data, cards):
    spillover.Study(data=data, robustness={"models": cards[:1]}).estimate()


def estimate_a_training(cli, data, cards):
    training_speed.cache_clear()
    spillover.Study(data=data, train={"arch": "resnet-small"}).estimate()


def plan_a_panel(cli, data, cards):
    training_speed.cache_clear()
    audit_study(cards[0], data, train_panel=["resnet-small"])


def estimate_a_hardening(cli, data, cards):
    data = toys.write_folders(data, count=400)
    panel = ["--panel", cards[1], "--judge", cards[2]]
    assert cli("harden", cards[0], "--data", data, *panel, "--dry-run").status == 0


def write_a_card(cli, data, cards):
    torch.save(spillover.load_model("cifar10/resnet-small-st").network.state_dict(), "weights.pt")
    spillover.card("weights.pt", toys.pixels_and_labels(60, 10, 0), out="model.toml")


def attribute(cli, data, cards):
    attacks.integrated_gradients(toys.smooth_net(), *toys.tensors())


@pytest.mark.parametrize(
    "job",
    [
        estimate_an_attack,
        estimate_a_training,
        plan_a_panel,
        estimate_a_hardening,
        write_a_card,
        attribute,
    ],
)
def test_other_long_jobs_take_the_free_cores(machine, job, cli, data, cards, monkeypatch):
    monkeypatch.setattr("spillover.models.feeding.SIZES", (32,))
    machine.free, used = 1, []
    with register_module_forward_hook(lambda *_: used.append(machine.threads)):
        job(cli, data, cards)
    assert set(used[used.index(1) :]) == {1} and machine.threads == 4


def test_our_own_work_counts_as_available():
    before, start = threads.read_clocks(), time.process_time()
    while time.process_time() - start < 0.05:
        pass
    assert threads.read_clocks().available - before.available >= 0.05
