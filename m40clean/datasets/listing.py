"""A CSV file that lists shape files by `path`, with an optional `label` and `split`."""

import os
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePosixPath

from m40clean import formats
from m40clean.datasets.base import SPLITS, Item, Row, is_clutter, is_identifier_name, split_named
from m40clean.datasets.copying import Copier
from m40clean.datasets.files import FileDataset, Placement, normalize_path
from m40clean.datasets.side_files import (
    assign_side_files,
    list_documents,
    list_entries,
    list_visible_files,
)
from m40clean.datasets.tree import starts_with_points
from m40clean.errors import BadInput
from m40clean.table_editing import rewrite_table
from m40clean.tables import read_table

SUFFIXES = (".csv", ".tsv")
_ALIASES = {
    **dict.fromkeys(
        ["file", "filename", "file_name", "filepath", "file_path", "object_path"], "path"
    ),
    **dict.fromkeys(["class", "category"], "label"),
    **dict.fromkeys(["set", "subset"], "split"),
}
_INTERPRETED_COLUMNS = ("path", "label", "split")


class ListedDataset(FileDataset):
    layout = "CSV of paths"

    def __init__(self, path: Path) -> None:
        self._table = read_table(path, ["path"], aliases=_ALIASES)
        self._directory = normalize_path(path.parent)
        self.build_entry = path.name
        items, first_place = [], dict[str, str]()
        for place, row in self._table.records():
            split_cell = row.get("split", "").strip()
            if split_cell and not split_named(split_cell):
                raise BadInput(
                    f"{place}: the split '{split_cell}' is not one of {', '.join(SPLITS)}"
                )
            if not row["path"] or "\0" in row["path"]:
                raise BadInput(f"{place}: has no path")
            object_id = str(_parse_path(row["path"]))
            if first_place.setdefault(object_id, place) != place:
                raise BadInput(
                    f"{place}: lists '{object_id}' again, after {first_place[object_id]}"
                )
            items.append(Item(object_id, row.get("label", "").strip(), split_named(split_cell)))
        # `Chair` and `chair` are one class, which takes its commonest spelling.
        spellings = Counter(item.label for item in items).most_common()
        usual = {label.casefold(): label for label, _ in reversed(spellings)}
        items = [item._replace(label=usual[item.label.casefold()]) for item in items]
        super().__init__(path, items, [path.parent / item.id for item in items])
        if not any(file.exists() for file in self.files):
            raise BadInput(
                f"{path}: none of its files exist, such as {self.files[0]}; "
                "paths are taken from the CSV file's own folder"
            )

    def territory(self) -> list[Path]:
        return [self.path, *{file.parent for file in self.files} - {self.path.parent}]

    def find_side_files(self) -> dict[int, list[Path]]:
        shapes = self._absolute_files
        directories = {file.parent for file in shapes}
        has_object_directories = 2 * len(directories) > len(shapes) > 1 and all(
            self._directory in directory.parents for directory in directories
        )
        neighbors: set[Path] = set()
        for directory in filter(Path.is_dir, directories):
            if has_object_directories:
                neighbors.update(directory / path for path in list_visible_files(directory))
            else:
                neighbors.update(directory.iterdir())
        neighbors -= {*shapes, normalize_path(self.path)}
        candidates = sorted(p for p in neighbors if not is_clutter(p.name) and p.is_file())
        # Shapes that the table does not list keep their own side files out of the dataset.
        stems = {file.with_suffix("") for file in shapes}
        unlisted = {
            file
            for file in candidates
            if file.suffix.lower() in formats.MODULES
            and file.with_suffix("") not in stems
            and (file.suffix.lower() in self._suffixes or not has_object_directories)
        }
        min_depth = len(self._directory.parts) + 1 if has_object_directories else None
        other_files = [file for file in candidates if file not in unlisted]
        return assign_side_files([*shapes, *sorted(unlisted)], other_files, min_depth)

    def get_side_files(self, position: int) -> list[Path]:
        files = list(super().get_side_files(position))
        for path in self._find_named_paths(position).values():
            files += [path / entry for entry in list_entries(path)] if path.is_dir() else [path]
        return list(dict.fromkeys(files))

    def describe_cells(self, position: int) -> list[tuple[str, str]]:
        file, named_paths = self.files[position], self._find_named_paths(position)
        return [
            (f"the column {self._table.header[column].strip()}", cell)
            for column, cell in self._list_other_cells(position)
            if column not in named_paths
            and not is_identifier_name(self._table.columns[column])
            and cell not in (file.name, file.stem)
        ]

    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        files = [list(self.place_beside(row.position, PurePosixPath("shape"))) for row in rows]
        root = self._choose_root([file for object_files in files for file in object_files])

        def place(file: Path) -> PurePosixPath:
            return PurePosixPath(Path(os.path.relpath(file, root)).as_posix())

        placements: list[Placement] = [{file: place(file) for file in own} for own in files]
        # A relabeled row takes the cell of another row as it stands, with its quotes.
        label_rows = {item.label: index for index, item in enumerate(self.items)}
        changes: dict[int, dict[int, str | int]] = {row.position: {} for row in rows}
        for row in rows:
            if row.label != self.items[row.position].label:
                changes[row.position][self._table.columns.index("label")] = label_rows[row.label]
            paths = self._find_named_paths(row.position)
            paths[self._table.columns.index("path")] = self._absolute_files[row.position]
            cells = self._table.rows[row.position][1]
            for column, path in paths.items():
                if path.is_relative_to(root) and place(path) != _parse_path(cells[column]):
                    changes[row.position][column] = str(place(path))
        rewrite_table(self._table, copier.reserve(self.build_entry), changes)
        self.write_objects(rows, placements, copier, done)
        self.copy_dataset_files(rows, self._directory, self._list_dataset_files(), copier)
        return [str(place(self.files[row.position])) for row in rows]

    @cached_property
    def _absolute_files(self) -> list[Path]:
        return list(map(normalize_path, self.files))

    @cached_property
    def _suffixes(self) -> set[str]:
        return {file.suffix.lower() for file in self.files}

    @cached_property
    def _shape_ancestors(self) -> set[Path]:
        directories = {self._directory, *(file.parent for file in self._absolute_files)}
        return directories.union(*(directory.parents for directory in directories))

    def _list_dataset_files(self) -> list[PurePosixPath]:
        """Return the documents beside the table or, if it came in a zip, all else in that."""
        if self.archive:
            paths = list_entries(self._directory)
        else:
            documents = (p for p in list_documents(self._directory) if not starts_with_points(p))
            paths = [PurePosixPath(path.name) for path in documents]
        shapes = set(self._absolute_files)
        return [path for path in paths if self._directory / path not in shapes]

    def _list_other_cells(self, position: int) -> list[tuple[int, str]]:
        cells = enumerate(self._table.rows[position][1])
        return [
            (column, cell)
            for column, cell in cells
            if cell and self._table.columns[column] not in _INTERPRETED_COLUMNS
        ]

    def _find_named_paths(self, position: int) -> dict[int, Path]:
        """Return, by column, the files and the directories without shapes that a row names."""
        paths = {}
        for column, cell in self._list_other_cells(position):
            path = self._directory / _parse_path(cell)
            # Unlike pathlib's before Python 3.14, this test accepts a cell of any length.
            if not os.path.exists(path):  # noqa: PTH110
                continue
            path = normalize_path(path)
            is_side_directory = self._directory in path.parents and "/" in cell.replace("\\", "/")
            if path.is_file() or (is_side_directory and path not in self._shape_ancestors):
                paths[column] = path
        return {column: p for column, p in paths.items() if p != self._absolute_files[position]}

    def _choose_root(self, files: list[Path]) -> Path:
        """Return the directory that the build stands for.

        That is the table's, unless shapes lie outside it. Other files are brought in only from
        below the common ancestor of the table and the shapes.
        """
        directories = {file.parent for file in self._absolute_files}
        ancestor = Path(os.path.commonpath([self._directory, *directories]))
        if ancestor == self._directory:
            return ancestor
        parents = {normalize_path(file).parent for file in files}
        return Path(
            os.path.commonpath(directories | {p for p in parents if p.is_relative_to(ancestor)})
        )


def _parse_path(cell: str) -> PurePosixPath:
    return PurePosixPath(cell.replace("\\", "/"))
