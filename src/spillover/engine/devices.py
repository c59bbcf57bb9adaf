"""The device to run on, and what it does well."""

import ctypes
import os
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from spillover.errors import SpilloverError, first_line

Precision = Literal["auto", "fp32", "bf16"]

# oneDNN keeps 1,024 compiled kernels, fewer than a deep network needs at a few batch sizes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "8192")


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SpilloverError(f"Cannot use the device '{name}': {first_line(error)}") from None
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(device)
    return device


@cache
def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32, so it does not count."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    table = Path("/proc/cpuinfo")
    lines = table.read_text().splitlines() if table.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor() or platform.machine())
    if device.type != "cpu":
        return f"{name}, {device.type}"
    bf16 = ", native bf16" if has_native_bf16(device) else ""
    return f"{name}, {torch.get_num_threads()} threads{bf16}"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory a copy to CUDA does not hold up the host, which can queue more work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn inside it, from torch, NumPy or Python, leaves the caller's draws alone."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """fp32 in full, whatever a user has asked of torch. Its older flags raise beside the newer."""
    backends: Any = torch.backends
    on_cuda = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    on_cpu = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    kinds = {"cuda": on_cuda, "cpu": on_cpu}.get(device.type, ())
    lowered = [(k, k.fp32_precision) for k in kinds if k.fp32_precision in ("tf32", "bf16")]
    try:
        for kind, _ in lowered:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, asked in lowered:
            kind.fp32_precision = asked


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an error of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def reuse_freed_memory() -> None:
    """Stop glibc from returning each pass's activations to the kernel and faulting them back."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**27)
        mallopt(trim_threshold, 2**30)


def suit_device(network: Any, device: torch.device) -> None:
    """Avoid two backward passes that are several times slower on a CPU than they need be."""
    for module in network.modules() if device.type == "cpu" else ():
        if getattr(module, "fused_attn", False):
            module.fused_attn = False
        if type(module) is nn.AdaptiveAvgPool2d and module.output_size in (1, (1, 1)):
            module.forward = _global_mean  # type: ignore[method-assign,assignment]


def _global_mean(x: Tensor) -> Tensor:
    """The usual pooling hands back a channels-first gradient, which slows the layers before it."""
    return x.movedim(-3, -1).mean((-3, -2))[..., None, None]
