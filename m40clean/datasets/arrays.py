"""Shapes that are passed in Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path
from typing import Any

from m40clean.datasets.base import (
    SPLITS,
    Dataset,
    Fetch,
    FetchContent,
    Item,
    Row,
    Stored,
    StoredContent,
    split_named,
)
from m40clean.datasets.conversion import NamedArrays, convert_shape, convert_texts
from m40clean.datasets.copying import Copier
from m40clean.errors import BadInput
from m40clean.formats import npy
from m40clean.shapes import Array, Motion, checksum_of, hash_array
from m40clean.tables import write_table

_GEOMETRY_KEYS = ("points", "faces")


class Arrays(Dataset):
    """A source made of arrays, for `audit`, `build` and `load`.

    Args:
        shapes: A (B, N, C) or channels-first (B, C, N) batch, or a sequence of shapes. A shape is
            an (N, 3 or more) array, tensor or DataFrame, a `(vertices, faces)` tuple, or a mesh or
            cloud of trimesh or Open3D.
        labels: (B,) class names or numbers. None and NaN are no label.
        splits: (B,) split names.
        ids: (B,) unique names; by default the row numbers.

    All four are taken by position, whatever the index of a pandas object.
    """

    layout = "arrays"
    build_entry = "labels.csv"

    def __init__(
        self,
        shapes: Sequence[Any] | Array,
        labels: Sequence[Any] | Array | None = None,
        splits: Sequence[str] | Array | None = None,
        ids: Sequence[Any] | Array | None = None,
    ) -> None:
        self._shapes = _convert_batch(shapes)
        count = len(self._shapes)
        words = convert_texts("splits", splits, count)
        for word in set(words) - {""}:
            if not split_named(word):
                raise BadInput(f"arrays: the split '{word}' is not one of {', '.join(SPLITS)}")
        names = convert_texts("ids", range(count) if ids is None else ids, count)
        if "" in names:
            raise BadInput(f"arrays: ids[{names.index('')}] is missing")
        classes = convert_texts("labels", labels, count)
        super().__init__(Path("arrays"), list(map(Item, names, classes, map(split_named, words))))
        # Any other sequence may load its shapes on demand, so only its first is validated now.
        for position in range(count if isinstance(self._shapes, list | tuple) else 1):
            self._convert(position)

    def territory(self) -> list[Path]:
        return []

    def locate(self, position: int) -> Fetch:
        arrays = self._convert(position)
        return partial(_wrap_arrays, {key: arrays[key] for key in _GEOMETRY_KEYS if key in arrays})

    def locate_content(self, position: int) -> FetchContent:
        return partial(_wrap_content, self._convert(position))

    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        lines = []
        for row in rows:
            arrays, item = self._convert(row.position), self.items[row.position]
            if row.linear is not None:
                arrays = npy.move_arrays(arrays, Motion.of(self.read(row.position), row.linear))
            lines.append([f"shapes/{row.position:07}.npz", row.label, item.split, item.id])
            npy.write_archive(copier.reserve(lines[-1][0]), arrays)
            done()
        write_table(copier.reserve(self.build_entry), ["path", "label", "split", "id"], lines)
        return [line[0] for line in lines]

    def _convert(self, position: int) -> NamedArrays:
        try:
            return convert_shape(self._shapes[position])
        except ValueError as error:
            raise BadInput(f"arrays: shapes[{position}] is no cloud or mesh: {error}") from None


def _convert_batch(shapes: Any) -> Sequence[Any] | Array:
    """Return `shapes` in a form that is indexed by position."""
    is_indexable = hasattr(shapes, "__len__") and hasattr(shapes, "__getitem__")
    is_sequence = is_indexable or isinstance(shapes, Iterable)
    if not is_sequence or isinstance(shapes, str | bytes | os.PathLike | Mapping | Set):
        raise BadInput(f"arrays: shapes must be a sequence, got {type(shapes).__name__}")
    holds_objects = getattr(getattr(shapes, "dtype", None), "kind", "") == "O"
    if getattr(shapes, "ndim", 3) != 3 and not holds_objects:
        raise BadInput(
            f"arrays: shapes must be a (shapes, points, 3) batch or a sequence of shapes, got a "
            f"{tuple(shapes.shape)} {type(shapes).__name__}; put a single shape in a list"
        )
    return shapes if is_indexable and not holds_objects else list(shapes)


def _wrap_arrays(arrays: NamedArrays) -> Stored:
    points = arrays["points"]
    geometry = {key: arrays[key] for key in _GEOMETRY_KEYS if key in arrays}
    checksum = checksum_of(repr((points.shape, points.dtype)).encode(), *geometry.values())
    decoder = repr([(array.shape, array.dtype.str) for array in geometry.values()])
    return Stored(checksum, partial(npy.build_shape, geometry), decoder)


def _wrap_content(arrays: NamedArrays) -> StoredContent:
    attachments = {key: hash_array(a) for key, a in arrays.items() if key not in _GEOMETRY_KEYS}
    return StoredContent(_wrap_arrays(arrays), attachments, partial(npy.build_content, arrays))
