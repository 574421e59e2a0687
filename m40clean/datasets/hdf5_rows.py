"""The arrays of an HDF5 shard that have an entry per object, and a shard's edited version."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from m40clean.datasets.base import Fetch, StoredContent, is_identifier_name
from m40clean.datasets.hdf5_blocks import opened, reading, source_file
from m40clean.errors import BadInput
from m40clean.formats import npy
from m40clean.normals import is_normal_array
from m40clean.shapes import Array, Motion, hash_array

DATA, LABEL = "data", "label"
# These describe the dataset, even if their length happens to be the number of rows.
_GLOBAL_NAME = re.compile(
    r"(?i)(class|label|category|shape|synset|part)_?(names|list|map|weights|colou?rs)"
    r"|classes|categories|synsets|(global_|dataset_)?(mean|std)|palette|colou?rmap"
)
# A shorter attribute is more likely a vector, such as an origin, than a value per row.
_MIN_ROW_ATTRIBUTE_LENGTH = 5


class ShardEdits(NamedTuple):
    kept_rows: Array
    """`(k,)` ascending row indices."""
    labels: Mapping[int, int]
    motions: Mapping[int, Motion]
    """Both by row index, for the rows that change."""


def find_row_keys(shards: Sequence[tuple[Path, int]]) -> set[str]:
    """Return the keys that have one entry per row in every shard, given with its row count."""
    row_keys, other_keys = {DATA, LABEL}, set[str]()
    for path, row_count in shards:
        with opened(path) as file:
            for key, member in _walk(file):
                if isinstance(member, h5py.Dataset):
                    is_per_row = _is_per_row(key, member.shape or (), row_count)
                    (row_keys if is_per_row else other_keys).add(key)
    return row_keys - other_keys


def fetch_row_content(fetch: Fetch, path: str, row: int, keys: Collection[str]) -> StoredContent:
    """Fetch an object with its entries in the arrays `keys`. Labels and ids are no content."""
    with opened(Path(path)) as file:
        arrays = {
            key: np.asarray(file[key][row])
            for key in sorted(keys)
            if key in file and key != LABEL and not is_identifier_name(key.rpartition("/")[2])
        }
    cloud = arrays.pop(DATA)
    attachments = {key: hash_array(array) for key, array in arrays.items()}
    # The suffix keeps a key such as `faces` from being read as geometry.
    fields = {f"{key} array" if npy.is_geometry_key(key) else key: a for key, a in arrays.items()}
    return StoredContent(
        fetch(), attachments, lambda: npy.build_content({"points": cloud} | fields)
    )


def is_self_contained(path: Path) -> bool:
    """Return whether a copy of the file's bytes holds all of its data."""
    with opened(path) as file:
        return not any(
            member is None
            or (isinstance(member, h5py.HLObject) and member.file != file)
            or (isinstance(member, h5py.Dataset) and (member.is_virtual or member.external))
            for _, member in _walk(file)
        )


def write_shard(
    path: Path,
    target: Path,
    edits: ShardEdits,
    row_keys: Collection[str],
    block_rows: int,
    read_data: Callable[[int], Array],
) -> list[str]:
    """Write an edited shard.

    Args:
        path: The source shard.
        target: The new file.
        edits: What changes.
        row_keys: The arrays that follow their rows. Any other stays whole.
        block_rows: The number of rows to hold in memory.
        read_data: Returns the block of `data` that starts at a row.

    Returns:
        The keys and attributes that cannot be carried: broken links and object references.
    """
    omitted_keys = []
    with source_file(path) as source, h5py.File(target, "w") as copy:
        if edits.motions and source[DATA].dtype.kind != "f":
            raise BadInput(f"{path}: whole-number points cannot hold a moved shape")
        row_count = len(source[DATA])
        omitted_keys += _copy_attributes(source, copy, edits.kept_rows, row_count)
        for key, member in _walk(source):
            if isinstance(member, h5py.SoftLink):
                copy[key] = member
            elif member is None or _holds_references(getattr(member, "dtype", np.dtype("u1"))):
                omitted_keys.append(key)
            elif isinstance(member, h5py.Datatype):
                source.copy(member, copy, key)
            else:
                if isinstance(member, h5py.Group):
                    copy.create_group(key)
                elif key in row_keys:
                    read_block = read_data if key == DATA else None
                    _write_rows(path, member, copy, key, edits, block_rows, read_block)
                elif member.is_virtual or member.external:
                    copy.create_dataset(key, data=member[()], dtype=member.dtype)
                else:
                    source.copy(member, copy, key, without_attrs=True)
                omitted_keys += _copy_attributes(member, copy[key], edits.kept_rows, row_count)
    return omitted_keys


def _write_rows(
    path: Path,
    stored: h5py.Dataset,
    copy: h5py.File,
    key: str,
    edits: ShardEdits,
    block_rows: int,
    read_block: Callable[[int], Array] | None,
) -> None:
    written = copy.create_dataset(key, (len(edits.kept_rows), *stored.shape[1:]), stored.dtype)
    for start in range(0, len(stored), block_rows):
        first, last = np.searchsorted(edits.kept_rows, [start, start + block_rows])
        if first == last:
            continue
        with reading(path):
            block = read_block(start) if read_block else stored[start : start + block_rows]
        rows = edits.kept_rows[first:last]
        block = block[rows - start]
        for index, row in enumerate(rows.tolist()):
            if key == LABEL and row in edits.labels:
                block[index] = edits.labels[row]
            elif key == DATA and row in edits.motions:
                block[index] = edits.motions[row].columns(block[index])
            elif row in edits.motions and is_normal_array(key, np.asarray(block[index])):
                block[index] = edits.motions[row].rotate_normal_array(block[index])
        written[first:last] = block


def _copy_attributes(source: Any, copy: Any, kept_rows: Array, row_count: int) -> list[str]:
    """Copy the attributes with their types; return the names of those that hold references."""
    omitted_names = []
    for name in source.attrs:
        attribute = source.attrs.get_id(name)
        if _holds_references(attribute.dtype):
            omitted_names.append(f"{source.name}@{name}")
            continue
        value, shape = source.attrs[name], attribute.shape or ()
        if row_count >= _MIN_ROW_ATTRIBUTE_LENGTH and _is_per_row(name, shape, row_count):
            value = value[kept_rows]
        copy.attrs.create(name, value, dtype=attribute.dtype)
    return omitted_names


def _holds_references(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return any(_holds_references(dtype[name]) for name in dtype.names)
    item_type = h5py.check_vlen_dtype(dtype)
    return bool(h5py.check_ref_dtype(item_type if isinstance(item_type, np.dtype) else dtype))


def _is_per_row(key: str, shape: tuple[int, ...], row_count: int) -> bool:
    return shape[:1] == (row_count,) and not _GLOBAL_NAME.fullmatch(key.rpartition("/")[2])


def _walk(
    group: h5py.Group, prefix: str = "", ancestors: tuple[h5py.Group, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each full key with its object, its `SoftLink`, or None for a broken link or a cycle."""
    for name in group:
        link, member = group.get(name, getlink=True), group.get(name)
        # `data` and `label` are always written out, since edits address them by these names.
        if isinstance(link, h5py.SoftLink) and prefix + name not in (DATA, LABEL):
            yield prefix + name, link
        elif not isinstance(member, h5py.Group):
            yield prefix + name, member
        elif member in (*ancestors, group):
            yield prefix + name, None
        else:
            yield prefix + name, member
            yield from _walk(member, f"{prefix}{name}/", (*ancestors, group))
