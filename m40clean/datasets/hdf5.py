"""Clouds in HDF5 shards: ModelNet40's release, ScanObjectNN, and files like them."""

import json
import shutil
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import h5py
import numpy as np

from m40clean.datasets.base import SPLITS, Dataset, Fetch, FetchContent, Item, Row
from m40clean.datasets.copying import Copier
from m40clean.datasets.hdf5_blocks import Blocks, opened
from m40clean.datasets.hdf5_rows import (
    ShardEdits,
    fetch_row_content,
    find_row_keys,
    is_self_contained,
    write_shard,
)
from m40clean.datasets.shards import (
    SCANOBJECTNN,
    SUFFIXES,
    id2file,
    id_file,
    listed_in,
    read_ids,
    shards_in,
    with_partner,
)
from m40clean.datasets.side_files import list_documents, list_entries
from m40clean.errors import BadInput
from m40clean.shapes import Motion
from m40clean.tables import read_lines

MAX_POINTS = 50_000_000
MAX_ROWS = 20_000_000
_BLOCK_BYTES = 8 << 20
_CLASS_FILE = "shape_names.txt"
_SCANOBJECTNN_CLASSES = (
    "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"
)


class _Shard(NamedTuple):
    path: Path
    address: str
    """The same, from any working folder."""
    start: int
    """The position of its first row in the dataset."""
    length: int
    block_rows: int
    entries: list[str] | None
    """Its `id2file` list, such as `sofa/sofa_0307.ply`."""


class Hdf5Dataset(Dataset):
    layout = "HDF5"

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        files = shards_in(path) if path.is_dir() else with_partner(path)
        self._names: list[str] = []
        if (self._folder / _CLASS_FILE).exists():
            self._names = read_lines(self._folder / _CLASS_FILE)
        elif SCANOBJECTNN.fullmatch(next(iter(files)).name):
            self._names = _SCANOBJECTNN_CLASSES.split()
        self._shards: list[_Shard] = []
        self._compressed = False
        items: list[Item] = []
        for file, split in files.items():
            items += self._add_shard(file, split, len(items))
        super().__init__(path, items, self._names)
        self._starts = [shard.start for shard in self._shards]
        # Enough blocks are kept that a build unpacks ModelNet40's points only once.
        self._blocks = Blocks(64 if self._compressed else 4)

    def territory(self) -> list[Path]:
        return [self.path, *(shard.path for shard in self._shards)]

    def locate(self, position: int) -> Fetch:
        shard = self._shards[self._find_shard_index(position)]
        return partial(self._blocks.fetch, shard.address, shard.block_rows, position - shard.start)

    def locate_content(self, position: int) -> FetchContent:
        shard, fetch = self._shards[self._find_shard_index(position)], self.locate(position)
        row = position - shard.start
        return partial(fetch_row_content, fetch, shard.address, row, self._row_keys)

    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        shares: list[list[Row]] = [[] for _ in self._shards]
        for row in rows:
            shares[self._find_shard_index(row.position)].append(row)
        for shard, shard_rows in zip(self._shards, shares, strict=True):
            self._write_shard(shard, shard_rows, copier)
            self._write_ids(shard, shard_rows, copier)
            for _ in shard_rows:
                done()
        for split in SPLITS if name and self.path.is_dir() else ():
            if (listing := self._folder / f"{split}_files.txt").exists():
                lines = "".join(f"data/{name}/{file.name}\n" for file in listed_in(listing))
                copier.reserve(listing.name).write_text(lines, encoding="utf-8")
        self._copy_other_files(rows, copier)
        return [self.items[row.position].id for row in rows]

    @cached_property
    def _row_keys(self) -> set[str]:
        return find_row_keys([(shard.path, shard.length) for shard in self._shards])

    def _find_shard_index(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def _add_shard(self, path: Path, split: str, start: int) -> list[Item]:
        with opened(path) as file:
            data = file.get("data")
            if not isinstance(data, h5py.Dataset):
                raise BadInput(f"{path}: has no 'data' key, only: {', '.join(file) or 'none'}")
            if data.ndim != 3 or not 3 <= data.shape[2] <= 64 or data.dtype.kind not in "fiu":
                raise BadInput(
                    f"{path}: 'data' is {data.shape} {data.dtype}, not (rows, points, 3)"
                )
            if len(data) > MAX_ROWS or data.shape[1] > MAX_POINTS:
                raise BadInput(
                    f"{path}: 'data' is {data.shape}, over the limit of {MAX_ROWS:,} rows "
                    f"of {MAX_POINTS:,} points"
                )
            count = len(data)
            self._compressed |= bool(data.compression)
            block_rows = max(_BLOCK_BYTES * count // max(data.nbytes, 1), 1)
            if data.chunks:
                block_rows = max(block_rows // data.chunks[0], 1) * data.chunks[0]
            labels = self._labels(path, file["label"], count) if "label" in file else [""] * count
        entries = read_ids(id2file(path), path, count)
        self._shards.append(_Shard(path, str(path.absolute()), start, count, block_rows, entries))
        if entries is None:
            ids = read_ids(id_file(path), path, count) or [f"{path.name}:{r}" for r in range(count)]
            return [Item(i, label, split) for i, label in zip(ids, labels, strict=True)]
        items = []
        for row, (entry, label) in enumerate(zip(entries, labels, strict=True)):
            named = PurePosixPath(entry)
            if self._names and label and named.parent.name not in ("", label):
                raise BadInput(
                    f"{id2file(path)}: entry {row} is '{entry}', but row {row} of {path.name} "
                    f"has the label '{label}'; the ids and the labels disagree"
                )
            items.append(Item(named.stem, label, split))
        if not self._names and any("/" in entry for entry in entries):
            raise BadInput(f"{self._folder / _CLASS_FILE}: is missing; it names the labels")
        return items

    def _labels(self, path: Path, stored: h5py.Dataset, count: int) -> list[str]:
        if not isinstance(stored, h5py.Dataset):
            raise BadInput(f"{path}: 'label' is a group, not an array")
        if stored.shape not in ((count,), (count, 1)) or stored.dtype.kind not in "fiu":
            raise BadInput(
                f"{path}: 'label' is {stored.shape} {stored.dtype}, "
                f"not one number for each of the {count} rows of 'data'"
            )
        labels = []
        for row, number in enumerate(stored[()].reshape(-1).tolist()):
            if number % 1 != 0 or (self._names and not 0 <= number < len(self._names)):
                raise BadInput(f"{path}: row {row} has the label {number}, which names no class")
            labels.append(self._names[int(number)] if self._names else str(int(number)))
        return labels

    def _entry(self, shard: _Shard, row: Row) -> str:
        assert shard.entries is not None
        entry = PurePosixPath(shard.entries[row.position - shard.start])
        if row.label == self.items[row.position].label or not entry.parent.name:
            return shard.entries[row.position - shard.start]
        return str(entry.parent.parent / row.label / entry.name)

    def _write_shard(self, shard: _Shard, rows: list[Row], copier: Copier) -> None:
        labels, motions = {}, {}
        for position, label, linear in rows:
            if label != self.items[position].label:
                labels[position - shard.start] = self.class_numbers[label]
            if linear is not None:
                motions[position - shard.start] = Motion.of(self.read(position), linear)
        target = copier.reserve(shard.path.name)
        if (
            len(rows) == shard.length
            and not labels
            and not motions
            and is_self_contained(shard.path)
        ):
            shutil.copyfile(shard.path, target)
            return
        kept_rows = np.array([row.position - shard.start for row in rows], np.int64)
        omitted_keys = write_shard(
            shard.path,
            target,
            ShardEdits(kept_rows, labels, motions),
            self._row_keys,
            shard.block_rows,
            lambda start: self._blocks.read(shard.address, start, shard.block_rows),
        )
        for key in omitted_keys:
            copier.leave_out(f"{shard.path.name}:{key}", "is a broken link, or holds references")

    def _write_ids(self, shard: _Shard, rows: list[Row], copier: Copier) -> None:
        if shard.entries is None:
            listing, entries = id_file(shard.path), [self.items[r.position].id for r in rows]
            is_unchanged = len(rows) == shard.length and not listing.exists()
        else:
            listing, entries = id2file(shard.path), [self._entry(shard, row) for row in rows]
            is_unchanged = entries == shard.entries
        if not is_unchanged:
            copier.reserve(listing.name).write_text(json.dumps(entries), encoding="utf-8")

    def _copy_other_files(self, rows: list[Row], copier: Copier) -> None:
        edited = self.find_dropped_or_relabeled(rows)
        has_edits = bool(edited) or any(row.linear is not None for row in rows)
        shard_paths = {shard.path for shard in self._shards}
        paths = list_entries(self._folder) if self.path.is_dir() else self._list_own_documents()
        # Another HDF5 file, such as a validation subset, may repeat rows that the edits change.
        other_shards = [
            path
            for path in paths
            if has_edits
            and path.suffix.lower() in SUFFIXES
            and self._folder / path not in shard_paths
        ]
        omitted = {
            *other_shards,
            *(PurePosixPath(id2file(Path(p)).as_posix()) for p in other_shards),
        }
        omitted -= {PurePosixPath(id2file(path).name) for path in shard_paths}
        for path in filter(omitted.__contains__, paths):
            copier.leave_out(
                path, "is not part of the dataset, and may hold rows without the edits"
            )
        remaining = (path for path in paths if path not in omitted)
        copier.copy_other_files(self._folder, remaining, {self.items[p].id for p in edited})

    def _list_own_documents(self) -> list[PurePosixPath]:
        """For a source that is one file, return the documents beside it and its id lists."""
        id_lists = {id2file(shard.path).name for shard in self._shards}
        return [
            PurePosixPath(path.name)
            for path in list_documents(self._folder)
            if path.name in id_lists or not path.name.endswith(("_id2file.json", "_files.txt"))
        ]
