"""Writing files and folders so that they appear whole or not at all."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from m40clean.errors import BadInput


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, which replaces `path` if the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which replaces `path` if the block ends well."""
    staging = path.with_name(f".{path.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    new, old = staging / "new", staging / "old"
    with exclusive(staging / "lock", path):
        try:
            for left_by_a_kill in (new, old):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            new.mkdir()
            yield new
            if path.exists():
                path.rename(old)
            new.rename(path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def exclusive(lock_file: Path, output: Path) -> Iterator[None]:
    """Keep other processes off `output`. The system frees the lock of one that is killed."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BadInput(f"{output}: another m40clean process is writing here") from None
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, value: Any) -> None:
    with new_file(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def guard_files(folder: Path, ours: Iterable[str]) -> None:
    """Refuse to replace a folder that holds anything but the files `ours`."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder}: is a file, not a folder")
    allowed = set(ours)
    others = (name for name in files_in(folder) if name not in allowed)
    if foreign := next((n for n in others if Path(n).name not in (".DS_Store", "Thumbs.db")), None):
        raise BadInput(
            f"{folder}: holds files that m40clean did not write, such as {foreign}; "
            "choose another place with --out"
        )


def files_in(folder: Path) -> Iterator[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return (path.relative_to(folder).as_posix() for path in files)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
