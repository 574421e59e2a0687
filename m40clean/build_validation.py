"""What a build verifies: that it may replace a directory, and that its edited files read back."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from m40clean.datasets.base import BUILD_RECORD, Dataset, Row
from m40clean.errors import BadInput, BrokenShape
from m40clean.outputs import guard_files, hash_file
from m40clean.shapes import Shape
from m40clean.tables import read_json
from m40clean.work import Progress, Workers

_REMEDY = "choose another place with --out, or replace it with --force"
# Relative to the largest coordinate: a few steps of float32, or of the stored type if coarser.
_TOLERANCE_STEPS = 8


def hash_location(dataset: Dataset) -> str | None:
    """Identify a source's path in a record that may be published, without showing it."""
    location = dataset.location
    return hashlib.sha256(os.fsencode(location)).hexdigest() if location else None


def validate_replacement(
    directory: Path, dataset: Dataset, source_content: dict[str, Any], force: bool
) -> None:
    """Refuse to replace anything but an unedited build of `dataset`; with `force`, any build."""
    record_path = directory / BUILD_RECORD
    if not record_path.is_file():
        guard_files(directory, [])
        return
    if force:
        return
    record = read_json(record_path)
    guard_files(directory, [BUILD_RECORD, *record.get("files", [])])
    location = hash_location(dataset)
    has_same_location = location is not None and record.get("source_location") == location
    if not has_same_location and record.get("source") != source_content:
        raise BadInput(f"{directory}: holds the build of another source; {_REMEDY}")
    written_at = record_path.stat().st_mtime_ns
    for index, name in enumerate(record.get("files", [])):
        path = directory / name
        # Up to 0.5.0, a record has no hashes. It was written after all other files.
        if not path.is_file() or (
            hash_file(path) != record["file_sha256"][index]
            if "file_sha256" in record
            else path.stat().st_mtime_ns > written_at
        ):
            raise BadInput(f"{directory}: {name} was edited since it was built; {_REMEDY}")


def validate_edited_objects(
    source: Dataset, copy: Dataset, rows: list[tuple[Row, str]], progress: Progress
) -> None:
    """Decode each rotated, scaled or relabeled row from the build, given its id there."""

    def validate(entry: tuple[Row, str]) -> None:
        row, new_id = entry
        try:
            expected = source.read(row.position)
        except BrokenShape:
            return  # A broken file may be relabeled, and is copied as it is.
        try:
            if new_id not in copy.positions:
                raise BrokenShape(f"is not found as '{new_id}'")
            actual = copy.read(copy.positions[new_id])
            if not _are_close(
                actual, expected if row.linear is None else expected.moved(row.linear)
            ):
                raise BrokenShape("has another shape than the edit gives")
        except BrokenShape as error:
            object_id = source.items[row.position].id
            raise BadInput(f"{source.path}: in the build, '{object_id}' {error}") from None

    edited = [
        (row, new_id)
        for row, new_id in rows
        if row.linear is not None or row.label != source.items[row.position].label
    ]
    for _ in Workers(None, progress).map("Verifying edits", validate, edited, batch=4):
        pass


def _are_close(actual: Shape, expected: Shape) -> bool:
    if actual.points.shape != expected.points.shape:
        return False
    if np.shape(actual.faces) != np.shape(expected.faces):  # type: ignore[arg-type]
        return False
    step = np.finfo(np.float16 if actual.points.dtype == np.float16 else np.float32).eps.item()
    expected_points = expected.points.astype(np.float64)
    tolerance = _TOLERANCE_STEPS * step * np.abs(expected_points).max()
    return bool(np.abs(actual.points - expected_points).max() <= tolerance)
