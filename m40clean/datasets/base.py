"""What every layout offers: objects with ids, their shapes, and a way to write a changed copy."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from m40clean.content import Content
from m40clean.datasets.copying import Copier
from m40clean.errors import BadInput, BrokenShape
from m40clean.shapes import Array, Shape, hash_parts

TRAIN, VALIDATION, TEST = "train", "val", "test"
SPLITS = (TRAIN, VALIDATION, TEST)
BUILD_RECORD = "m40clean_build.json"
CHANGED = "has changed since it was audited; audit again"
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}
_IDENTIFIER_NAME = re.compile(
    r"(?i)|unnamed:_0|index|idx|((object|model|shape|sample|file)_?)?(id|uid|uuid|name)s?|paths?"
)
# No table can hold these: line breaks, and the bytes of a file name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\0\r\n\ud800-\udfff]")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Larger labels are codes, such as WordNet's, and cannot be the index of a logit.
_MAX_CLASS_INDEX = 65_535


class Item(NamedTuple):
    id: str
    label: str = ""
    """The class name; empty where there is none."""
    split: str = ""
    """One of `SPLITS`; empty where there is none."""


class Stored(NamedTuple):
    """A shape that has been fetched but not yet decoded."""

    checksum: str
    decode: Callable[[], Shape]
    decoder: str
    """Whatever decides decoding beside the bytes, such as the format or an array's layout."""

    @property
    def key(self) -> int:
        """The key of its results in a cache."""
        return hash_parts(f"{self.checksum} {self.decoder}".encode())

    def unchanged(self, checksum: str) -> Shape:
        """The shape, if it is still the one that an audit saw."""
        if self.checksum != checksum:
            raise BrokenShape(CHANGED)
        return self.decode()


type Fetch = Callable[[], Stored]
"""Gets one object, or raises `BrokenShape`. It is small, and can be sent to another machine."""


class StoredContent(NamedTuple):
    """A whole object that has been fetched but not yet decoded."""

    shape: Stored
    attachments: dict[str, str]
    """By name, a checksum of each part that the shape's checksum does not cover."""
    decode: Callable[[], Content]

    @property
    def key(self) -> int:
        """Equal for two objects only if all their bytes are."""
        return hash_parts(ascii((self.shape.key, sorted(self.attachments.items()))).encode())


type FetchContent = Callable[[], StoredContent]


class Row(NamedTuple):
    """An object as a build is to write it."""

    position: int
    """Its place in the source's `items`."""
    label: str
    linear: Array | None
    """The `(3, 3)` turn and scale to give it, if any."""


class Dataset(ABC):
    """A source, which is only ever read. `fetch` may be called from several threads."""

    layout: str
    up = "y"
    """The up axis by the layout's convention."""
    archive: Path | None = None
    """The zip that it was unpacked from."""
    build_entry = ""
    """The file in a built folder to open as its source; empty for the folder itself."""

    def __init__(self, path: Path, items: list[Item], classes: Sequence[str] = ()) -> None:
        self.path = path
        if _UNPRINTABLE.search("".join(item.id + item.label for item in items)):
            items = [Item(escape_name(i.id), escape_name(i.label), i.split) for i in items]
        self.items = items
        self.classes = list(classes) or sorted({item.label for item in items} - {""})
        """Every label that an object may have, in the order of a model's logits."""
        self._has_numeric_labels = not classes and all(map(_INTEGER.fullmatch, self.classes))
        if self._has_numeric_labels:
            numbers = sorted(map(int, self.classes))
            is_index = numbers and numbers[0] >= 0 and numbers[-1] <= _MAX_CLASS_INDEX
            self.classes = list(map(str, range(numbers[-1] + 1) if is_index else numbers))
        self.positions = {item.id: position for position, item in enumerate(items)}
        self.notes: list[str] = []
        """What a user should know about how the source was understood."""
        if not items:
            raise BadInput(f"{path}: holds no shapes")
        if len(self.positions) < len(items):
            twice = Counter(item.id for item in items).most_common(1)[0][0]
            raise BadInput(f"{path}: the id '{twice}' stands for more than one object")

    @abstractmethod
    def locate(self, position: int) -> Fetch: ...

    @abstractmethod
    def locate_content(self, position: int) -> FetchContent: ...

    @abstractmethod
    def write(
        self, rows: list[Row], copier: Copier, name: str | None, done: Callable[[], None]
    ) -> list[str]:
        """Write a build.

        Args:
            rows: The objects to keep.
            copier: Holds the empty output directory.
            name: The final name of that directory, for lists that spell it out. None leaves them.
            done: Called for each row.

        Returns:
            The id that each row has in the build.
        """

    @cached_property
    def class_numbers(self) -> dict[str, int]:
        """The number of each class: its own if all labels are integers, else its index."""
        if self._has_numeric_labels:
            return {name: int(name) for name in self.classes}
        return {name: index for index, name in enumerate(self.classes)}

    @property
    def name(self) -> str:
        path = (self.archive or self.path).resolve()
        return path.name if path.is_dir() else path.stem

    @property
    def location(self) -> str | None:
        """The absolute path of what the user named; None for arrays."""
        return str((self.archive or self.path).resolve()) if self.territory() else None

    def fetch(self, position: int) -> Stored:
        return self.locate(position)()

    def read(self, position: int) -> Shape:
        return self.fetch(position).decode()

    def find_dropped_or_relabeled(self, rows: Sequence[Row]) -> set[int]:
        """Return the positions that `rows` lack, or hold under another label."""
        unchanged = (row.position for row in rows if row.label == self.items[row.position].label)
        return set(range(len(self.items))).difference(unchanged)

    def territory(self) -> list[Path]:
        """The files and folders that no output may be in, or contain."""
        return [self.path]


def split_named(word: str) -> str:
    """The split that a word stands for, in any case; empty if none."""
    return _SPLIT_WORDS.get(word.lower(), "")


def split_in(file_name: str) -> str:
    """The split that a name such as `ply_data_train0.h5` mentions; empty if none."""
    words = re.findall("[a-z]+", file_name.lower())
    return next(filter(None, map(split_named, words)), "")


def class_in_id(object_id: str) -> str:
    """`night_stand` for ModelNet's `night_stand_0001`; empty for any other kind of id."""
    match = re.fullmatch(r"([^/]+)_\d{4}", object_id)
    return match[1] if match else ""


def is_clutter(name: str) -> bool:
    """Whether a file or folder is the system's, or a record of an m40clean build."""
    return name.startswith((".", "m40clean_")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def is_identifier_name(name: str) -> bool:
    """Return whether a column or array of this name only tells objects apart."""
    return bool(_IDENTIFIER_NAME.fullmatch(name))


def escape_name(name: str) -> str:
    """Replace what no table can hold by Python's escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], name)
