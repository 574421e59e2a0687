"""One network trained under one protocol and seed, in a folder that lets it resume."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from m40clean import __version__
from m40clean.errors import BadInput
from m40clean.models.card import Card
from m40clean.models.embedder import load_network
from m40clean.models.registry import require_network
from m40clean.models.weights import save_weights
from m40clean.outputs import exclusive, guard_files, write_json
from m40clean.shapes import Array
from m40clean.tables import read_json
from m40clean.training.classes import comparable
from m40clean.training.data import TrainingData
from m40clean.training.examples import Examples
from m40clean.training.fit import Fit, Watch
from m40clean.training.hardware import Hardware
from m40clean.training.metrics import accuracies
from m40clean.training.predict import highest, predict
from m40clean.training.protocols import Protocol
from m40clean.work import Progress

FORMAT = 1
RECORD, WEIGHTS, LOG, TUNING_LOG = (
    "training.json",
    "weights.safetensors",
    "epochs.csv",
    "tuning.csv",
)
_LOCK = ".lock"
_VALIDATIONS = 40


class Training:
    def __init__(
        self,
        network: str,
        protocol: Protocol,
        seed: int,
        data: TrainingData,
        hardware: Hardware,
        progress: Progress,
        place: Callable[[str], Path],
    ) -> None:
        """`place` gives the folder for a name that only equal trainings share."""
        require_network(network)
        if seed < 0:
            raise BadInput(f"the seed must be 0 or more, not {seed}")
        self.network, self.protocol, self.seed = network, protocol.settled(network), seed
        self.data, self.hardware, self._progress = data, hardware, progress
        self._parts = parts = data.parts(protocol.subset, protocol.selection == "final")
        if protocol.selection == "best-test" and not len(data.test):
            raise BadInput(f"{data.path}: has no labelled test split to select an epoch on")
        if len(parts.tuning if protocol.selection == "final" else parts.whole) < 2:
            raise BadInput(f"{data.path}: has too few objects per class to be divided")
        # Votes come after training, so protocols that differ only in those share one.
        recipe = replace(self.protocol, name="", vote="none", evaluations=1).as_dict()
        sets = [parts.whole, parts.validation, *[data.test] * (protocol.selection == "best-test")]
        facts = json.dumps([network, recipe, seed, [part.fingerprint for part in sets]])
        self.key = hashlib.sha256(facts.encode()).hexdigest()[:12]
        self.folder = place(f"{network}-{self.key}")
        self.weights = self.folder / WEIGHTS

    def tune(self) -> dict[str, Any]:
        """The number of `epochs` that does best on the validation set, and that `accuracy`."""
        with self._claimed() as record:
            if "tuning" not in record:
                fit = self._tuning_fit()
                fitted = fit.run(self.hardware, "Choosing the epoch", self._progress)
                record["tuning"] = {"epochs": fitted.epochs, "accuracy": fitted.accuracy}
                write_json(self.folder / RECORD, record)
                fit.checkpoint.unlink(missing_ok=True)
            return record["tuning"]

    def train(self) -> Path:
        if self.protocol.selection == "final":
            self.tune()
        with self._claimed() as record:
            if not self.weights.exists():
                fit, protocol = self._last_fit(record), self.protocol
                fitted = fit.run(self.hardware, "Training", self._progress)
                card = Card(
                    self.network,
                    fit.examples.classes,
                    protocol.points,
                    protocol.sampling,
                    protocol.centred,
                    images=protocol.images,
                    protocol=protocol.as_dict(),
                    data=record["data"],
                    seed=self.seed,
                    epoch=fitted.epochs,
                )
                save_weights(self.weights, fitted.state, card)
                fit.checkpoint.unlink(missing_ok=True)
        return self.weights

    def predict(self, clouds: Array) -> Array:
        """`(evaluations, objects)` class numbers, by the protocol's vote."""
        # One pass is worth full precision; a vote makes up to three thousand.
        dtype = torch.float32 if self.protocol.vote == "none" else self.hardware.dtype
        device = self.hardware.device
        network = load_network(self.train(), device, dtype)
        return predict(network, clouds, self.protocol, device, "Testing", self._progress, highest).T

    def test(self, examples: Examples) -> dict[str, float]:
        """The protocol's `accuracy` and `class_accuracy`, on this or another dataset."""
        if scores := self.known_score(examples):
            return scores
        own, theirs = comparable(self.data.train.classes, examples.classes)
        truth = theirs[examples.labels]
        kept = truth != ""
        if not kept.any():
            raise BadInput(f"{self.data.path}: shares no class with the test set")
        runs = [accuracies(own[p], truth[kept]) for p in self.predict(examples.clouds[kept])]
        if self.protocol.vote == "scaling":
            runs = [max(runs, key=lambda run: run["accuracy"])]
        scores = {key: sum(run[key] for run in runs) / len(runs) for key in runs[0]}
        with self._claimed() as record:
            marks = {"objects": int(kept.sum()), "uses_test_labels": self.protocol.uses_test_labels}
            record["tests"][self._test_key(examples)] = scores | marks
            write_json(self.folder / RECORD, record)
            return record["tests"][self._test_key(examples)]

    def known_score(self, examples: Examples) -> dict[str, float] | None:
        scores = self._record()["tests"].get(self._test_key(examples))
        return scores if self.weights.exists() else None

    def fits_left(self, tuning_only: bool = False) -> list[Fit]:
        """The runs that are still to come. One whose length is yet to be chosen is full."""
        record, fits = self._record(), []
        if self.protocol.selection == "final" and "tuning" not in record:
            fits.append(self._tuning_fit())
        if not tuning_only and not self.weights.exists():
            fits.append(self._last_fit(record))
        return fits

    def _tuning_fit(self) -> Fit:
        epochs = self.protocol.epochs
        watch = Watch(self._parts.validation, "val_accuracy", max(epochs // _VALIDATIONS, 1))
        return self._fit(self._parts.tuning, epochs, watch, TUNING_LOG)

    def _last_fit(self, record: dict[str, Any]) -> Fit:
        peeks = self.protocol.selection == "best-test"
        watch = Watch(self.data.test, "test_accuracy", 1) if peeks else None
        epochs = record.get("tuning", {}).get("epochs", self.protocol.epochs)
        return self._fit(self._parts.whole, epochs, watch, LOG)

    def _fit(self, examples: Examples, epochs: int, watch: Watch | None, log: str) -> Fit:
        files = self.folder / log, (self.folder / log).with_suffix(".checkpoint")
        return Fit(self.network, self.protocol, self.seed, examples, epochs, watch, *files)

    def _test_key(self, examples: Examples) -> str:
        return f"{examples.fingerprint}, vote {self.protocol.vote} x{self.protocol.evaluations}"

    def _record(self) -> dict[str, Any]:
        path = self.folder / RECORD
        if not path.is_file():
            guard_files(self.folder, [_LOCK, f".{RECORD}.partial"])
            about = {"name": self.data.name, "version": self.data.version}
            return {
                "format": FORMAT,
                "m40clean": __version__,
                "key": self.key,
                "network": self.network,
                "protocol": self.protocol.as_dict(),
                "seed": self.seed,
                "data": about | self._parts.whole.content,
                "tests": {},
            }
        record = read_json(path)
        if not isinstance(record, dict) or (record.get("format"), record.get("key")) != (
            FORMAT,
            self.key,
        ):
            raise BadInput(
                f"{self.folder}: holds a training with other settings or data; "
                "choose another place with --out"
            )
        return record

    @contextmanager
    def _claimed(self) -> Iterator[dict[str, Any]]:
        self._record()
        self.folder.mkdir(parents=True, exist_ok=True)
        with exclusive(self.folder / _LOCK, self.folder):
            record = self._record()
            if not self.weights.exists():
                record["tests"] = {}
                write_json(self.folder / RECORD, record)
            yield record
