"""Choose precision and chunk size by a short measurement, when the job is long enough to pay."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F

from spillover.engine import devices
from spillover.engine.graphs import REHEARSALS
from spillover.engine.passes import SIZES, Engine, Pass, Shape, Tuning, probe_images
from spillover.files import key_of, write_json
from spillover.progress import say

# Work is counted in gradient passes over 224x224 images.
REWRITE_FROM = 24
MEASURE_FROM = 4_000
COMPILE_FROM = 1_000_000
UNIT_PIXELS = 224 * 224
VERSION = 1


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spillover"
    return Path(os.environ.get("SPILLOVER_CACHE") or default)


class Tunable(Protocol):
    name: str
    device: torch.device
    precision: devices.Precision
    size: int | None

    def layout(self) -> str: ...

    def engine_for(self, tuning: Tuning) -> Engine: ...


def stage_of(model: Tunable, shape: Shape, passes: float) -> int:
    """How much effort the job can pay for. At 0 it runs plain."""
    work = passes * _pixels(model, shape) / UNIT_PIXELS
    reached = (bar for bar in (COMPILE_FROM, MEASURE_FROM, REWRITE_FROM) if work >= bar)
    return next(reached, REWRITE_FROM if model.precision == "bf16" else 0)


def _pixels(model: Tunable, shape: Shape) -> int:
    """Of the input, or of the model's own size; small-image networks do more work per pixel."""
    return max(shape[1] * shape[2], (model.size or 0) ** 2, 56 * 56)


def _plain(model: Tunable, shape: Shape) -> Engine:
    at_224 = {"cpu": 8, "cuda": 256}.get(model.device.type, 32)
    chunk = max(1, min(4096, at_224 * UNIT_PIXELS // _pixels(model, shape)))
    return model.engine_for(Tuning("fp32", chunk, rewritten=False))


def _wants_bf16(model: Tunable) -> bool:
    return model.precision == "bf16" or devices.has_native_bf16(model.device)


def intact_in_bf16(model: Tunable, shape: Shape) -> Engine | None:
    if not _wants_bf16(model):
        return None
    devices.reuse_freed_memory()
    plain = _plain(model, shape)
    return _trusted(model, shape, replace(plain.tuning, dtype="bf16"), plain)


def choose(model: Tunable, shape: Shape, stage: int) -> Engine:
    plain = _plain(model, shape)
    if not stage:
        return plain
    devices.reuse_freed_memory()
    chunk = plain.chunk
    hardware = devices.describe_device(model.device), torch.__version__
    key = key_of(VERSION, model.layout(), shape, model.size, model.precision, hardware)
    cached = cache_folder() / "tuning" / f"{key}.json"
    candidates = [Tuning("bf16", chunk, rewritten=True), Tuning("fp32", chunk, rewritten=True)]
    if not _wants_bf16(model):
        del candidates[0]
    measured = False
    if stage >= MEASURE_FROM:
        with suppress(OSError, ValueError, TypeError):
            candidates.insert(0, Tuning(**json.loads(cached.read_bytes())))
            measured = True
    # Trust depends on the weights, so it is never cached.
    trusted = filter(None, (_trusted(model, shape, tuning, plain) for tuning in candidates))
    best = next(trusted, plain)
    if model.precision == "bf16" and best.tuning.dtype != "bf16":
        say(f"{model.name} does not give its own answers in bf16, so it runs in fp32.")
    elif model.precision == "bf16" and not devices.has_native_bf16(model.device):
        say("This device emulates bf16, which is slower than the default precision.")
    if model.device.type == "cuda":
        chunk = _chunk_that_fits(model, best.tuning, shape)
        best = model.engine_for(replace(best.tuning, chunk=chunk))
        if stage >= COMPILE_FROM and best.tuning.rewritten:
            best = _trusted(model, shape, replace(best.tuning, compiled=True), plain) or best
    elif stage >= MEASURE_FROM and not measured and best is not plain:
        rivals = [best] if model.precision == "bf16" else [best, *trusted, plain]
        best = _fastest(model, shape, rivals)
        # A cache that cannot be written costs only another measurement.
        with suppress(OSError):
            write_json(cached, asdict(best.tuning))
    return best


def _trusted(model: Tunable, shape: Shape, tuning: Tuning, plain: Engine) -> Engine | None:
    """The engine, if it runs and its gradients point where the plain network's do."""
    probe = probe_images(shape, 2, model.device)
    labels = torch.zeros(len(probe), dtype=torch.long, device=model.device)

    def seeded_pass(engine: Engine) -> Pass:
        # As a chunk, so that the filling shrinks to fit.
        with devices.own_randomness(model.device, 0):
            return next(engine.in_chunks(1, lambda _: engine.gradient(probe, labels)))[1]

    try:
        expected_odds, expected, _ = seeded_pass(plain)
        engine = model.engine_for(tuning)
        # Up to a graph's first replay.
        for _ in range(1 + REHEARSALS * engine.replays):
            odds, found, _ = seeded_pass(engine)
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


def _fastest(model: Tunable, shape: Shape, rivals: list[Engine]) -> Engine:
    """First the best kind of engine, then the best chunk for it."""
    seconds = {engine: seconds_per_pass(engine, shape, model.device) for engine in rivals}
    tuning = min(seconds, key=seconds.__getitem__).tuning
    for chunk in (max(1, tuning.chunk // 2), tuning.chunk * 2):
        engine = model.engine_for(replace(tuning, chunk=chunk))
        seconds[engine] = seconds_per_pass(engine, shape, model.device)
    return min(seconds, key=seconds.__getitem__)


def _chunk_that_fits(model: Tunable, tuning: Tuning, shape: Shape) -> int:
    """The largest power of two whose activations fill at most half of the free memory."""
    engine = model.engine_for(tuning)
    device, count = model.device, max(1, engine.chunk // SIZES)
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
