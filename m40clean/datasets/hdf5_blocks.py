"""Reading HDF5 by blocks of rows. The release is compressed in chunks of many rows, so single
rows are very slow to read."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py

from m40clean.datasets.base import Stored
from m40clean.errors import BadInput
from m40clean.shapes import Array, Shape, checksum_of


class Blocks:
    """Keeps the blocks that were read last. Its copies in another process share one such store."""

    def __init__(self, kept: int, identity: str = "") -> None:
        self._arguments = (kept, identity or uuid.uuid4().hex)
        self.read = lru_cache(kept)(_block)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, self._arguments

    def fetch(self, path: str, block_rows: int, row: int) -> Stored:
        with self._lock:
            cloud = self.read(path, row - row % block_rows, block_rows)[row % block_rows]
        decoder = f"{cloud.shape} {cloud.dtype.str}"
        return Stored(checksum_of(cloud), lambda: Shape(cloud[:, :3]), decoder)


@lru_cache(1)
def _shared(kept: int, identity: str) -> Blocks:
    return Blocks(kept, identity)


def _block(path: str, start: int, rows: int) -> Array:
    with opened(Path(path)) as file:
        return file["data"][start : start + rows]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError) as error:
        raise BadInput(f"{path}: is truncated, damaged or not HDF5 ({error})") from None


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    with reading(path), source_file(path) as file:
        yield file


def source_file(path: Path) -> h5py.File:
    """Without a lock, which shared storage may not grant."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        # HDF5 wants one setting for a file in a process, and the caller may have it open.
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")
