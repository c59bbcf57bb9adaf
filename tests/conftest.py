import sys
from types import SimpleNamespace

import pytest
import toys
from hypothesis import settings

from spillover import cli as command_line

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    monkeypatch.setenv("SPILLOVER_CACHE", str(tmp_path / "cache"))
    # Sums depend on the number of threads, which would follow the load.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("figures"):
        # Drawing is most of a small run's time; the tests that look at figures ask for them.
        monkeypatch.setattr("spillover.report.page._plots", lambda summary: [])


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """Toy images have so few pixels that cascade often doubts a gradient, and little is enough."""
    for name, count in {"FIRST_QUERIES": 100, "QUERIES": 200, "STEPS": 20}.items():
        monkeypatch.setattr(f"spillover.attacks.white_box.{name}", count)


@pytest.fixture
def data(tmp_path):
    return toys.write_folders(tmp_path / "data")


@pytest.fixture
def cards(tmp_path):
    extras = {"a": 'training = "ST"', "b": 'training = "AT"', "c": ""}
    return [
        toys.write_card(tmp_path / "cards" / f"{name}.toml", seed, extra)
        for seed, (name, extra) in enumerate(extras.items())
    ]


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spillover", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            command_line.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run


@pytest.fixture
def work(monkeypatch):
    """The names of the models that craft and that score, in order."""
    from spillover.study.run.crafting import Crafting
    from spillover.study.run.scoring import Scoring

    log = SimpleNamespace(crafted=[], scored=[])
    craft, score = Crafting.run, Scoring.run

    def logged_craft(self, *rest):
        log.crafted.append(self.job.model and str(self.job.model))
        craft(self, *rest)

    def logged_score(self, *rest):
        log.scored.append(str(self.target))
        score(self, *rest)

    monkeypatch.setattr(Crafting, "run", logged_craft)
    monkeypatch.setattr(Scoring, "run", logged_score)
    return log


@pytest.fixture
def shared():
    if not toys.SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return toys.SHARED
