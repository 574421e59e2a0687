"""What the layouts with one file per shape share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from m40clean import formats
from m40clean.content import MATERIALS, Content
from m40clean.datasets.base import Dataset, Fetch, FetchContent, Item, Row, Stored, StoredContent
from m40clean.datasets.copying import Copier
from m40clean.errors import BrokenShape
from m40clean.outputs import hash_file
from m40clean.shapes import Motion, checksum_of

_Z_UP_FORMATS = (".off", ".stl")
_GLTF_FORMATS = (".gltf", ".glb")
_SIDE_FILES = "side files"

type Placement = dict[Path, PurePosixPath]
"""The path in the build for each file of one object, the shape file first."""


def fetch_file(path: Path) -> Stored:
    return _wrap_bytes(path, formats.file_bytes(path))


def fetch_file_content(
    path: Path, side_files: Sequence[Path] = (), cells: Sequence[tuple[str, str]] = ()
) -> StoredContent:
    """Fetch a shape file with its materials, its `side_files`, and its `cells` of a table."""
    data = formats.file_bytes(path)
    metadata, companions = dict(cells), formats.companions(path, data)
    # The checksum of a glTF file covers its buffers and images.
    if companions and path.suffix.lower() not in _GLTF_FORMATS:
        metadata[MATERIALS] = checksum_of(*(_hash_attachment(file).encode() for file in companions))
    absolute_companions = set(map(normalize_path, companions))
    descriptions = [
        os.fsencode(f"{file.name.removeprefix(path.stem)}/{_hash_attachment(file)}/")
        for file in side_files
        if normalize_path(file) not in absolute_companions and file.is_file()
    ]
    opaque = {_SIDE_FILES: checksum_of(*descriptions)} if descriptions else {}

    def decode() -> Content:
        content = formats.read_content(path, data)
        return replace(content, metadata=metadata, uninterpreted=[*content.uninterpreted, *opaque])

    return StoredContent(_wrap_bytes(path, data), metadata | opaque, decode)


def _hash_attachment(path: Path) -> str:
    """An unreadable file equals only itself."""
    try:
        return hash_file(path)
    except OSError:
        return ascii(path)


def _wrap_bytes(path: Path, data: bytes) -> Stored:
    suffix = path.suffix.lower()
    # A glTF file may hold none of its own geometry.
    companions = formats.companions(path, data) if suffix in _GLTF_FORMATS else []
    checksum = checksum_of(data, *map(formats.file_bytes, companions))
    return Stored(checksum, lambda: formats.read_shape(path, data), formats.MODULES.get(suffix, ""))


class FileDataset(Dataset):
    normal_columns: tuple[int, ...] = ()

    def __init__(
        self, path: Path, items: list[Item], files: list[Path], classes: Sequence[str] = ()
    ) -> None:
        super().__init__(path, items, classes)
        self.files = files
        z_up = sum(file.suffix.lower() in _Z_UP_FORMATS for file in files)
        self.up = "z" if 2 * z_up > len(files) else "y"

    def locate(self, position: int) -> Fetch:
        return partial(fetch_file, self.files[position].absolute())

    def locate_content(self, position: int) -> FetchContent:
        side_files = [file.absolute() for file in self.get_side_files(position)]
        path = self.files[position].absolute()
        return partial(fetch_file_content, path, side_files, self.describe_cells(position))

    def find_side_files(self) -> dict[int, list[Path]]:
        """Return, by position, the files that belong to an object without being named in it."""
        raise NotImplementedError

    def describe_cells(self, position: int) -> list[tuple[str, str]]:
        """Return the names and values of what a table says about an object."""
        return []

    def get_side_files(self, position: int) -> list[Path]:
        return self._side_files.get(position, [])

    def find_companions(self, position: int) -> list[Path]:
        """Return the files that the shape file refers to, such as materials and buffers."""
        file = self.files[position]
        if file.suffix.lower() not in formats.WITH_COMPANIONS:
            return []
        try:
            return formats.companions(file, formats.file_bytes(file))
        except BrokenShape:
            return []

    def place_beside(self, position: int, target: PurePosixPath) -> Placement:
        """Keep all files of an object in their relative positions, with the shape at `target`."""
        source = self.files[position]
        files = [*self.get_side_files(position), *self.find_companions(position)]
        return {source: target} | {file: place_relative(target, source, file) for file in files}

    def write_objects(
        self, rows: list[Row], placements: list[Placement], copier: Copier, done: Callable[[], None]
    ) -> None:
        # Shapes come first, since one may also be another's side file.
        for row, placement in zip(rows, placements, strict=True):
            source = self.files[row.position]
            if row.linear is None:
                copier.copy(source, placement[source])
            else:
                motion = Motion.of(self.read(row.position), row.linear)
                motion = motion._replace(normal_columns=self.normal_columns)
                data = formats.moved_bytes(source, formats.file_bytes(source), motion)
                copier.reserve(placement[source]).write_bytes(data)
            done()
        for placement in placements:
            for file, target in list(placement.items())[1:]:
                copier.copy(file, target)

    def copy_dataset_files(
        self, rows: list[Row], root: Path, paths: list[PurePosixPath], copier: Copier
    ) -> None:
        """Copy those of `paths` under `root` that belong to no dropped or relabeled object."""
        edited = self.find_dropped_or_relabeled(rows)
        owned_files = {
            normalize_path(file)
            for position in edited
            for file in self.place_beside(position, PurePosixPath("shape"))
        }
        remaining = (path for path in paths if normalize_path(root / path) not in owned_files)
        # A name that an unedited object has too, such as `model`, shows nothing.
        edited_names, other_names = set[str](), set[str]()
        for position, (item, file) in enumerate(zip(self.items, self.files, strict=True)):
            names = {item.id, file.name, file.stem, file.parent.name} - {item.label, item.split}
            (edited_names if position in edited else other_names).update(names)
        copier.copy_other_files(root, remaining, edited_names - other_names)

    @cached_property
    def _side_files(self) -> dict[int, list[Path]]:
        return self.find_side_files()


def place_relative(target: PurePosixPath, source: Path, file: Path) -> PurePosixPath:
    """Return where `file` must be, to keep its position relative to `source` at `target`."""
    moved = os.path.normpath(target.parent / os.path.relpath(file, source.parent))
    return PurePosixPath(Path(moved).as_posix())


def normalize_path(path: Path) -> Path:
    """Return the absolute path without `..`. Links stay, as they are part of the layout."""
    return Path(os.path.abspath(path))  # noqa: PTH100
