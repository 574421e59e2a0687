"""Resolve the file names by which a shape refers to its materials and textures."""

import glob
import os
from pathlib import Path, PurePosixPath


def resolve_reference(name: bytes, directory: Path) -> Path | None:
    """Return the file that `name` stands for, relative to `directory`, or None.

    Files from Windows may differ in letter case, or hold the absolute path of their author's
    machine. The latter is looked up by its last component only.
    """
    text = os.fsdecode(name).strip().strip('"').replace("\\", "/")
    relative = PurePosixPath(text)
    if relative.is_absolute() or text[1:2] == ":":
        relative = PurePosixPath(relative.name)
    if not relative.name:
        return None
    if os.path.isfile(directory / relative):  # noqa: PTH113
        return directory / relative
    matches = directory.glob(glob.escape(str(relative)), case_sensitive=False)
    return min(filter(os.path.isfile, matches), default=None)
