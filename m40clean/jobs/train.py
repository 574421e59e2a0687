"""Train a classifier on a version of ModelNet40, or on any labelled dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from m40clean.datasets import Source, guard_output
from m40clean.datasets.preprocessing import Preparation, up_axis
from m40clean.jobs.build import planned
from m40clean.models.card import Card, read_card
from m40clean.models.registry import require_network
from m40clean.tables import FilePath
from m40clean.training.data import TrainingData
from m40clean.training.hardware import pick_hardware
from m40clean.training.protocols import Protocol, require_protocol
from m40clean.training.training import Training
from m40clean.work import Progress, no_progress


@dataclass(frozen=True)
class Trained:
    folder: Path
    weights: Path
    card: Card
    test: dict[str, Any] | None
    """`accuracy`, `class_accuracy`, `objects` and `uses_test_labels`, if there is a test split."""


def train(
    source: Source,
    network: str = "pointnext-s",
    protocol: str | Protocol = "standard",
    out: FilePath | None = None,
    *,
    version: str | None = None,
    manifests: FilePath | Sequence[FilePath] = (),
    seed: int = 0,
    up: str | None = None,
    per_class: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    eager: bool = False,
    progress: Progress = no_progress,
    **changes: Any,
) -> Trained:
    """Train, or go on where the same call stopped, and test once.

    Further keywords change single fields of the `Protocol`, such as `epochs=60` or `loss="ce"`.
    `per_class` takes only the first so many objects of each class and split, for a trial.
    """
    require_network(network)
    chosen = require_protocol(protocol).changed(**changes)
    hardware = pick_hardware(device, precision, eager)
    with planned(source, version, manifests, progress) as (dataset, plan):
        up = up_axis(dataset, up)
        how = Preparation(chosen.points, chosen.sampling != "fixed", chosen.centred, up)
        data = TrainingData(dataset, plan.rows, version, how, per_class, progress)
        training = Training(
            network,
            chosen,
            seed,
            data,
            hardware,
            progress,
            lambda name: Path("runs", name) if out is None else Path(out),
        )
        guard_output(dataset, training.folder)
    weights = training.train()
    test = training.test(data.test) if len(data.test) else None
    return Trained(training.folder, weights, read_card(weights), test)
