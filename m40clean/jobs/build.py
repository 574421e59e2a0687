"""Write a cleaned copy of a dataset."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from m40clean import __version__
from m40clean.build_validation import (
    hash_location,
    validate_edited_objects,
    validate_replacement,
)
from m40clean.datasets import Source, guard_output, open_path, open_source
from m40clean.datasets.base import BUILD_RECORD, Dataset, escape_name
from m40clean.datasets.checksums import content_checksums, shape_checksums
from m40clean.datasets.copying import Copier, FileNote
from m40clean.datasets.modelnet import resembles_modelnet40
from m40clean.errors import BadInput, BrokenShape
from m40clean.manifest import ROTATE, Edit, read_manifest
from m40clean.outputs import files_in, hash_file, new_folder, write_json
from m40clean.plan import Plan, make_plan
from m40clean.tables import FilePath, write_table
from m40clean.versions import require_version, version_edits
from m40clean.work import Progress, Workers, no_progress

FORMAT = 1
EDIT_LIST = "m40clean_edits.csv"
_DEFAULT_VERSION = "v4"


@dataclass(frozen=True)
class Build:
    folder: Path
    outcomes: list[tuple[Edit, str]]
    """Each edit, with `"applied"` or the reason why it changed nothing."""
    content: dict[str, Any]
    """`objects` and `sha256` for `all` of the copy, and for each split."""
    notes: list[FileNote]
    """The source's files that were left out, or that still list edited objects."""


def build(
    source: Source | None = None,
    version: str | None = None,
    manifests: FilePath | Sequence[FilePath] = (),
    out: FilePath | None = None,
    progress: Progress = no_progress,
    *,
    force: bool = False,
) -> Build:
    """Apply a version of ModelNet40 and then the manifests, and write the result.

    Args:
        source: The dataset; without it, ModelNet40 is downloaded.
        version: `v0` to `v4`. For ModelNet40 without manifests, the default is `v4`.
        manifests: The files of edits, in order.
        out: The output directory; by default `data/modelnet40_VERSION` or `data/NAME_clean`.
        progress: Called with each stage's progress.
        force: Whether to replace a build of another source, or one that was edited since.

    Returns:
        The directory, each edit's outcome, the checksums, and the notes on files.
    """
    with planned(source, version, manifests, progress) as (dataset, plan):
        if version is None and not manifests and resembles_modelnet40(dataset):
            version = _DEFAULT_VERSION
            plan = make_plan(dataset, version_edits(dataset, version))
        name = f"modelnet40_{version}" if version else f"{dataset.name}_clean"
        folder = Path("data", name) if out is None else Path(out)
        guard_output(dataset, folder)
        source_content = _hash_source(dataset, plan, progress)
        validate_replacement(folder, dataset, source_content, force)
        with new_folder(folder.resolve()) as staging:
            # Without edits, even the lists that name the source's directory stay as they are.
            listed_name = folder.resolve().name if version or plan.outcomes else None
            copier = Copier(staging)
            content = _write(dataset, plan, copier, listed_name, progress)
            _write_record(dataset, plan, version, copier, source_content, content)
            validate_replacement(folder, dataset, source_content, force)
    return Build(folder, plan.outcomes, content, list(dict.fromkeys(copier.notes)))


@contextmanager
def planned(
    source: Source | None,
    version: str | None,
    manifests: FilePath | Sequence[FilePath],
    progress: Progress,
) -> Iterator[tuple[Dataset, Plan]]:
    """Open a source, and work out what a version and then the manifests leave of it."""
    paths = [manifests] if isinstance(manifests, str | os.PathLike) else manifests
    edits = [edit for path in paths for edit in read_manifest(Path(path))]
    if version is not None:
        require_version(version)
    if source is None:
        from m40clean.datasets.download import modelnet40_zip  # pooch is slow to import.

        source = modelnet40_zip(progress)
    with open_source(source) as dataset:
        plan = make_plan(dataset, (version_edits(dataset, version) if version else []) + edits)
        if not plan.rows:
            raise BadInput(f"{dataset.path}: the edits drop every object")
        yield dataset, plan


def _hash_source(dataset: Dataset, plan: Plan, progress: Progress) -> dict[str, Any]:
    checksums = shape_checksums(dataset, "Reading the source", progress)
    for row in plan.rows:
        if not checksums[row.position]:
            object_id = dataset.items[row.position].id
            raise BadInput(
                f"{dataset.path}: '{object_id}' is missing or unreadable; drop or restore it"
            )
    return content_checksums(dataset.items, checksums)


def _write(
    dataset: Dataset, plan: Plan, copier: Copier, name: str | None, progress: Progress
) -> dict[str, Any]:
    """Write the objects and the list of edits; return the checksums of what reads back."""
    written = itertools.count(1)
    try:
        # A coordinate that overflows its type is reported when the file is read back.
        with np.errstate(over="ignore"):
            ids = dataset.write(
                plan.rows, copier, name, lambda: progress("Writing", next(written), len(plan.rows))
            )
    except BrokenShape as error:
        raise BadInput(
            f"{dataset.items[plan.rows[next(written) - 1].position].id}: {error}"
        ) from None
    ids = list(map(escape_name, ids))
    new_ids = {dataset.items[row.position].id: new for row, new in zip(plan.rows, ids, strict=True)}
    write_table(
        copier.reserve(EDIT_LIST),
        ["id", "action", "value", "reason", "from", "outcome", "new_id"],
        (
            [*e[:4], Path(e.origin).name, outcome, new_ids.get(e.id, "")]
            for e, outcome in plan.outcomes
        ),
    )
    copy = open_path(copier.directory / dataset.build_entry)
    validate_edited_objects(dataset, copy, list(zip(plan.rows, ids, strict=True)), progress)
    return content_checksums(copy.items, shape_checksums(copy, "Reading the copy", progress))


def _write_record(
    dataset: Dataset,
    plan: Plan,
    version: str | None,
    copier: Copier,
    source_content: dict[str, Any],
    content: dict[str, Any],
) -> None:
    files = sorted(files_in(copier.directory))
    hashes = Workers().map("", lambda name: hash_file(copier.directory / name), files, batch=8)
    record = {
        "format": FORMAT,
        "m40clean": __version__,
        "version": version,
        "entry": dataset.build_entry,
        "content": content,
        "source": source_content,
        "source_location": hash_location(dataset),
        "turned": {
            e.id: e.value for e, _ in plan.outcomes if e.origin == "v4" and e.action == ROTATE
        },
        "notes": [note._asdict() for note in dict.fromkeys(copier.notes)],
        "files": files,
        "file_sha256": list(hashes),
    }
    write_json(copier.directory / BUILD_RECORD, record)
