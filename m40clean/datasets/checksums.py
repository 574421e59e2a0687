"""Checksums of a dataset's content, which do not depend on file names, order or compression."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from m40clean.datasets.base import SPLITS, Dataset, Item
from m40clean.errors import BrokenShape
from m40clean.work import Progress, Workers


def shape_checksums(dataset: Dataset, stage: str, progress: Progress) -> list[str]:
    """One per object; empty for one that cannot be fetched."""

    def checksum(position: int) -> str:
        try:
            return dataset.fetch(position).checksum
        except BrokenShape:
            return ""

    return list(Workers(2, progress).map(stage, checksum, range(len(dataset.items)), batch=64))


def content_checksums(items: Sequence[Item], checksums: Sequence[str]) -> dict[str, Any]:
    """The size and the SHA-256 of the whole dataset, and of each split."""
    objects = sorted(zip(items, checksums, strict=True))
    summary = {"all": _digest(objects)}
    for split in filter({item.split for item in items}.__contains__, SPLITS):
        summary[split] = _digest([pair for pair in objects if pair[0].split == split])
    return summary


def _digest(objects: Iterable[tuple[Item, str]]) -> dict[str, Any]:
    lines = ["\t".join([*item, checksum]) + "\n" for item, checksum in objects]
    text = "".join(lines).encode(errors="surrogateescape")
    return {"objects": len(lines), "sha256": hashlib.sha256(text).hexdigest()}
