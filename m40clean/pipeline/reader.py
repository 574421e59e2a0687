"""The work of the reading stage, which any engine can run: from stored bytes to features."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from m40clean.datasets.base import Fetch
from m40clean.errors import BrokenShape
from m40clean.geometry.patches import Surface
from m40clean.pipeline.features import FEATURES, extract, network_input
from m40clean.pipeline.rows import places_in
from m40clean.pipeline.spool import PLACE, Spool
from m40clean.pipeline.traits import TRAITS, traits_of
from m40clean.shapes import Array

SPOOLED = np.dtype([("key", "<u8"), ("surface", PLACE), ("input", PLACE)])
NO_KEYS = np.empty(0, np.uint64)


class Reading(NamedTuple):
    checksums: dict[int, str]
    """By position; empty for an object that could not be fetched."""
    keys: dict[int, int]
    broken: dict[int, str]
    features: Array
    traits: Array
    spooled: Array
    """Rows of `FEATURES`, `TRAITS` and `SPOOLED`, for the shapes that were decoded."""


@dataclass
class Reader:
    spool: Spool
    known: Array = field(default_factory=lambda: NO_KEYS)
    """The sorted keys of the shapes that need no decoding."""
    embedded: Array | None = None
    """If given, shapes with other keys than these sorted ones get a network input."""
    with_traits: bool = False
    up: str = "y"
    _first_seen: dict[int, int] = field(default_factory=dict)

    def __call__(self, task: list[tuple[int, Fetch]]) -> Reading:
        checksums, keys, broken, entries = {}, {}, {}, []
        features, traits = [np.empty(0, FEATURES)], [np.empty(0, TRAITS)]
        for position, fetch in task:
            checksums[position] = ""
            try:
                stored = fetch()
                checksums[position] = stored.checksum
                keys[position] = key = stored.key
                # The first of identical copies is never skipped, whoever has to retry it.
                if _among(self.known, key) or self._first_seen.get(key, position) < position:
                    continue
                shape = stored.decode()
                extracted = extract(shape, key)
                needs_input = self.embedded is not None and not _among(self.embedded, key)
                cloud = network_input(extracted.points, self.up).tobytes() if needs_input else b""
                traits += [traits_of(shape, extracted, self.up)] if self.with_traits else []
            except BrokenShape as error:
                broken[position] = str(error)
                continue
            self._first_seen[key] = position
            features.append(extracted.features)
            entries += [extracted.patches.tobytes() + extracted.features.tobytes(), cloud]
        rows, places = np.concatenate(features), self.spool.write(entries)
        spooled = np.empty(len(rows), SPOOLED)
        spooled["key"], spooled["surface"], spooled["input"] = (
            rows["key"],
            places[::2],
            places[1::2],
        )
        return Reading(checksums, keys, broken, rows, np.concatenate(traits), spooled)


def spooled_surface(spool: Spool, place: tuple[int, ...]) -> tuple[Array, Surface]:
    """A shape's record of `FEATURES` and its surface."""
    data = spool.read(place)
    features = data[-FEATURES.itemsize :].view(FEATURES)[0]
    patches = data[: -FEATURES.itemsize].view(np.float32).reshape(6, -1)
    return features, Surface(patches, *features["noise"].tolist())


def spooled_inputs(spool: Spool, places: Array) -> Array:
    """`(b, n, 3)` float32 network inputs."""
    return np.stack([spool.read(p).view(np.float32).reshape(-1, 3) for p in places.tolist()])


def _among(keys: Array, key: int) -> bool:
    return bool(places_in(keys, np.array(key, np.uint64)) >= 0)
