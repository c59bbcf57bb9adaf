"""Choose precision and chunk size by a short measurement, when the job is long enough to pay."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from spillover.files import key_of, write_json
from spillover.models import devices
from spillover.models.engine import CUDA_SIZES, Engine, Shape, Tuning, probe_images
from spillover.models.graphs import REHEARSALS

if TYPE_CHECKING:
    from spillover.models.classifier import Classifier

# Work is counted in gradient passes over 224x224 images.
REWRITE_FROM = 24
MEASURE_FROM = 4_000
COMPILE_FROM = 1_000_000
UNIT_PIXELS = 224 * 224
VERSION = 1
# A graph would freeze whatever Python decides, such as a defence's random choices. These
# libraries' layers decide nothing in eval mode.
STOCK_LAYERS = (
    "torch.nn.", "timm.", "torchvision.models.", "torchvision.ops.", "transformers.", "spillover.",
)  # fmt: skip


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spillover"
    return Path(os.environ.get("SPILLOVER_CACHE") or default)


class Tuner:
    """A model's engines. Unless one is pinned, they improve as the work asked for adds up."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[Shape, int], Engine] = {}
        self._pinned: dict[Shape, Engine] = {}
        self._passes: dict[Shape, float] = {}

    def choose(self, model: "Classifier", shape: Shape, passes: float) -> Engine:
        work = passes * _pixels(model, shape) / UNIT_PIXELS
        reached = (bar for bar in (COMPILE_FROM, MEASURE_FROM, REWRITE_FROM) if work >= bar)
        stage = next(reached, REWRITE_FROM if model.precision == "bf16" else 0)
        if (shape, stage) not in self._chosen:
            self._chosen[shape, stage] = _choose(model, shape, stage)
        return self._chosen[shape, stage]

    def pin(self, model: "Classifier", shape: Shape, tuning: Tuning) -> None:
        self._pinned[shape] = _engine(model, tuning)

    def engine(self, model: "Classifier", shape: Shape, passes: float) -> Engine:
        self._passes[shape] = self._passes.get(shape, 0) + passes
        return self._pinned.get(shape) or self.choose(model, shape, self._passes[shape])


def _pixels(model: "Classifier", shape: Shape) -> int:
    """Of the input, or of the model's own size; small-image networks do more work per pixel."""
    return max(shape[1] * shape[2], (model.size or 0) ** 2, 56 * 56)


def _engine(model: "Classifier", tuning: Tuning) -> Engine:
    replays = tuning.rewritten and model.device.type == "cuda"
    replays = replays and all(type(m).__module__.startswith(STOCK_LAYERS) for m in model.modules())
    return Engine(model.info.name, model.forward_for(tuning), tuning, replays)


def _choose(model: "Classifier", shape: Shape, stage: float) -> Engine:
    at_224 = {"cpu": 8, "cuda": 256}.get(model.device.type, 32)
    chunk = max(1, min(4096, at_224 * UNIT_PIXELS // _pixels(model, shape)))
    plain = _engine(model, Tuning("fp32", chunk, rewritten=False))
    if model.precision == "fp32" or not stage or _has_hooks(model):
        return plain
    devices.reuse_freed_memory()
    hardware = devices.describe_device(model.device), torch.__version__
    key = key_of(VERSION, repr(model.network), shape, model.size, model.precision, hardware)
    cached = cache_folder() / "tuning" / f"{key}.json"
    candidates = [Tuning("bf16", chunk, rewritten=True), Tuning("fp32", chunk, rewritten=True)]
    if model.precision == "auto" and not devices.has_native_bf16(model.device):
        del candidates[0]
    measured = False
    if stage >= MEASURE_FROM:
        with suppress(OSError, ValueError, TypeError):
            candidates.insert(0, Tuning(**json.loads(cached.read_bytes())))
            measured = True
    # Trust depends on the weights, so it is never cached.
    trusted = filter(None, (_trusted(model, shape, tuning, plain) for tuning in candidates))
    best = next(trusted, plain)
    if model.device.type == "cuda":
        chunk = _chunk_that_fits(model, best.tuning, shape)
        best = _engine(model, replace(best.tuning, chunk=chunk))
        if stage >= COMPILE_FROM and best.tuning.rewritten:
            best = _trusted(model, shape, replace(best.tuning, compiled=True), plain) or best
    elif stage >= MEASURE_FROM and not measured and best is not plain:
        rivals = [best] if model.precision == "bf16" else [best, *trusted, plain]
        best = _fastest(model, shape, rivals)
        # A cache that cannot be written costs only another measurement.
        with suppress(OSError):
            write_json(cached, asdict(best.tuning))
    return best


def _has_hooks(model: "Classifier") -> bool:
    return any(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or "forward" in vars(module)
        for module in model.network.modules()
    )


def _trusted(model: "Classifier", shape: Shape, tuning: Tuning, plain: Engine) -> Engine | None:
    """The engine, if it runs and its gradients point where the plain network's do."""
    probe = probe_images(shape, 2, model.device)
    labels = torch.zeros(len(probe), dtype=torch.long, device=model.device)
    try:
        expected_odds, expected, _ = plain.gradient(probe, labels)
        engine = _engine(model, tuning)
        # Up to a graph's first replay; and as a chunk, so that the filling shrinks to fit.
        for _ in range(1 + REHEARSALS * engine.replays):
            _, (odds, found, _) = next(
                engine.in_chunks(1, lambda _: engine.gradient(probe, labels))
            )
    except Exception:
        # Whatever stops a user's network from being copied or cast, the plain path remains.
        return None
    low = tuning.dtype == "bf16"
    aligned = F.cosine_similarity(found.flatten(1), expected.flatten(1), eps=1e-30).mean()
    close = torch.allclose(odds, expected_odds, *((0.1, 0.5) if low else (1e-3, 1e-3)))
    return engine if close and aligned > (0.8 if low else 0.99) else None


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The quickest of three runs, or of two slow ones; the first also warms up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 3 and sum(times) < 0.5):
        start = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_per_pass(engine: Engine, shape: Shape, device: torch.device) -> float:
    probe = probe_images(shape, engine.chunk, device)
    labels = torch.zeros(len(probe), dtype=torch.long, device=device)

    def one_chunk() -> None:
        list(engine.in_chunks(len(probe), lambda rows: engine.gradient(probe[rows], labels[rows])))

    return best_seconds(one_chunk, device) / len(probe)


def _fastest(model: "Classifier", shape: Shape, rivals: list[Engine]) -> Engine:
    """First the best kind of engine, then the best chunk for it."""
    seconds = {engine: seconds_per_pass(engine, shape, model.device) for engine in rivals}
    tuning = min(seconds, key=seconds.__getitem__).tuning
    for chunk in (max(1, tuning.chunk // 2), tuning.chunk * 2):
        engine = _engine(model, replace(tuning, chunk=chunk))
        seconds[engine] = seconds_per_pass(engine, shape, model.device)
    return min(seconds, key=seconds.__getitem__)


def _chunk_that_fits(model: "Classifier", tuning: Tuning, shape: Shape) -> int:
    """The largest power of two whose activations fill at most half of the free memory."""
    engine = _engine(model, tuning)
    device, count = model.device, max(1, engine.chunk // CUDA_SIZES)
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        probe = probe_images(shape, count, device)
        engine.gradient(probe, torch.zeros(count, dtype=torch.long, device=device))
    except Exception:
        return count
    per_image = (torch.cuda.max_memory_allocated(device) - before) / count
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - before
    fits = max(1, int(free / 2 / per_image))
    return min(engine.chunk, 1 << (fits.bit_length() - 1))
