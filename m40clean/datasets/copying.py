"""Write the files of a build, and note what a user must know about those that are not shapes."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from m40clean.errors import BadInput

_RECORD = re.compile(r"m40clean_(build\.json|edits\.csv|id_map\.csv|.*_ids\.json)")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".lst", ".list", ".yaml", ".yml")
_TOKEN = re.compile(r"""[^\s,;|"'\[\]{}:]+""")
_QUOTED = re.compile(r'"([^"]*)"')
_MAX_LINE_LENGTH = 64 << 20


class FileNote(NamedTuple):
    """A file of the source that the build left out, or that no longer fits the objects."""

    file: str
    copied: bool
    reason: str


class Copier:
    """Fills the empty `directory` of a build."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.notes: list[FileNote] = []
        self._sources: dict[PurePosixPath, Path | None] = {}

    def reserve(self, target: PurePosixPath | str) -> Path:
        """Return the path for a file that the caller writes, and that no copy may replace."""
        self._sources[PurePosixPath(target)] = None
        (self.directory / target).parent.mkdir(parents=True, exist_ok=True)
        return self.directory / target

    def copy(self, source: Path, target: PurePosixPath) -> bool:
        """Copy a file or an empty directory, unless `target` is taken; return whether it did."""
        if target.parts[0] == "..":
            self.leave_out(source, "lies outside the dataset")
        elif target in self._sources:
            other = self._sources[target]
            if other and not have_equal_bytes(other, source):
                raise BadInput(f"{source}: would replace {other} as {target} in the build")
        elif source.is_file():
            shutil.copyfile(source, self.reserve(target))
            self._sources[target] = source
            return True
        elif not source.is_dir():
            self.leave_out(target, "is a broken link, or not a regular file")
        elif not os.access(source, os.R_OK) or any(source.iterdir()):
            self.leave_out(target, "is a version control directory, a link cycle, or unreadable")
        else:
            (self.directory / target).mkdir(parents=True, exist_ok=True)
        return False

    def copy_other_files(
        self, root: Path, paths: Iterable[PurePosixPath], edited_names: set[str]
    ) -> None:
        """Copy `paths` under `root`, and note each list that holds one of `edited_names`."""
        for path in paths:
            if len(path.parts) == 1 and _RECORD.fullmatch(path.name):
                continue
            is_copied = self.copy(root / path, path)
            if is_copied and (name := _find_listed_name(root / path, edited_names)):
                reason = f"still lists dropped or relabeled objects, such as {name}"
                self.notes.append(FileNote(str(path), True, reason))

    def leave_out(self, file: os.PathLike[str] | str, reason: str) -> None:
        self.notes.append(FileNote(os.fspath(file), False, reason))


def have_equal_bytes(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    return first.samefile(second) or (
        first.stat().st_size == second.stat().st_size and first.read_bytes() == second.read_bytes()
    )


def _find_listed_name(path: Path, names: set[str]) -> str:
    """Return one of `names` that a text file holds as a word, a line, or the end of a path."""
    if not names or path.suffix.lower() not in _LIST_SUFFIXES:
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(_MAX_LINE_LENGTH).replace("\\", "/"):
            for token in (line.strip(), *_TOKEN.findall(line), *_QUOTED.findall(line)):
                if token in names or token.rpartition("/")[2] in names:
                    return token
    return ""
