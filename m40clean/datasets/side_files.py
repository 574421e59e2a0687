"""Decide which objects the files beside them belong to, from their names alone."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath, PurePosixPath

from m40clean.datasets.base import is_clutter

_DOCUMENT_NAME = re.compile(
    r"(?i)read_?me|licen[cs]e|copying|copyright|notice|citation|authors|changelog|terms"
)
_DOCUMENT_SUFFIXES = (".md", ".rst", ".txt", ".pdf", ".json", ".yaml", ".yml", ".cff", ".bib")
_VERSION_CONTROL = (".git", ".hg", ".svn")
_STEM_END = re.compile(r"[._\- ]")


def assign_side_files[P: PurePath](
    shapes: Sequence[P], other_files: Sequence[P], min_directory_depth: int | None
) -> dict[int, list[P]]:
    """Find each shape's side files.

    A file belongs to the shapes of the first of these rules that finds any:

    1. Those in its directory whose stem starts its name, as `a.off` has `a.seg` and `a_top.png`.
    2. Those of an enclosing directory that holds shapes of one stem only.
    3. Those of its stem in a parallel directory, as `points/a.pts` has `labels/a.seg`.

    Args:
        shapes: The shape files.
        other_files: The candidates, sorted.
        min_directory_depth: The least number of path components of a directory under rule 2,
            which excludes class and split directories. None turns the rule off.

    Returns:
        By index into `shapes`, the side files, if it has any.
    """
    if not other_files:
        return {}
    by_stem: dict[str, list[int]] = {}
    by_path: dict[tuple[PurePath, str], list[int]] = {}
    for index, shape in enumerate(shapes):
        by_stem.setdefault(shape.stem, []).append(index)
        by_path.setdefault((shape.parent, shape.stem), []).append(index)
    by_directory = find_object_directories(shapes, min_directory_depth)
    side_files: dict[int, list[P]] = {}
    for file in other_files:
        stems = [file.name[: end.start()] for end in _STEM_END.finditer(file.name)][::-1]
        owners = (
            next(filter(None, (by_path.get((file.parent, stem)) for stem in stems)), None)
            or next(filter(None, map(by_directory.get, file.parents)), None)
            or _select_parallel_shapes(file, by_stem.get(file.stem, []), shapes)
        )
        for owner in owners:
            side_files.setdefault(owner, []).append(file)
    return side_files


def find_object_directories(
    shapes: Sequence[PurePath], min_depth: int | None
) -> dict[PurePath, list[int]]:
    """Return the directories whose shapes are all exports of one object, with their indices."""
    members: dict[PurePath, list[int]] = {}
    for index, shape in enumerate(shapes if min_depth is not None else ()):
        for depth in range(min_depth or 0, len(shape.parts)):
            members.setdefault(shape.parents[len(shape.parts) - 1 - depth], []).append(index)
    return {
        directory: indices
        for directory, indices in members.items()
        if len({shapes[index].with_suffix("") for index in indices}) == 1
    }


def list_documents(directory: Path) -> list[Path]:
    """Return the licenses, READMEs and similar files directly in `directory`."""
    return sorted(
        path
        for path in directory.iterdir()
        if (_DOCUMENT_NAME.match(path.name) or path.suffix.lower() in _DOCUMENT_SUFFIXES)
        and not is_clutter(path.name)
        and path.is_file()
    )


def list_visible_files(root: Path) -> list[PurePosixPath]:
    """Return the sorted relative paths of the files under `root` that are not hidden or clutter."""
    entries = _walk(root, is_clutter)
    return [path for path, is_file in entries if is_file and not is_clutter(path.name)]


def list_entries(root: Path) -> list[PurePosixPath]:
    """Return the sorted relative paths of everything under `root`, hidden files included.

    A directory is an entry itself if it is empty, belongs to a version control system, or is a
    link to one of its ancestors.
    """
    return [path for path, _ in _walk(root, _VERSION_CONTROL.__contains__)]


def _walk(root: Path, is_skipped: Callable[[str], bool]) -> list[tuple[PurePosixPath, bool]]:
    """Return the leaves under `root`, each with whether it is no directory. Links are followed."""
    leaves = []
    pending: list[tuple[PurePosixPath, tuple[Path, ...]]] = [(PurePosixPath(), (root.resolve(),))]
    while pending:
        relative, chain = pending.pop()
        is_leaf = is_skipped(relative.name) or chain[-1] in chain[:-1]
        # A hidden directory of the system, such as a trash, may not be readable.
        is_leaf |= relative.name.startswith(".") and not os.access(root / relative, os.R_OK)
        entries = [] if is_leaf else list(os.scandir(root / relative))
        if not entries and relative.parts:
            leaves.append((relative, False))
        for entry in entries:
            if entry.is_dir():
                pending.append((relative / entry.name, (*chain, Path(entry.path).resolve())))
            else:
                leaves.append((relative / entry.name, True))
    return sorted(leaves, key=lambda leaf: leaf[0].parts)


def _select_parallel_shapes(
    file: PurePath, candidates: list[int], shapes: Sequence[PurePath]
) -> list[int]:
    """Of the shapes with the stem of `file`, return those that share most directory names."""
    # A file above a shape describes more than that shape.
    candidates = [index for index in candidates if file.parent not in shapes[index].parents]
    names = set(file.parent.parts)
    overlaps = [len(names.intersection(shapes[index].parent.parts)) for index in candidates]
    max_overlap = max(overlaps, default=0)
    return [index for index, n in zip(candidates, overlaps, strict=True) if n == max_overlap]
