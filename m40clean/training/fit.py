"""The one training loop. It resumes from its checkpoint as if it had never stopped."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from m40clean.errors import BadInput
from m40clean.models.registry import new_network
from m40clean.models.weights import save_tensors
from m40clean.tables import write_table
from m40clean.training.examples import Examples
from m40clean.training.hardware import Hardware
from m40clean.training.predict import highest, predict
from m40clean.training.protocols import Protocol
from m40clean.training.step import Step
from m40clean.work import Progress

FORMAT = 1
# A checkpoint follows every epoch, unless that would take over a twentieth of the time.
_WORK_PER_SAVE = 20

type State = dict[str, Tensor]


class Watch(NamedTuple):
    """A set that is scored during training; the epoch that does best on it is kept."""

    examples: Examples
    column: str
    every: int


class Fitted(NamedTuple):
    state: State
    epochs: int
    """How many the state has seen."""
    accuracy: float | None
    """On the watched set."""


@dataclass(frozen=True)
class Fit:
    network: str
    protocol: Protocol
    seed: int
    examples: Examples
    epochs: int
    """Where to stop. The schedule is that of the whole protocol."""
    watch: Watch | None
    log: Path
    checkpoint: Path

    def run(self, hardware: Hardware, stage: str, progress: Progress) -> Fitted:
        with seeded(hardware, self.seed, 0):
            network = new_network(self.network, len(self.examples.classes), self.protocol.images)
        step = Step(network, self.protocol, self.examples, hardware)
        history, saved = self._read_checkpoint(tensors=True)
        if history:
            network.load_state_dict(saved["network"])
            step.restore(saved["moments"])
        best, steps, next_save = saved["best"], len(self.examples) // step.batch, 0.0
        for epoch in range(len(history), self.epochs):
            start, losses = time.perf_counter(), [row["loss"] for row in history]
            # An epoch's draws depend on its number alone, so no generator's state is saved.
            with seeded(hardware, self.seed, epoch + 1):
                order = torch.randperm(len(self.examples))[: steps * step.batch]
                step.totals.zero_()
                for done, numbers in enumerate(order.to(hardware.device).split(step.batch)):
                    step.rate.fill_(self.protocol.learning_rate(losses, epoch * steps + done))
                    step(numbers)
                    progress(stage, epoch * steps + done + 1, self.epochs * steps)
            history.append(self._row(step, epoch, steps, hardware))
            history[-1]["seconds"] = time.perf_counter() - start
            if self.watch and self._best(history) is history[-1]:
                best = {name: tensor.clone() for name, tensor in network.state_dict().items()}
            self._write_log(history)
            if (start := time.perf_counter()) >= next_save:
                parts = {"network": network.state_dict(), "moments": step.moments(), "best": best}
                self._write_checkpoint(history, parts)
                next_save = start + _WORK_PER_SAVE * (time.perf_counter() - start)
        if not self.watch:
            return Fitted(network.state_dict(), self.epochs, None)
        row = self._best(history)
        return Fitted(best, row["epoch"], row[self.watch.column])

    def epochs_left(self) -> int:
        return self.epochs - len(self._read_checkpoint(tensors=False)[0])

    def _row(self, step: Step, epoch: int, steps: int, hardware: Hardware) -> dict[str, Any]:
        loss, accuracy, skipped = step.totals.tolist()
        if skipped == steps:
            raise BadInput(
                f"{self.log.parent}: no step of epoch {epoch + 1} had a finite loss and gradient; "
                "try another seed, or --precision float32"
            )
        row = {"epoch": epoch + 1, "rate": step.rate.item(), "loss": loss / (steps - skipped)}
        row |= {"train_accuracy": accuracy / steps, "skipped_steps": int(skipped)}
        if self.watch:
            row[self.watch.column] = None
            if epoch % self.watch.every == 0:
                once = replace(self.protocol, vote="none", evaluations=1)
                network, examples = step.network.frozen(hardware.dtype), self.watch.examples
                classes = predict(network, examples.clouds, once, hardware.device, keep=highest)[
                    :, 0
                ]
                row[self.watch.column] = float(np.mean(classes == examples.labels))
        return row

    def _best(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        assert self.watch
        column = self.watch.column
        return max((row for row in history if row[column] is not None), key=lambda r: r[column])

    def _write_log(self, history: list[dict[str, Any]]) -> None:
        write_table(self.log, list(history[0]), (list(row.values()) for row in history))

    def _write_checkpoint(self, history: list[dict[str, Any]], parts: dict[str, State]) -> None:
        tensors = {f"{part}/{name}": t for part in parts for name, t in parts[part].items()}
        save_tensors(self.checkpoint, tensors, {"format": str(FORMAT), "log": json.dumps(history)})

    def _read_checkpoint(self, tensors: bool) -> tuple[list[dict[str, Any]], dict[str, State]]:
        parts: dict[str, State] = {"network": {}, "moments": {}, "best": {}}
        if not self.checkpoint.exists():
            return [], parts
        try:
            with safe_open(self.checkpoint, "pt") as file:
                metadata = file.metadata() or {}
                if int(metadata["format"]) != FORMAT:
                    raise ValueError("another version of m40clean wrote it")
                for key in file.keys() if tensors else ():
                    part, name = key.split("/")
                    parts[part][name] = file.get_tensor(key).clone()
                return json.loads(metadata["log"]), parts
        except (SafetensorError, KeyError, ValueError) as error:
            raise BadInput(
                f"{self.checkpoint}: cannot be resumed ({error}); delete it to start again"
            ) from None


@contextmanager
def seeded(hardware: Hardware, seed: int, stream: int) -> Iterator[None]:
    """Seed PyTorch for a while, and give the caller's generators back as they were."""
    number = int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])
    on_gpu = hardware.device == "cuda"
    with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else []):
        torch.default_generator.manual_seed(number)
        if on_gpu:
            torch.cuda.manual_seed(number)
        yield
