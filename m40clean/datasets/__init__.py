"""Sources in every layout, behind one interface."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from m40clean.datasets import listing, resampled, shards
from m40clean.datasets.arrays import Arrays
from m40clean.datasets.base import BUILD_RECORD, Dataset, is_clutter
from m40clean.datasets.tree import TreeDataset
from m40clean.errors import BadInput
from m40clean.shapes import Array
from m40clean.tables import NoHeader, read_json

type Source = str | os.PathLike[str] | Dataset | Sequence[Any] | Array
"""A folder, zip, HDF5 file or CSV of paths; an `Arrays`; or just the shapes for one."""


@contextmanager
def open_source(source: Source) -> Iterator[Dataset]:
    if isinstance(source, Dataset):
        yield source
    elif not isinstance(source, str | os.PathLike):
        yield Arrays(source)
    elif Path(source).suffix.lower() == ".zip" and Path(source).is_file():
        with tempfile.TemporaryDirectory(prefix="m40clean-") as folder:
            try:
                dataset = _unzipped(Path(source), Path(folder))
                dataset.archive = Path(source)
                yield dataset
            except BadInput as error:
                raise BadInput(str(error).replace(folder, str(source))) from None
    else:
        yield open_path(Path(source))


def open_path(path: Path) -> Dataset:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder")
    if path.is_dir():
        return _release_in(path) or TreeDataset(path)
    if path.suffix.lower() in shards.SUFFIXES:
        return _hdf5(path)
    if path.suffix.lower() in listing.SUFFIXES:
        return listing.ListedDataset(path)
    raise BadInput(f"{path}: a source is a folder, a zip, an HDF5 file or a CSV of paths")


def guard_output(dataset: Dataset, out: Path) -> None:
    """Refuse an output that lies in the source, or holds it."""
    real = out.resolve()
    for path in [dataset.archive] if dataset.archive else dataset.territory():
        if real.is_relative_to(path.resolve()):
            raise BadInput(f"{out}: is inside the source {path}; choose another place with --out")
        if path.resolve().is_relative_to(real):
            raise BadInput(f"{out}: holds the source {path}; choose another place with --out")


def _hdf5(path: Path) -> Dataset:
    from m40clean.datasets.hdf5 import Hdf5Dataset  # h5py is slow to import.

    return Hdf5Dataset(path)


def _release_in(folder: Path) -> Dataset | None:
    """The dataset that side files describe, in this folder or in the only one inside it."""
    if (folder / BUILD_RECORD).is_file() and (
        entry := read_json(folder / BUILD_RECORD).get("entry")
    ):
        return open_path(folder / entry)
    if resampled.list_prefix(folder):
        return resampled.ResampledDataset(folder)
    if shards.holds_shards(folder):
        return _hdf5(folder)
    contents = _contents(folder)
    if len(contents) == 1 and contents[0].is_dir() and not contents[0].is_symlink():
        return _release_in(contents[0])
    inner = [path for path in contents if path.is_dir() and path.name.startswith("main_split")]
    if inner and shards.holds_shards(inner[0]):
        raise BadInput(f"{folder}: holds several ScanObjectNN splits; name one, such as {inner[0]}")
    return None


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def _unzipped(archive: Path, folder: Path) -> Dataset:
    try:
        with zipfile.ZipFile(archive) as file:
            size, free = sum(m.file_size for m in file.infolist()), shutil.disk_usage(folder).free
            if size > free:
                raise BadInput(
                    f"{archive}: unpacks to {size / 1e9:.1f} GB, but {tempfile.gettempdir()} has "
                    f"{free / 1e9:.1f} GB free; set TMPDIR to a larger place"
                )
            file.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BadInput(f"{archive}: is truncated, damaged or encrypted ({error})") from None
    # Zipping a folder wraps the dataset in it, and ids must not depend on that.
    contents = _contents(folder)
    if len(contents) == 1 and contents[0].is_dir():
        folder, contents = contents[0], _contents(contents[0])
    tables = [path for path in contents if path.suffix.lower() in listing.SUFFIXES]
    if len(tables) == 1:
        try:
            return listing.ListedDataset(tables[0])
        except NoHeader:
            pass
    return open_path(folder)
