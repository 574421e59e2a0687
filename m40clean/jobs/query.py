"""Look new shapes up in an audited dataset. Nothing is written."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from m40clean import run_folder
from m40clean.datasets import Source, open_source, shards
from m40clean.datasets.base import CHANGED, Dataset, Fetch, FetchContent, Item
from m40clean.datasets.files import fetch_file, fetch_file_content
from m40clean.datasets.tree import shape_files
from m40clean.errors import BadInput
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.candidates import NEIGHBOURS, Proposer, ordered
from m40clean.pipeline.catalogue import Catalogue, stored_features
from m40clean.pipeline.copies import EQUALITIES, CopyProver
from m40clean.pipeline.judge import SAME, Match, identical
from m40clean.pipeline.registrar import MEASUREMENTS
from m40clean.pipeline.search import MAX_NEIGHBOURS, Searcher
from m40clean.pipeline.spool import Spool
from m40clean.pipeline.verify import Verifier
from m40clean.settings import Settings
from m40clean.tables import FilePath
from m40clean.work import Progress, Workers, no_progress

_Found = dict[int, tuple[list[tuple[Item, Match]], list[tuple[Item, float]]]]


class _Arrival(NamedTuple):
    name: str
    fetch: Fetch
    fetch_content: FetchContent

    @classmethod
    def from_file(cls, path: Path) -> "_Arrival":
        return cls(str(path), partial(fetch_file, path), partial(fetch_file_content, path))


@dataclass(frozen=True)
class Lookup:
    name: str
    twins: list[tuple[Item, Match]] = field(default_factory=list)
    """The `same` objects, then the `near` ones. A transform takes the new shape onto its twin."""
    neighbours: list[tuple[Item, float]] = field(default_factory=list)
    """The most similar objects, with the distance between the descriptors."""
    error: str = ""
    """Why the shape is unusable."""

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "twins": [item._asdict() | match.as_dict() for item, match in self.twins],
            "neighbours": [
                item._asdict() | {"descriptor_distance": d} for item, d in self.neighbours
            ],
            "error": self.error or None,
        }


def query(
    run: FilePath,
    shapes: FilePath | Sequence[FilePath] | Dataset,
    *,
    neighbours: int = 5,
    source: Source | None = None,
    progress: Progress = no_progress,
) -> list[Lookup]:
    """Find each shape's twins and neighbours, with the settings of the audit in `run`.

    `shapes` are files, folders, or an `Arrays`. Pass `source` if the audited data has moved or
    was arrays.
    """
    record, objects = run_folder.read_record(Path(run)), run_folder.read_objects(Path(run))
    source = run_folder.source_of(Path(run), record) if source is None else source
    cache_directory = run_folder.cache_folder(Path(run), record)
    features, keys = stored_features(cache_directory, run_folder.read_cache_keys(Path(run)))
    known = [(item, checksum) for item, checksum in objects if item.id in keys]
    if len(known) < record["source"]["usable"]:
        raise BadInput(f"{run}: its cache is incomplete, or from another release; audit again")

    with ExitStack() as stack:
        dataset = stack.enter_context(open_source(source))
        arrivals = list(_arrivals(shapes, stack))

        def find_position(index: int) -> int:
            name = known[index][0].id
            if name not in dataset.positions:
                raise BadInput(f"{name}: {CHANGED}")
            return dataset.positions[name]

        def locate(index: int) -> Fetch:
            if index >= len(known):
                return arrivals[index - len(known)].fetch
            return dataset.locate(find_position(index))

        def locate_content(index: int) -> FetchContent:
            if index >= len(known):
                return arrivals[index - len(known)].fetch_content
            return dataset.locate_content(find_position(index))

        names = [item.id for item, _ in known] + [arrival.name for arrival in arrivals]
        spool = Spool(Path(stack.enter_context(TemporaryDirectory(prefix="m40clean-"))))
        stack.enter_context(threadpool_limits(1, "blas"))
        catalogue = Catalogue(locate, names, spool, Workers(None, progress))
        catalogue.checksums[: len(known)] = [checksum for _, checksum in known]
        catalogue.object_keys = {index: keys[item.id] for index, (item, _) in enumerate(known)}
        catalogue.read(range(len(known), len(names)), features, anew=True)
        catalogue.index(features)
        prover = CopyProver(catalogue, locate_content, Cache(None, EQUALITIES))
        items, settings = [item for item, _ in known], Settings(**record["settings"])
        found = _look_up(catalogue, prover, items, settings, neighbours)
    return [
        Lookup(names[p], *found[p]) if p in found else Lookup(names[p], error=catalogue.broken[p])
        for p in range(len(known), len(names))
    ]


def _arrivals(
    shapes: FilePath | Sequence[FilePath] | Dataset, stack: ExitStack
) -> Iterator[_Arrival]:
    if isinstance(shapes, Dataset):
        for position, item in enumerate(shapes.items):
            yield _Arrival(item.id, shapes.locate(position), shapes.locate_content(position))
        return
    for path in map(Path, [shapes] if isinstance(shapes, str | os.PathLike) else shapes):
        if path.is_file() and path.suffix.lower() not in (".zip", *shards.SUFFIXES):
            yield _Arrival.from_file(path)
        elif path.is_dir() and (files := shape_files(path)[0]):
            yield from (_Arrival.from_file(path / file) for file in files)
        else:
            yield from _arrivals(stack.enter_context(open_source(path)), stack)


def _look_up(
    catalogue: Catalogue, prover: CopyProver, items: list[Item], settings: Settings, count: int
) -> _Found:
    """The twins and neighbours at each usable position after those of the audited `items`."""

    def list_audited_positions(shape: int) -> list[int]:
        return [position for position in catalogue.copies[shape] if position < len(items)]

    audited = np.flatnonzero([places[0] < len(items) for places in catalogue.copies])
    new = np.flatnonzero([places[-1] >= len(items) for places in catalogue.copies])
    matches = {n: {n: identical(catalogue.features["normalised"][n])} for n in new.tolist()}
    verifier = Verifier(catalogue, Cache(None, MEASUREMENTS), settings)
    searcher = Searcher(catalogue.workers)
    proposer, queries, reach = Proposer(catalogue.features, None, searcher), new, 2 * NEIGHBOURS
    while len(queries) and reach <= 2 * MAX_NEIGHBOURS:
        *pairs, crowds = proposer.propose(queries, audited, min(reach, MAX_NEIGHBOURS - 1))
        for (a, b), match in verifier.matches(ordered(np.vstack(pairs))).items():
            matches.get(a, {})[b], matches.get(b, {})[a] = match, match.reversed()
        # Only a shape whose neighbours are mostly twins can have more twins behind them.
        queries = np.array([n for n in crowds[:, 0].tolist() if 2 * len(matches[n]) > reach], int)
        reach *= 4

    descriptors = catalogue.features.field("descriptor")
    distances, rows = searcher.nearest(descriptors.subset(new), descriptors.subset(audited), count)
    found: _Found = {}
    object_matches: dict[tuple[int, int], Match] = {}
    for n, gaps, others in zip(
        new.tolist(), distances.tolist(), audited[rows].tolist(), strict=True
    ):
        closest = [
            (items[position], gap)
            for gap, other in zip(gaps, others, strict=True)
            for position in list_audited_positions(other)
        ]
        for arrival in (position for position in catalogue.copies[n] if position >= len(items)):
            found[arrival] = [], closest[:count]
            for other, match in matches[n].items():
                object_matches |= {(arrival, p): match for p in list_audited_positions(other)}
    for (arrival, position), match in prover.prove(object_matches).items():
        found[arrival][0].append((items[position], match))
    for twins, _ in found.values():
        twins.sort(key=lambda twin: (twin[1].relation != SAME, twin[1].distance, twin[0]))
    return found
