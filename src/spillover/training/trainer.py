"""One update of the weights: the method's loss, precision, ranks and the optimiser."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spillover import ranks
from spillover.engine import devices
from spillover.engine.devices import Precision
from spillover.engine.graphs import Replayed
from spillover.engine.passes import probe_images
from spillover.engine.threads import free_cores
from spillover.engine.tuning import best_seconds
from spillover.errors import SpilloverError
from spillover.models.classifier import Classifier
from spillover.training.hardening import Harden
from spillover.training.loader import TrainingBatch
from spillover.training.methods import METHODS, Standard
from spillover.training.optimizers import make_optimizer, step
from spillover.training.plan import Plan

MEASURE_FROM_UPDATES = 200


class Trainer:
    def __init__(self, plan: Plan, network: nn.Module, device: torch.device, bf16: bool) -> None:
        self.plan, self.device, self.bf16 = plan, device, bf16
        self.network = _placed(network, device)
        if device.type == "cuda" and ranks.count() > 1:
            from timm.layers import convert_sync_batchnorm

            # torch's own converter drops the activation that timm keeps inside its norms.
            convert_sync_batchnorm(network)
        self.model = plan.classifier(network)
        self.method = _method_of(plan, self.model)
        self.optimizer = make_optimizer(network, plan.recipe)
        self.parallel: nn.Module = network
        self.updates = 0
        kinds = (nn.BatchNorm2d, nn.SyncBatchNorm)
        norms = (m for m in network.modules() if isinstance(m, kinds) and m.momentum)
        self._momenta = {} if plan.options.pretrained else {m: m.momentum or 0 for m in norms}
        self.loss_sum = torch.zeros((), device=device)
        alone_on_cuda = device.type == "cuda" and ranks.count() == 1
        is_replayed = alone_on_cuda and self.method.replays_as_graph and not self.model.defences
        self.replayed = Replayed(self._replays, device) if is_replayed else None

    def distribute(self) -> None:
        if ranks.count() == 1:
            return
        if self.plan.recipe.batch_size < 2 * ranks.count():
            raise SpilloverError(f"{ranks.count()} ranks need a batch of two images each or more.")
        ranks.join()
        self.parallel = nn.parallel.DistributedDataParallel(
            self.network, find_unused_parameters=True
        )

    def _forward(self, images: Tensor) -> Tensor:
        return self.model.through(lambda _: self.parallel, torch.float32)(images)

    def train_on(self, batch: TrainingBatch) -> None:
        free_cores.look()
        plan, updates = self.plan, range(self.updates, self.updates + self.plan.options.replays)
        rates = [plan.recipe.rate_at(update, plan.updates_per_epoch) for update in updates]
        tensors = [devices.upload(part, self.device) for part in (batch.labels, *batch.views)]
        # A graph would freeze the norms' momenta, so it waits until they have settled.
        if self.replayed and 1 / (self.updates + 1) <= min(self._momenta.values(), default=1):
            self.replayed(devices.upload(torch.tensor(rates), self.device), *tensors)
        else:
            self._replays(rates, *tensors)
        self.updates = updates.stop

    def _replays(self, rates: Sequence[float] | Tensor, labels: Tensor, *views: Tensor) -> None:
        recipe = self.plan.recipe
        # Ranks average their gradients, and their shares of a batch may differ by one image.
        share = len(labels) * ranks.count() / recipe.batch_size
        for replay, rate in enumerate(rates):
            if replay < len(views):
                clean = views[replay].permute(0, 3, 1, 2).contiguous() / 255
            # A plain mean at first, or a short run would be evaluated on the initial statistics.
            for norm, momentum in self._momenta.items():
                norm.momentum = max(momentum, 1 / (self.updates + replay + 1))
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                loss = share * self.method.loss(self._forward, clean, labels, replay)
            self.optimizer.zero_grad()
            loss.backward()
            self.method.after_backward()
            if recipe.clip_norm:
                nn.utils.clip_grad_norm_(self.network.parameters(), recipe.clip_norm)
            step(self.optimizer, rate, self.device)
            self.loss_sum += loss.detach()

    def state(self) -> dict[str, Any]:
        """The same on every rank, and loadable by any number of ranks."""
        own = self.method.perturbation
        parts = ranks.gather(None if own is None else own.cpu())
        perturbation = None
        if own is not None:
            perturbation = torch.empty(self.plan.recipe.batch_size, *own.shape[1:])
            for rank, part in enumerate(parts):
                perturbation[rank :: len(parts)] = part  # type: ignore[assignment]
        return {
            "weights": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "perturbation": perturbation,
            "updates": self.updates,
            "loss_sum": self.total_loss(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["weights"])
        # The settings follow from the plan and the device, which may be another than before.
        moments = {"state": state["optimizer"]["state"]}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | moments)
        self.updates = state["updates"]
        self.loss_sum.fill_(state["loss_sum"])
        if state["perturbation"] is not None:
            own = state["perturbation"][ranks.index() :: ranks.count()]
            self.method.perturbation = own.to(self.device)

    def total_loss(self) -> float:
        """Over this epoch's updates so far."""
        return sum(ranks.gather(float(self.loss_sum))) / ranks.count()


def _method_of(plan: Plan, model: Classifier) -> Standard:
    if plan.method != "harden":
        return METHODS[plan.method](plan.options, model)
    assert plan.hardening
    return Harden(plan.options, model, plan.hardening)


def seconds_per_image(
    model: Classifier, size: int, count: int, device: torch.device, bf16: bool
) -> float:
    """Of one forward and backward pass, measured on a copy."""
    model = copy.deepcopy(model).to(device)
    forward = model.through(lambda network: _placed(network, device), torch.float32)
    images = probe_images((3, size, size), count, device).to(memory_format=torch.channels_last)

    def one_pass() -> None:
        free_cores.look()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = forward(images.requires_grad_())
        logits.sum().backward()

    return best_seconds(one_pass, device) / count


def timing_batch(size: int, batch_size: int, device: torch.device) -> int:
    return batch_size if device.type == "cuda" else max(4, min(batch_size, 2**17 // size**2))


def _placed(network: nn.Module, device: torch.device) -> nn.Module:
    devices.reuse_freed_memory()
    devices.suit_device(network, device)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network.train()


def prefers_bf16(plan: Plan, device: torch.device, asked: Precision) -> bool:
    if asked != "auto" or not devices.has_native_bf16(device):
        return asked == "bf16"
    if device.type == "cuda" or plan.updates_per_epoch * plan.recipe.epochs < MEASURE_FROM_UPDATES:
        return True
    network, count = plan.network(), timing_batch(plan.model_size, plan.recipe.batch_size, device)
    model = plan.classifier(network)
    low, full = (seconds_per_image(model, plan.image_size, count, device, b) for b in (True, False))
    return low < full
