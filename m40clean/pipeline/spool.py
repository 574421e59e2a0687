"""Scratch files that carry the clouds of one run from stage to stage, and between machines."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m40clean.errors import BadInput
from m40clean.shapes import Array

PLACE = np.dtype([("file", "<u8"), ("offset", "<u4"), ("size", "<u4")])
"""Where some bytes lie. A size of 0 stands for nowhere."""


class Spool(NamedTuple):
    """Each write makes a file of its own, so workers need no lock, and a retry harms nothing."""

    folder: Path

    def write(self, entries: Sequence[bytes]) -> Array:
        """A `PLACE` for each entry."""
        places, name = np.zeros(len(entries), PLACE), secrets.randbits(64)
        places["file"], places["size"] = name, [len(entry) for entry in entries]
        places["offset"] = np.cumsum(places["size"]) - places["size"]
        if any(entries):
            (self.folder / f"{name:x}").write_bytes(b"".join(entries))
        return places

    def read(self, place: Sequence[int]) -> Array:
        """The bytes at a place, as `(n,)` uint8."""
        name, offset, size = place
        data, path = np.empty(size, np.uint8), f"{self.folder}/{name:x}"
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(offset)
            if file.readinto(data.data) < size:
                raise BadInput(f"{path}: was cut short while the audit ran; audit again")
        return data
