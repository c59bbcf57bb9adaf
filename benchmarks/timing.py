"""What the benchmarks share. Each contender runs in a process of its own, as users run it."""

import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from spillover.data.images import load_images
from spillover.data.sources import open_data
from spillover.engine.devices import choose_device, describe_device, has_native_bf16, synchronize
from spillover.engine.passes import as_floats, to_tensor

RESULTS = Path(__file__).parent / "results"
# Unlike is_available, this does not start CUDA, which must not happen before a fork.
ON_GPU = torch.cuda.device_count() > 0
warnings.simplefilter("ignore")


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["timing", "timm"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def seconds(work: Callable[[], Any]) -> float:
    device = choose_device(None)
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def sample(data: str, count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    listing, device = open_data(data), choose_device(None)
    images = load_images(listing, torch.arange(count).numpy() % len(listing.names))
    pixels = to_tensor(images.read(range(count), (size, size), "crop"))
    return as_floats(pixels).to(device), torch.from_numpy(images.labels).to(device)


def publish(name: str, rows: list[dict[str, Any]], path: Path | None = None) -> pd.DataFrame:
    """Processors with and without native bf16 each keep a file."""
    device = choose_device(None)
    table = pd.DataFrame(rows).round(2)
    print(f"\n{name}, on {describe_device(device)}\n{table.to_string(index=False)}", flush=True)
    kind = device.type + ("" if has_native_bf16(device) else "-no-bf16")
    path = path or RESULTS / f"{name}-{kind}.csv"
    path.parent.mkdir(exist_ok=True)
    table.assign(hardware=describe_device(device)).to_csv(path, index=False)
    return table
