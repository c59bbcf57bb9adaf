"""Epochs, checkpoints and the output folder. Training can be killed at any moment."""

import io
import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from spillover import __version__, ranks
from spillover.engine.devices import Precision, describe_device, is_out_of_memory, own_randomness
from spillover.engine.threads import free_cores
from spillover.errors import SpilloverError
from spillover.files import number_of, write_atomically, write_json
from spillover.models import trained, trained_format
from spillover.models.trained_format import CHECKPOINT, METRICS, SPLIT
from spillover.progress import progress, say
from spillover.threat import Threat
from spillover.training import validation
from spillover.training.loader import Loader
from spillover.training.plan import Plan
from spillover.training.trainer import Trainer, prefers_bf16
from spillover.training.validation import Metrics

CHECKPOINT_SECONDS = 60
LOOK_EVERY_BATCHES = 10


@free_cores.only()
def train(plan: Plan, out: Path, device: torch.device, precision: Precision = "auto") -> None:
    """Train into `out`, resume there, or do nothing if it is finished."""
    with ExitStack() as stack, own_randomness(device):
        ranks.on_first(lambda: stack.enter_context(trained_format.owned(out)))
        record = ranks.on_first(lambda: _open_folder(plan, out, device, precision))
        if not record["finished"]:
            trainer = Trainer(plan, plan.network(), device, record["dtype"] == "bf16")
            try:
                _Run(trainer, out, record).to_the_end()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise SpilloverError(
                    f"{device} ran out of memory with a batch of {plan.recipe.batch_size}. Free "
                    "some and run this again, or give a smaller batch or size in a new folder."
                ) from None
            finally:
                # It refers back to the trainer, so its graph's memory would wait for a collection.
                trainer.replayed = None
        ranks.on_first(lambda: (out / CHECKPOINT).unlink(missing_ok=True))


def _open_folder(
    plan: Plan, out: Path, device: torch.device, precision: Precision
) -> dict[str, Any]:
    wanted: dict[str, Any] = plan.description() | {"precision": precision}
    if (out / trained_format.DESCRIPTION).exists():
        record = trained_format.read_description(out)
        changed = plan.differences(record) + ["precision"] * (record["precision"] != precision)
        if not changed:
            return record
        if (out / CHECKPOINT).exists() or (out / trained_format.BEST).exists():
            raise SpilloverError(
                f"{out} holds a model trained with other {', '.join(changed)}. "
                "It was left as it is: choose another folder."
            )
    record = wanted | {
        "format": trained_format.FORMAT,
        "finished": False,
        "seen": trained_format.SEEN,
        "dtype": "bf16" if prefers_bf16(plan, device, precision) else "fp32",
        "hardware": describe_device(device),
        "versions": {"spillover": __version__, "torch": str(torch.__version__)},
    }
    write_json(out / trained_format.DESCRIPTION, record)
    trained.write_seen(out / trained_format.SEEN, plan.seen)
    if plan.images.listing.split is None:
        roles = dict.fromkeys(plan.images.listing.names, "test")
        roles |= dict.fromkeys(plan.images.names, "train")
        roles |= dict.fromkeys(plan.held_out.names, "held-out")
        write_json(out / SPLIT, roles)
    return record


class _Run:
    def __init__(self, trainer: Trainer, out: Path, record: dict[str, Any]) -> None:
        self.trainer, self.plan, self.out, self.record = trainer, trainer.plan, out, record
        options = self.plan.options
        self.loader = Loader(
            self.plan.images,
            self.plan.image_size,
            self.plan.recipe,
            flip=options.flip,
            views=1 if trainer.method.refines_one_view else options.replays,
            seed=options.seed,
        )
        self.history: list[Metrics] = []
        self.saved, seconds = time.monotonic(), 0.0
        if (out / CHECKPOINT).exists():
            state = torch.load(out / CHECKPOINT, map_location="cpu", weights_only=True)
            trainer.restore(state)
            self.history, seconds = state["history"], state["seconds"]
            say(f"Resuming {out} after {trainer.updates:,} updates.")
        self.started = time.monotonic() - seconds
        trainer.distribute()

    def to_the_end(self) -> None:
        plan, trainer, replays = self.plan, self.trainer, self.plan.options.replays
        title = f"train {plan.architecture.name}, {plan.method}"
        stopped = None
        with progress(title, self.record["planned_updates"], trainer.updates) as advance:
            while not stopped and (epoch := len(self.history)) < plan.recipe.epochs:
                start = (trainer.updates - epoch * plan.updates_per_epoch) // replays
                for batch in self.loader.epoch(epoch, start):
                    # Dropout and random starts are seeded by position, so they resume exactly.
                    torch.manual_seed(number_of(plan.options.seed, trainer.updates, ranks.index()))
                    trainer.train_on(batch)
                    advance(replays)
                    if (batch.number + 1) % LOOK_EVERY_BATCHES == 0 and self._must_cut_short():
                        break
                stopped = self._end_epoch(epoch)
        ranks.on_first(lambda: self._finish(stopped))

    def _must_cut_short(self) -> bool:
        """Also saves a checkpoint when one is due."""
        if not math.isfinite(self.trainer.total_loss()):
            return True
        if self.plan.options.stop_at_accuracy and self._reached(self._validate(None)):
            return True
        if ranks.on_first(lambda: time.monotonic() - self.saved > CHECKPOINT_SECONDS):
            self._save()
        return False

    def _reached(self, row: Metrics) -> bool:
        return bool(row["held_out_accuracy"] >= (self.plan.options.stop_at_accuracy or math.inf))

    def _validate(self, threat: Threat | None) -> Metrics:
        given = self.trainer.model, self.plan.held_out, self.loader, threat, self.trainer.bf16
        return ranks.on_first(lambda: validation.validate(*given))

    def _end_epoch(self, epoch: int) -> str | None:
        """Record the epoch, and give the reason to stop if there is one."""
        plan, trainer, patience = self.plan, self.trainer, self.plan.recipe.patience
        loss = trainer.total_loss() / (trainer.updates - epoch * plan.updates_per_epoch)
        row = {"epoch": epoch + 1, "updates": trainer.updates, "train_loss": loss}
        row |= self._validate(plan.threat) | {"seconds": round(time.monotonic() - self.started, 1)}
        trainer.loss_sum.zero_()
        self.history.append(row)
        say(_epoch_line(row, plan.recipe.epochs))

        stopped, best = None, validation.best_epoch(self.history, by_loss=bool(patience))
        if not math.isfinite(loss + row["held_out_loss"]):
            stopped, best = "the loss became non-finite", -1
        elif validation.collapsed(self.history, len(plan.held_out)):
            stopped, best = "PGD accuracy collapsed (catastrophic overfitting)", -1
        elif self._reached(row):
            stopped, best = "held-out accuracy reached its goal", epoch
        elif patience and epoch - best >= patience:
            stopped = f"held-out loss did not improve for {patience} epochs"
        self.history[-1]["best"] = best == epoch
        ranks.on_first(lambda: self._write_epoch(best == epoch))
        if not stopped:
            self._save()
        return stopped

    def _write_epoch(self, is_best: bool) -> None:
        weights = self.trainer.network.state_dict()
        if is_best:
            trained.write_weights(self.out / trained_format.BEST, weights)
        if math.isfinite(self.history[-1]["held_out_loss"]):
            trained.write_weights(self.out / trained_format.LAST, weights)
        write_atomically(self.out / METRICS, pd.DataFrame(self.history).to_csv(index=False))

    def _save(self) -> None:
        self.saved = time.monotonic()
        state = self.trainer.state()
        if ranks.index() == 0:
            buffer = io.BytesIO()
            torch.save(
                state | {"history": self.history, "seconds": self.saved - self.started}, buffer
            )
            write_atomically(self.out / CHECKPOINT, buffer.getvalue())

    def _finish(self, stopped: str | None) -> None:
        sound = [row for row in self.history if row["best"]]
        if not sound:
            (self.out / CHECKPOINT).unlink(missing_ok=True)
            raise SpilloverError(
                f"Training stopped in its first epoch: {stopped}. No model was saved. "
                "Try a lower learning rate."
            )
        if stopped:
            say(f"Stopped early: {stopped}. The best weights are from epoch {sound[-1]['epoch']}.")
        finite = [row for row in self.history if math.isfinite(row["held_out_loss"])]
        outcome = {"updates": self.trainer.updates, "stopped": stopped, "best": sound[-1]}
        final = self.record | outcome | {"history": finite, "finished": True}
        write_json(self.out / trained_format.DESCRIPTION, final)


def _epoch_line(row: Metrics, epochs: int) -> str:
    robust = row["held_out_pgd_accuracy"]
    return (
        f"epoch {row['epoch']}/{epochs}: loss {row['train_loss']:.3f}, held-out accuracy "
        f"{row['held_out_accuracy']:.1f}%"
        + ("" if robust is None else f", {robust:.1f}% under PGD")
    )
