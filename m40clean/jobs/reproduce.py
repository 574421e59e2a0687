"""Run an experiment of the two papers, and set our figures beside theirs."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from m40clean import __version__
from m40clean.datasets import Source, guard_output, open_path
from m40clean.datasets.base import TEST, Dataset
from m40clean.datasets.preprocessing import Preparation, up_axis
from m40clean.errors import BadInput
from m40clean.jobs.build import planned
from m40clean.models.embedder import load_network
from m40clean.outputs import guard_files, write_json
from m40clean.shapes import rotation
from m40clean.tables import FilePath
from m40clean.training import speed
from m40clean.training.data import TrainingData
from m40clean.training.examples import Examples, read_examples, rows_in
from m40clean.training.experiments import Cell, require_experiment
from m40clean.training.hardware import Hardware, pick_hardware
from m40clean.training.ladder import version_rows
from m40clean.training.metrics import spread
from m40clean.training.predict import PASSES
from m40clean.training.training import Training
from m40clean.versions import VERSIONS
from m40clean.work import Progress, no_progress

FORMAT = 1
_TRAININGS = "m40clean-trainings"
_HARDEST_SCANS = "test_objectdataset_augmentedrot_scale75.h5"
_PROBED_CLASS = "tv_stand"


class Forecast(NamedTuple):
    trainings: int
    finished: int
    """How many of them earlier runs have done."""
    seconds: float
    """For the rest, from a few timed steps, and as if validation chose the last epoch."""
    device: str


def reproduce(
    name: str,
    source: Source | None = None,
    out: FilePath = "runs/reproduce",
    *,
    scanobjectnn: FilePath | None = None,
    seeds: int | None = None,
    networks: Sequence[str] = (),
    per_class: int | None = None,
    up: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    eager: bool = False,
    dry_run: bool = False,
    announce: Callable[[Forecast], None] | None = None,
    progress: Progress = no_progress,
    **changes: Any,
) -> dict[str, Any]:
    """Train what `out` does not hold yet, and return the table, which is also saved there.

    `source` is the original ModelNet40; without it, that is downloaded. `scanobjectnn` is that
    dataset's `h5_files` folder.
    `announce` hears the expected time before any training; `dry_run` stops after that.
    Further keywords change every protocol of the experiment, such as `epochs=50`.
    """
    experiment, folder = require_experiment(name), Path(out)
    seeds = experiment.seeds if seeds is None else seeds
    if seeds < 1:
        raise BadInput(f"the seeds must be at least 1, not {seeds}")
    present = list(dict.fromkeys(cell.network for cell in experiment.cells))
    if foreign := set(networks) - set(present):
        raise BadInput(f"{name} has no network '{min(foreign)}', only {', '.join(present)}")
    cells = [
        cell._replace(protocol=cell.protocol.changed(**changes))
        for cell in experiment.cells
        if cell.network in (networks or present)
    ]
    hardware = pick_hardware(device, precision, eager)
    if not (folder / _TRAININGS).is_dir():
        guard_files(folder, ())
    if scanobjectnn is None and {n for c in cells for n in (c.train, c.test)} - set(VERSIONS):
        raise BadInput(f"{name} needs ScanObjectNN: give its h5_files folder with --scanobjectnn")
    with planned(source, VERSIONS[0], (), progress) as (modelnet, _):
        bench = _Bench(modelnet, scanobjectnn, folder, up, per_class, hardware, progress)
        runs = [
            _Run(c, bench.training(c, seed), bench.test_set(c))
            for c in cells
            for seed in range(seeds)
        ]
    if announce:
        announce(_forecast(runs, hardware))
    table: dict[str, Any] = {
        "format": FORMAT,
        "m40clean": __version__,
        "experiment": name,
        "about": experiment.about,
        "note": experiment.note,
        "seeds": seeds,
        "changes": {k: v for k, v in (changes | {"per_class": per_class}).items() if v is not None},
        "cells": [],
    }
    if dry_run:
        return table
    for number, cell in enumerate(cells):
        progress("Cells", number, len(cells))
        values = [run.measure() for run in runs[number * seeds : (number + 1) * seeds]]
        peeks = cell.protocol.uses_test_labels or cell.measure == "probe"
        table["cells"].append(
            {key: getattr(cell, key) for key in ("setting", "network", "measure", "paper")}
            | {"values": values, **spread(values), "uses_test_labels": peeks}
        )
    progress("Cells", len(cells), len(cells))
    write_json(folder / f"{name}.json", table)
    return table


class _Bench:
    """The data of an experiment. Each set is read once, however many cells use it."""

    def __init__(
        self,
        modelnet: Dataset,
        scans: FilePath | None,
        folder: Path,
        up: str | None,
        per_class: int | None,
        hardware: Hardware,
        progress: Progress,
    ) -> None:
        self._modelnet, self._scans, self._folder, self._up = modelnet, scans, folder, up
        self._per_class, self._hardware, self._progress = per_class, hardware, progress
        self._data, self._test = cache(self._read_data), cache(self._read_test)
        self._dataset = cache(self._open)

    def training(self, cell: Cell, seed: int) -> Training:
        data = self._data(
            cell.train, self._how(cell, cell.train, cell.protocol.sampling != "fixed")
        )
        return Training(
            cell.network,
            cell.protocol,
            seed,
            data,
            self._hardware,
            self._progress,
            (self._folder / _TRAININGS).joinpath,
        )

    def test_set(self, cell: Cell) -> Examples:
        return self._test(cell.test, self._how(cell, cell.test, True))

    def _how(self, cell: Cell, name: str, spare: bool) -> Preparation:
        up = up_axis(self._dataset(name)[0], self._up if name in VERSIONS else None)
        return Preparation(cell.protocol.points, spare, cell.protocol.centred, up)

    def _open(self, name: str) -> tuple[Dataset, str | None]:
        dataset = self._modelnet
        if self._scans is not None and name not in VERSIONS:
            dataset = open_path(Path(self._scans, name, _HARDEST_SCANS))
        guard_output(dataset, self._folder)
        return dataset, name if name in VERSIONS else None

    def _read_data(self, name: str, how: Preparation) -> TrainingData:
        dataset, version = self._dataset(name)
        rows = version_rows(dataset, version)
        return TrainingData(dataset, rows, version, how, self._per_class, self._progress)

    def _read_test(self, name: str, how: Preparation) -> Examples:
        dataset, version = self._dataset(name)
        rows = rows_in(dataset, version_rows(dataset, version), TEST, self._per_class)
        return read_examples(dataset, rows, how, "Reading test", self._progress)


class _Run(NamedTuple):
    """One seed of one cell."""

    cell: Cell
    training: Training
    test: Examples

    def measure(self) -> float:
        """A percentage, or milliseconds."""
        training, measure = self.training, self.cell.measure
        if measure == "validation":
            return 100 * training.tune()["accuracy"]
        if measure == "probe":
            return 100 * self._probe()
        if measure == "milliseconds":
            device, dtype, _ = training.hardware
            network = load_network(training.train(), device, dtype)
            cloud = torch.from_numpy(self.test.clouds[:1, : training.protocol.points]).to(device)
            return 1000 * speed.seconds_per_call(lambda: network(cloud), device)
        return 100 * training.test(self.test)[measure]

    def _probe(self) -> float:
        test, predict = self.test, self.training.predict
        right = predict(test.clouds)[0] == test.labels
        wrong = ~right & (test.labels == test.classes.index(_PROBED_CLASS))
        if wrong.any():
            turn = rotation(np.eye(3)[1], 90).astype(np.float32)
            right[wrong] = predict(test.clouds[wrong] @ turn.T)[0] == test.labels[wrong]
        return float(right.mean())


def _forecast(runs: list[_Run], hardware: Hardware) -> Forecast:
    rates: dict[tuple[Any, ...], float] = {}

    def seconds(measure: Callable[..., float], training: Training, objects: float) -> float:
        protocol, key = training.protocol, (measure, training.network)
        if objects and key not in rates:
            rates[key] = measure(training.network, protocol, training.data.train, hardware)
        return objects / rates[key] if objects else 0.0

    work: dict[tuple[Any, ...], float] = {}
    unfinished = set()
    for cell, training, test in runs:
        for fit in training.fits_left(tuning_only=cell.measure == "validation"):
            epochs = fit.epochs_left()
            watched = epochs * len(fit.watch.examples) / fit.watch.every if fit.watch else 0
            work[fit.log,] = seconds(speed.training_rate, training, epochs * len(fit.examples))
            work[fit.log,] += seconds(speed.inference_rate, training, watched)
            unfinished.add(training.key)
        if cell.measure != "validation" and not training.known_score(test):
            vote, evaluations = training.protocol.vote, training.protocol.evaluations or 1
            objects = len(test) * PASSES[vote] * evaluations
            work[training.key, vote, cell.test] = seconds(speed.inference_rate, training, objects)
    count = len({run.training.key for run in runs})
    return Forecast(count, count - len(unfinished), sum(work.values()), hardware.device)
