"""A network's engines and tuned copies. Unless one is pinned, they improve as the work adds up."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from spillover.engine import tuning as tuner
from spillover.engine.devices import Precision, own_randomness
from spillover.engine.passes import Engine, Forward, Shape, Tuning, probe_images
from spillover.engine.predicting import Scorer
from spillover.engine.watching import Snapshot, has_hooks

# A graph would freeze whatever Python decides, such as a defence's random choices. These
# libraries' layers decide nothing in eval mode.
STOCK_LAYERS = (
    "torch.nn.", "timm.", "torchvision.models.", "torchvision.ops.", "transformers.",
    "spillover.models.classifier", "spillover.models.preprocessing", "spillover.models.nasnet",
)  # fmt: skip

StandIn = Callable[[nn.Module], Callable[[Tensor], Any]]
Cast = Callable[[nn.Module], dict[Tensor, Tensor]]


class Runnable(Protocol):
    precision: Precision

    @property
    def network(self) -> nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def size(self) -> int | None: ...

    def modules(self) -> Iterator[nn.Module]: ...

    def plain(self, images: Tensor) -> Tensor: ...

    def on_weights(self, cast: Cast) -> Forward: ...

    def through(self, stand_in: StandIn, dtype: torch.dtype) -> Forward: ...


class Runner:
    def __init__(self, model: Runnable, name: str) -> None:
        self._model, self.name = model, name
        self._passes: dict[Shape, float] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        model = self._model
        self.device, self.precision, self.size = model.device, model.precision, model.size
        self._snapshot: Snapshot | None = None
        self._layers = list(model.modules())
        self._copies: dict[tuple[nn.Module, torch.dtype], nn.Module] = {}
        self._chosen: dict[tuple[Shape, int], Engine] = {}
        self._pinned: dict[Shape, Engine] = {}
        self._in_fp32: dict[tuple[Shape, Tuning], Engine] = {}
        self._intact_in_bf16: dict[Shape, Engine | None] = {}
        self.scorer = Scorer()

    def _refresh(self) -> None:
        edited = self._snapshot and not self._snapshot.matches(self._model.network)
        if edited or (self.device, self.precision) != (self._model.device, self._model.precision):
            self._start_afresh()

    def layout(self) -> str:
        return repr(self._model.network)

    def engine_for(self, tuning: Tuning) -> Engine:
        if not tuning.rewritten and tuning.dtype == "fp32":
            return Engine(self.name, self._model.plain, tuning)
        from spillover.engine.rewrite import cast_weights, rewrite

        dtype = torch.bfloat16 if tuning.dtype == "bf16" else torch.float32
        if self._snapshot is None:
            self._snapshot = Snapshot(self._model.network)
            self._layers = list(self._model.modules())
        if not tuning.rewritten:
            forward = self._model.on_weights(partial(cast_weights, dtype=dtype))
            return Engine(self.name, forward, tuning)

        def stand_in(network: nn.Module) -> Callable[[Tensor], Any]:
            if (network, dtype) not in self._copies:
                self._copies[network, dtype] = rewrite(network, dtype, self.device)
            copied = self._copies[network, dtype]
            return torch.compile(copied, dynamic=False) if tuning.compiled else copied

        is_stock = all(type(layer).__module__.startswith(STOCK_LAYERS) for layer in self._layers)
        replays = self.device.type == "cuda" and is_stock
        return Engine(self.name, self._model.through(stand_in, dtype), tuning, replays)

    def _stage(self, shape: Shape, passes: float) -> int:
        self._refresh()
        stays_plain = self.precision == "fp32" or has_hooks(self._model.modules())
        return 0 if stays_plain else tuner.stage_of(self, shape, passes)

    def choose(self, shape: Shape, passes: float) -> Engine:
        """For this job alone, whatever ran before it."""
        stage = self._stage(shape, passes)
        if (shape, stage) not in self._chosen:
            self._chosen[shape, stage] = tuner.choose(self, shape, stage)
        return self._chosen[shape, stage]

    def pin(self, shape: Shape, tuning: Tuning) -> None:
        self._refresh()
        hooked = has_hooks(self._model.modules())
        self._pinned[shape] = self.engine_for(_plain(tuning) if hooked else tuning)

    def engine(self, shape: Shape, passes: float) -> Engine:
        self._passes[shape] = self._passes.get(shape, 0) + passes
        if shape in self._pinned:
            self._refresh()
        pinned = self._pinned.get(shape)
        return self.honouring_hooks(pinned) if pinned else self.choose(shape, self._passes[shape])

    def honouring_hooks(self, engine: Engine) -> Engine:
        """A copy has none of the hooks that were added since it was made."""
        return (
            self.intact(engine) if engine.tuning.rewritten and has_hooks(self._layers) else engine
        )

    def intact(self, engine: Engine) -> Engine:
        if not engine.tuning.rewritten:
            return engine
        return self.engine_for(_plain(replace(engine.tuning, chunk=engine.chunk)))

    def intact_in_bf16(self, shape: Shape, passes: float) -> Engine | None:
        """The network's own layers on bf16 weights, for hooks that are yet to be added."""
        pinned = self._pinned.get(shape)
        # A run's recorded tuning decides for all of its shards, whatever their size.
        stage = self._stage(shape, math.inf if pinned else passes)
        if not stage or (pinned and pinned.tuning.dtype != "bf16"):
            return None
        if shape not in self._intact_in_bf16:
            self._intact_in_bf16[shape] = tuner.intact_in_bf16(self, shape)
        return self._intact_in_bf16[shape]

    def exact(self, engine: Engine, shape: Shape) -> Engine:
        """The engine's fp32 form. It has the last word, so it is held to the network itself."""
        if not engine.tuning.rewritten:
            return engine
        tuning = replace(engine.tuning, dtype="fp32", compiled=False)
        if (shape, tuning) not in self._in_fp32:
            engines, answers = (self.engine_for(tuning), self.intact(engine)), []
            for each in engines:
                with own_randomness(self.device, 0):
                    answers.append(each.logits(probe_images(shape, 2, self.device)))
            is_faithful = torch.allclose(answers[0], answers[1], 1e-3, 1e-3)
            self._in_fp32[shape, tuning] = engines[0 if is_faithful else 1]
        return self._in_fp32[shape, tuning]


def _plain(tuning: Tuning) -> Tuning:
    return Tuning("fp32", tuning.chunk, rewritten=False)
