"""The distinct shapes of an audit: where each is stored, its features, and its spooled clouds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

import numpy as np

from m40clean.datasets.base import CHANGED, Fetch
from m40clean.errors import BadInput
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.features import FEATURES
from m40clean.pipeline.reader import NO_KEYS, SPOOLED, Reader, Reading
from m40clean.pipeline.registrar import Handle
from m40clean.pipeline.rows import Rows, places_in, slices
from m40clean.pipeline.spool import Spool
from m40clean.shapes import Array
from m40clean.work import Engine, Workers, task_size

_TASK_SHAPES = 32


def stored_features(folder: Path, keys: Mapping[str, int]) -> tuple[Cache, dict[str, int]]:
    """The features in an audit's cache folder, and those of the `keys` by id that they cover."""
    cache = Cache(folder / "features", FEATURES, saves=False)
    cached = set(cache.keys().tolist())
    return cache, {object_id: key for object_id, key in keys.items() if key in cached}


class Catalogue:
    """Shapes are numbered in the order of their keys, so file order changes nothing."""

    features: Rows
    spooled: Array
    """Both have a row per shape, once they are indexed."""
    shape_numbers: Array
    """The shape at each usable position."""

    def __init__(
        self,
        locate: Callable[[int], Fetch],
        names: Sequence[str],
        spool: Spool,
        workers: Workers,
        engine: Engine | None = None,
    ) -> None:
        """`locate` finds the object at each position, and `names` say in messages what it is."""
        self._locate, self.names, self.spool = locate, names, spool
        self.workers, self.engine = workers, engine or workers
        self.checksums = [""] * len(names)
        self.object_keys: dict[int, int] = {}
        """The cache key at each position that could be fetched."""
        self.broken: dict[int, str] = {}
        """The cause, for each position that holds no usable shape."""
        self.keys = NO_KEYS
        self.copies: list[list[int]] = []
        """For each shape, the positions that hold exactly its bytes."""
        self._decoded = np.empty(0, SPOOLED)
        self.extracted = 0
        """How many shapes had to be decoded."""

    def __len__(self) -> int:
        return len(self.keys)

    def read(
        self,
        positions: Sequence[int],
        features: Cache,
        traits: Cache | None = None,
        embedded: Array | None = None,
        up: str = "y",
        anew: bool = False,
    ) -> None:
        """Fill the caches for the shapes that they lack, or `anew` for all.

        Network inputs are spooled for the shapes whose keys are not `embedded`, if that is given.
        """
        caches = [features] if traits is None else [features, traits]
        cached = [cache.keys() for cache in caches]
        wanted = [*cached, *([] if embedded is None else [embedded])]
        known = NO_KEYS if anew else reduce(np.intersect1d, wanted)
        reader, spooled = Reader(self.spool, known, embedded, bool(traits), up), [self._decoded]
        with features, traits or nullcontext():
            for reading in self._readings("Reading shapes", reader, positions):
                for position, checksum in reading.checksums.items():
                    self.checksums[position] = checksum
                self.object_keys |= reading.keys
                self.broken |= reading.broken
                spooled.append(reading.spooled)
                made = (reading.features, reading.traits)
                for rows, cache, keys in zip(made, caches, cached, strict=False):
                    cache.add(rows[places_in(keys, rows["key"]) < 0])
        self._decoded = np.concatenate(spooled)
        self.extracted = len(np.unique(self._decoded["key"]))

    def index(self, features: Cache) -> None:
        """Number the shapes that were read, given a cache that has their features."""
        by_key: dict[int, list[int]] = {}
        for position, key in sorted(self.object_keys.items()):
            if position not in self.broken:
                by_key.setdefault(key, []).append(position)
        self.keys = np.array(sorted(by_key), np.uint64)
        self.features = features.of(self.keys)
        self.copies = [by_key[key] for key in self.keys.tolist()]
        self.shape_numbers = np.zeros(len(self.names), np.int64)
        for number, positions in enumerate(self.copies):
            self.shape_numbers[positions] = number
        self.spooled = np.zeros(len(self), SPOOLED)
        self.spooled[places_in(self.keys, self._decoded["key"])] = self._decoded

    def restore(self, numbers: Array) -> None:
        """Spool the surfaces of those shapes whose features came from the cache."""
        lacking = numbers[self.spooled["surface"]["size"][numbers] == 0]
        positions = sorted(self.copies[number][0] for number in lacking.tolist())
        surfaces: dict[int, Array] = {}
        read_keys: dict[int, int] = {}
        for reading in self._readings("Reading candidates", Reader(self.spool), positions):
            for position, checksum in reading.checksums.items():
                if checksum != self.checksums[position] or position in reading.broken:
                    raise BadInput(f"{self.names[position]}: {CHANGED}")
            # The run of an earlier release knows its shapes by other keys.
            surfaces |= zip(
                reading.spooled["key"].tolist(), reading.spooled["surface"], strict=True
            )
            read_keys |= reading.keys
        for number in lacking.tolist():
            self.spooled["surface"][number] = surfaces[read_keys[self.copies[number][0]]]

    def handles(self, numbers: Array) -> list[Handle]:
        """What a worker needs to register these shapes, once they are restored."""
        places = self.spooled["surface"][numbers].tolist()
        positions = (self.copies[number][0] for number in numbers.tolist())
        return [
            Handle(key, self.checksums[at], self.names[at], place, self._locate(at))
            for key, at, place in zip(self.keys[numbers].tolist(), positions, places, strict=True)
        ]

    def _readings(self, stage: str, reader: Reader, positions: Sequence[int]) -> Iterator[Reading]:
        def task(part: Sequence[int]) -> list[tuple[int, Fetch]]:
            return [(position, self._locate(position)) for position in part]

        size, done = task_size(len(positions), self.engine, _TASK_SHAPES), 0
        tasks = (task(positions[part]) for part in slices(len(positions), size))
        for reading in self.engine.run(reader, tasks):
            # A file that another machine cannot open is not yet a broken one.
            if self.engine is not self.workers and not all(reading.checksums.values()):
                reading = reader(task(list(reading.checksums)))
            yield reading
            done += len(reading.checksums)
            self.workers.progress(stage, done, len(positions))
