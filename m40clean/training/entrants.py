"""What can be scored: weights files, anybody's module, and a file of predictions."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from m40clean.datasets.base import Dataset
from m40clean.errors import BadInput
from m40clean.models.card import Card, read_card
from m40clean.models.embedder import load_network
from m40clean.shapes import Array
from m40clean.tables import read_table
from m40clean.training.hardware import Hardware
from m40clean.training.predict import predict
from m40clean.training.protocols import Protocol
from m40clean.work import Progress

type Scores = Callable[[Array, str, Callable[[Array], Array]], Array]
"""For `(n, points, 3)` clouds and a stage's name: what a function keeps of each one's logits."""

_ALIASES = dict.fromkeys(["prediction", "predicted", "predicted_class", "pred"], "class")


@dataclass(frozen=True)
class Entrant:
    name: str
    card: Card
    source: Path | nn.Module

    @contextmanager
    def running(self, hardware: Hardware, progress: Progress) -> Iterator[Scores]:
        protocol = Protocol(sampling=self.card.sampling, points=self.card.points)
        modes: dict[nn.Module, bool] = {}
        if isinstance(self.source, Path):
            network: nn.Module = load_network(self.source, hardware.device, hardware.dtype)
            device = hardware.device
        else:
            modes = {module: module.training for module in self.source.modules()}
            tensors = chain(self.source.parameters(), self.source.buffers())
            device = next((str(tensor.device) for tensor in tensors), "cpu")
            network = _Checked(self.source, self.name, len(self.card.classes)).eval()

        def scores(clouds: Array, stage: str, keep: Callable[[Array], Array]) -> Array:
            def checked(logits: Array) -> Array:
                if not np.isfinite(logits).all():
                    raise BadInput(f"{self.name}: gives non-finite logits")
                return keep(logits[:, 0])

            return predict(network, clouds, protocol, device, stage, progress, checked)

        try:
            yield scores
        finally:
            for module, training in modes.items():
                module.training = training


class _Checked(nn.Module):
    def __init__(self, module: nn.Module, name: str, classes: int) -> None:
        super().__init__()
        self.module, self.name, self.classes = module, name, classes

    def forward(self, points: Tensor) -> Tensor:
        logits, wanted = self.module(points), (len(points), self.classes)
        logits = logits[0] if isinstance(logits, tuple) else logits
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise BadInput(f"{self.name}: gives {found} for {tuple(points.shape)}, not {wanted}")
        return logits


def families(entrants: Sequence[Entrant]) -> Iterator[str]:
    """A name for each, which is equal for trainings that differ in their seed alone."""
    seen = Counter[tuple[str, str]]()
    for entrant in entrants:
        card = entrant.card
        recipe = json.dumps([card.network, card.protocol, card.data.get("sha256")])
        # Two of one seed differ in something that no card holds, such as the up axis.
        seen[recipe, str(card.seed)] += 1
        yield f"{recipe} {seen[recipe, str(card.seed)]}" if card.protocol else entrant.name


def from_file(path: Path, name: str) -> Entrant:
    return Entrant(name, read_card(path), path)


def from_module(module: nn.Module, name: str, classes: Sequence[str], points: int) -> Entrant:
    return Entrant(name, Card(type(module).__name__, list(classes), points), module)


def read_predictions(path: Path, dataset: Dataset) -> dict[int, str]:
    """The class for each position that the file names. A class may be given by its number."""
    predictions: dict[int, str] = {}
    classes = {str(number): name for name, number in dataset.class_numbers.items()}
    classes |= {name: name for name in dataset.classes}
    for place, row in read_table(path, ["id", "class"], aliases=_ALIASES).records():
        if row["id"] not in dataset.positions:
            raise BadInput(f"{place}: the source has no id '{row['id']}'")
        if row["class"] not in classes:
            raise BadInput(f"{place}: the source has no class '{row['class']}'")
        name = classes[row["class"]]
        if predictions.setdefault(dataset.positions[row["id"]], name) != name:
            raise BadInput(f"{place}: '{row['id']}' has two different predictions")
    return predictions
