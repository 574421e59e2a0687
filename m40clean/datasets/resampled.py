"""`modelnet40_normal_resampled`: `class/id.txt` clouds, with the ids of each split in a list."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath

from m40clean.datasets.base import TEST, TRAIN, Item, Row, class_in_id
from m40clean.datasets.copying import Copier
from m40clean.datasets.files import FileDataset, Placement
from m40clean.datasets.side_files import assign_side_files, list_entries, list_visible_files
from m40clean.errors import BadInput
from m40clean.tables import read_lines, write_table

_PREFIXES = ("modelnet40", "modelnet10")
_ID_MAP = "m40clean_id_map.csv"


def list_prefix(folder: Path) -> str:
    """`modelnet40` or `modelnet10` if the folder has that dataset's lists, else empty."""
    lists = (
        (prefix, folder / f"{prefix}_{split}.txt")
        for prefix in _PREFIXES
        for split in (TRAIN, TEST)
    )
    return next((prefix for prefix, listing in lists if listing.is_file()), "")


class ResampledDataset(FileDataset):
    layout = "normal_resampled"
    normal_columns = (3, 4, 5)

    def __init__(self, root: Path) -> None:
        prefix = list_prefix(root)
        classes = read_lines(root / f"{prefix}_shape_names.txt")
        items = []
        for split in (TRAIN, TEST):
            listing = root / f"{prefix}_{split}.txt"
            for object_id in read_lines(listing):
                if class_in_id(object_id) not in classes:
                    raise BadInput(f"{listing}: '{object_id}' is not a class name and a number")
                items.append(Item(object_id, class_in_id(object_id), split))
        super().__init__(root, items, [root / _file_of(item.id) for item in items], classes)

    def find_side_files(self) -> dict[int, list[Path]]:
        candidates = [
            self.path / path for path in self._exclude_shapes(list_visible_files(self.path))
        ]
        return assign_side_files(self.files, candidates, None)

    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        # Loaders read the class from the id, so a relabelled object needs a new one.
        highest = dict.fromkeys(self.classes, 0)
        for item in self.items:
            highest[item.label] = max(highest[item.label], int(item.id[-4:]))
        renamed = {}
        for row in rows:
            item = self.items[row.position]
            renamed[item.id] = item.id
            if row.label != item.label:
                highest[row.label] += 1
                renamed[item.id] = f"{row.label}_{highest[row.label]:04}"
        ids = list(renamed.values())
        placements = [self._place(row.position, new) for row, new in zip(rows, ids, strict=True)]
        self.write_objects(rows, placements, copier, done)
        if self.find_dropped_or_relabeled(rows):
            self._write_lists(rows, ids, copier)
            changed_ids = [(old, new) for old, new in renamed.items() if old != new]
            write_table(copier.reserve(_ID_MAP), ["id", "new_id"], changed_ids)
        self.copy_dataset_files(
            rows, self.path, self._exclude_shapes(list_entries(self.path)), copier
        )
        return ids

    def _exclude_shapes(self, paths: list[PurePosixPath]) -> list[PurePosixPath]:
        shapes = {_file_of(item.id) for item in self.items}
        return [path for path in paths if path not in shapes]

    def _place(self, position: int, new_id: str) -> Placement:
        """Give an object's files its new id, in their names and in their class directories."""
        item = self.items[position]
        placement = {self.files[position]: _file_of(new_id)}
        for file in self.get_side_files(position):
            *parents, name = file.relative_to(self.path).parts
            parents = [class_in_id(new_id) if part == item.label else part for part in parents]
            placement[file] = PurePosixPath(*parents, new_id + name.removeprefix(item.id))
        return placement

    def _write_lists(self, rows: list[Row], ids: list[str], copier: Copier) -> None:
        lists = {"filelist.txt": [str(_file_of(new_id)) for new_id in sorted(ids)]}
        for prefix in _PREFIXES:
            if (names := self.path / f"{prefix}_shape_names.txt").is_file():
                classes = read_lines(names)
                for split in (TRAIN, TEST):
                    lists[f"{prefix}_{split}.txt"] = [
                        new_id
                        for new_id, row in zip(ids, rows, strict=True)
                        if self.items[row.position].split == split and row.label in classes
                    ]
        for name, lines in lists.items():
            if name != "filelist.txt" or (self.path / name).is_file():
                text = "".join(f"{line}\n" for line in lines)
                copier.reserve(name).write_text(text, encoding="utf-8")


def _file_of(object_id: str) -> PurePosixPath:
    return PurePosixPath(class_in_id(object_id), f"{object_id}.txt")
