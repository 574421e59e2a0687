"""Results that outlive a run."""

import time
import uuid
import zipfile
import zlib
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.lib.recfunctions import require_fields

from m40clean.outputs import new_file
from m40clean.pipeline.rows import Rows, places_in, slices
from m40clean.shapes import Array

_FLUSH_SECONDS = 5
_PART_BYTES = 32 << 20


class Cache:
    """Rows of one dtype in NPZ parts. Each part appears whole, so a killed run loses seconds.

    As a context manager, it saves what was added, also when the block fails.
    """

    def __init__(self, folder: Path | None, dtype: np.dtype[Any], saves: bool = True) -> None:
        """With no `folder`, it starts empty. Unless it `saves`, the folder is only read."""
        self._folder = folder if saves else None
        self.rows = Rows(dtype, self._folder and self._folder.parent)
        for path in _parts(folder):
            try:
                with np.load(path) as part:
                    rows = part["rows"]
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
                continue  # A damaged part only costs the time to compute it again.
            if rows.dtype == dtype:
                self.rows.append(rows)
            elif not saves and set(rows.dtype.names or ()) < set(dtype.names or ()):
                # An earlier release's run stays readable: the fields that it lacks are zero.
                self.rows.append(require_fields(rows, dtype))
        self._saved, self._saved_at = len(self.rows), time.monotonic()

    def keys(self) -> Array:
        """The sorted keys of the shapes that it knows."""
        return np.sort(self.rows["key"])

    def of(self, keys: Array) -> Rows:
        """The row of each key."""
        order = np.argsort(self.rows["key"])
        places = places_in(self.rows["key"][order], keys)
        assert (places >= 0).all()
        return self.rows.subset(order[places])

    def add(self, rows: Array) -> None:
        self.rows.append(rows)
        if time.monotonic() - self._saved_at > _FLUSH_SECONDS:
            self._save()

    def keep(self, keys: Array, *columns: str) -> None:
        """Stop storing the rows about other shapes than `keys`, once those are a fifth of all."""
        known = [places_in(keys, self.rows.field(name)[:]) >= 0 for name in columns or ["key"]]
        wanted = np.flatnonzero(np.all(known, axis=0))
        if len(wanted) < 0.8 * len(self.rows):
            outdated = _parts(self._folder)
            self._write(self.rows.subset(wanted))
            for path in outdated:
                path.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._save()

    def _save(self) -> None:
        self._write(self.rows.subset(slice(self._saved, None)))
        self._saved, self._saved_at = len(self.rows), time.monotonic()

    def _write(self, rows: Rows) -> None:
        if self._folder is None:
            return
        for part in slices(len(rows), _PART_BYTES // rows.dtype.itemsize):
            self._folder.mkdir(exist_ok=True)
            with (
                new_file(self._folder / f"{uuid.uuid4().hex}.npz") as partial,
                zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
                archive.open("rows.npy", "w", force_zip64=True) as file,
            ):
                np.save(file, rows[part])


def _parts(folder: Path | None) -> list[Path]:
    return sorted(folder.glob("*.npz")) if folder else []
