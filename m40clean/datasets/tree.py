"""Folders of shape files, whose folder names give the classes and splits."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath

from m40clean import formats
from m40clean.datasets import modelnet
from m40clean.datasets.base import Item, Row, class_in_id, escape_name, split_named
from m40clean.datasets.copying import Copier, have_equal_bytes
from m40clean.datasets.files import FileDataset, Placement
from m40clean.datasets.side_files import (
    assign_side_files,
    find_object_directories,
    list_entries,
    list_visible_files,
)
from m40clean.errors import BadInput

# These suffixes are also those of notes and lists.
_AMBIGUOUS = (".txt", ".csv")
_MAX_NESTING = 8
_NOTES = re.compile(r"(?i)read_?me|licen[cs]e|notes?|labels?|metadata|classes|changelog")
_THREE_NUMBERS = re.compile(
    rb"""(?m)^[ \t"]*(?:[-+]?[\d.]++(?:[eE][-+]?\d+)?(?:[ \t,;|"]++|\r?$)){3,}+\r?$"""
)


class TreeDataset(FileDataset):
    def __init__(self, root: Path) -> None:
        self._shapes, self._other_files = shape_files(root)
        if not self._shapes:
            raise BadInput(
                f"{root}: holds no HDF5 shards and no file ending in {' '.join(formats.MODULES)}"
            )
        self._class_depth, split_depth = _depths(self._shapes)
        self._level_count = max(self._class_depth, split_depth) + 1
        named = {self._class_depth: "class", split_depth: "split"}
        self.layout = "/".join([*(named[d] for d in sorted(named) if d >= 0), "file"])
        items = []
        for path, object_id in zip(self._shapes, self._ids(self._shapes), strict=True):
            split = split_named(_folder(path, split_depth))
            label = _folder(path, self._class_depth)
            items.append(Item(object_id, "" if split_named(label) else label, split))
        super().__init__(root, items, [root / path for path in self._shapes])
        if self._other_files:
            self.notes.append(
                f"{len(self._other_files):,} files are not shapes, such as {self._other_files[0]}"
            )

    def find_side_files(self) -> dict[int, list[Path]]:
        side_files = assign_side_files(self._shapes, self._other_files, self._level_count + 1)
        return {index: [self.path / path for path in paths] for index, paths in side_files.items()}

    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        shapes, entries = set(self._shapes), list_entries(self.path)
        # Lower case, because a build may be put on a file system that ignores case.
        taken = {str(path).lower(): self.path / path for path in entries}
        taken |= {str(path).lower(): self.path / path for path in self._object_directories}
        placements = [self._place(row, taken) for row in rows]
        self.write_objects(rows, placements, copier, done)
        self.copy_dataset_files(rows, self.path, [e for e in entries if e not in shapes], copier)
        return self._ids([next(iter(placement.values())) for placement in placements])

    @cached_property
    def _object_directories(self) -> dict[PurePath, list[int]]:
        return find_object_directories(self._shapes, self._level_count + 1)

    @cached_property
    def _class_directories(self) -> dict[str, str]:
        """The directory name of each label, which may have been escaped."""
        names = {_folder(path, self._class_depth) for path in self._shapes}
        return {escape_name(name): name for name in names}

    def _place(self, row: Row, taken: dict[str, Path]) -> Placement:
        """Choose paths for an object's files that no other file has, and add them to `taken`."""
        path, old_label = self._shapes[row.position], self.items[row.position].label
        if row.label == old_label:
            return self.place_beside(row.position, path)
        old_name = self._class_directories[old_label] if old_label else ""
        new_name = self._class_directories.get(row.label, row.label)
        parts = list(path.parts)
        parts[self._class_depth : self._class_depth + bool(old_label)] = [new_name]
        level_count = min(self._level_count, len(parts) - 1)
        for depth in range(_MAX_NESTING):
            extra_parts = [f"from_{old_name}"] * depth
            target = PurePosixPath(*parts[:level_count], *extra_parts, *parts[level_count:])
            placement = self.place_beside(row.position, target)
            for file in set(self.get_side_files(row.position)) - set(
                self.find_companions(row.position)
            ):
                *parents, file_name = file.relative_to(self.path).parts
                if parents[:level_count] == list(path.parts[:level_count]):
                    continue
                # A side file in a parallel directory moves only if that names the class too.
                if old_name in parents:
                    parents = [new_name if part == old_name else part for part in parents]
                    parents += extra_parts
                placement[file] = PurePosixPath(*parents, file_name)
            claims = {str(new).lower(): file for file, new in placement.items()}
            if path.parent in self._object_directories:
                claims[str(target.parent).lower()] = self.path / path.parent
            if str(target).lower() not in taken and all(
                taken.get(new, file) == file or have_equal_bytes(taken[new], file)
                for new, file in claims.items()
            ):
                taken |= claims
                return placement
        raise BadInput(
            f"{self.files[row.position]}: cannot move to '{row.label}', which has files of its name"
        )

    def _ids(self, paths: list[PurePosixPath]) -> list[str]:
        """ModelNet's own id for `class/split/name_0001.off`, else the path."""

        def modelnet_id(path: PurePosixPath) -> str:
            in_split = len(path.parts) >= 2 and split_named(path.parent.name)
            known = path.suffix == ".off" and class_in_id(path.stem) in modelnet.class_names()
            return path.stem if in_split and known else ""

        ids = [modelnet_id(path) for path in paths]
        uses = Counter(ids)
        return [i if i and uses[i] == 1 else str(p) for i, p in zip(ids, paths, strict=True)]


def shape_files(root: Path) -> tuple[list[PurePosixPath], list[PurePosixPath]]:
    """The shapes under a folder and its other files, as sorted relative paths."""
    files = list_visible_files(root)
    # Where some text files are clouds, a garbled one beside them is a broken cloud, not a note.
    kinds_of_cloud: set[tuple[int, str]] = set()
    candidates = [
        f for f in files if f.suffix.lower() in _AMBIGUOUS and not _NOTES.fullmatch(f.stem)
    ]
    for file in candidates:
        kind = (len(file.parts), file.suffix.lower())
        if kind not in kinds_of_cloud and starts_with_points(root / file):
            kinds_of_cloud.add(kind)
    shapes = {f for f in candidates if (len(f.parts), f.suffix.lower()) in kinds_of_cloud}
    certain = formats.MODULES.keys() - _AMBIGUOUS
    shapes.update(f for f in files if f.suffix.lower() in certain)
    return [f for f in files if f in shapes], [f for f in files if f not in shapes]


def starts_with_points(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_THREE_NUMBERS.search(file.read(4096)))


def _folder(path: PurePosixPath, depth: int) -> str:
    return path.parts[depth] if 0 <= depth < len(path.parts) - 1 else ""


def _depths(paths: list[PurePosixPath]) -> tuple[int, int]:
    """The levels of the class folders and of the split folders; -1 for none."""
    folders = Counter(path.parts[:-1] for path in paths)
    split_levels: Counter[int] = Counter()
    for parts, count in folders.items():
        split_levels.update({d: count for d, part in enumerate(parts) if split_named(part)})
    if split_levels:
        split = min(split_levels, key=lambda depth: (-split_levels[depth], depth))
        with_split = [p for p in folders if len(p) > split and split_named(p[split])]
        folders_below = all(len(parts) > split + 1 for parts in with_split)
        if split == 0 or (folders_below and len({parts[:split] for parts in with_split}) == 1):
            return (split + 1 if any(len(parts) > split + 1 for parts in with_split) else -1), split
        return split - 1, split
    if not any(folders):
        return -1, -1
    # One folder that holds nothing but folders of files wraps the dataset, and is no class.
    wrapped = len({parts[:1] for parts in folders}) == 1 and {len(p) for p in folders} == {2}
    return int(wrapped), -1
