"""The files of a run folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from m40clean.datasets.base import Dataset, Item
from m40clean.errors import BadInput, BrokenShape
from m40clean.keepers import ShapeSize
from m40clean.manifest import write_manifest
from m40clean.outputs import exclusive, guard_files, write_json
from m40clean.tables import read_json, read_table, write_table

if TYPE_CHECKING:
    from m40clean.jobs.audit import Audit

FORMAT = 1
RECORD, REPORT = "run.json", "report.html"
TABLES = (
    "objects.csv",
    "pairs.csv",
    "groups.csv",
    "findings.csv",
    "scores.csv",
    "manifest.csv",
    "predictions.csv",
)
OBJECTS, PAIRS, GROUPS, FINDINGS, SCORES, MANIFEST, PREDICTIONS = TABLES
_MATCH_COLUMNS = [
    "relation",
    "distance",
    "transform",
    "scale",
    "mirrored",
    "cosine",
    "mismatch",
    "imbalance",
    "evidence",
]
_EXACTNESS_COLUMNS = ["exact", "max_distance", "difference"]
_OBJECT_COLUMNS = [*Item._fields, "checksum", *ShapeSize._fields, "cache_key"]
# So many objects are compared to tell a source that has moved from another of its name.
_SAMPLE_SIZE = 32
_OWNER = "m40clean-cache"
# Raise this whenever reading, features or registration change, so that old results are not reused.
_CACHE_VERSION = 4


class AuditedObject(NamedTuple):
    item: Item
    checksum: str
    size: ShapeSize
    cache_key: int | None
    """None if it could not be fetched."""


def cache_folder(run: Path, record: dict[str, Any] | None = None) -> Path:
    """Where an audit keeps its cache; or where the one that wrote `record` kept it."""
    return run / _OWNER / f"v{_CACHE_VERSION if record is None else int(record.get('cache', 1))}"


def guard(run: Path) -> None:
    """Refuse a folder that holds somebody else's files."""
    if not ((run / _OWNER).is_dir() or is_finished(run)):
        guard_files(run, ())


def validate_source(run: Path, dataset: Dataset) -> None:
    """Refuse to replace the audit of another source. One that has moved is not another."""
    record = _record(run)
    if record is None or (path := record["source"]["path"]) == dataset.location is not None:
        return
    objects = [(item, checksum) for item, checksum in read_objects(run) if checksum]

    def is_unchanged(item: Item, checksum: str) -> bool:
        try:
            return dataset.fetch(dataset.positions[item.id]).checksum == checksum
        except (KeyError, BrokenShape):
            return False

    sample = objects[:: len(objects) // _SAMPLE_SIZE + 1]
    has_moved = not (path and Path(path).exists())
    if not has_moved or 2 * sum(is_unchanged(*entry) for entry in sample) <= len(sample):
        raise BadInput(
            f"{run}: holds the audit of another source, {path or 'other arrays'}; "
            "choose another place with --out, or replace it with --force"
        )


@contextmanager
def claimed(run: Path) -> Iterator[Path]:
    """Make `run` a run folder, keep other audits out of it, and yield an empty scratch folder."""
    guard(run)
    cache_folder(run).mkdir(parents=True, exist_ok=True)
    scratch = (run / _OWNER / "scratch").absolute()
    with exclusive(run / _OWNER / "lock", run):
        shutil.rmtree(scratch, ignore_errors=True)
        for left_by_a_kill in cache_folder(run).glob("*/.*.partial"):
            left_by_a_kill.unlink()
        scratch.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_run(audit: "Audit", objects: list[AuditedObject], report: str, scratch: Path) -> None:
    """Write every file. `objects` are sorted by id.

    An earlier audit's files are replaced only once the new ones are whole in `scratch`.
    """
    _write_files(audit, objects, report, scratch)
    # Without its record, a folder that holds files of two audits does not pass for finished.
    (audit.folder / RECORD).unlink(missing_ok=True)
    for name in (*TABLES, REPORT, RECORD):
        shutil.move(scratch / name, audit.folder / name)
    for outdated in set((audit.folder / _OWNER).glob("v*")) - {cache_folder(audit.folder)}:
        shutil.rmtree(outdated, ignore_errors=True)


def _write_files(audit: "Audit", objects: list[AuditedObject], report: str, run: Path) -> None:
    write_table(
        run / OBJECTS,
        _OBJECT_COLUMNS,
        (
            [*item, checksum, *size, "" if key is None else f"key:{key:016x}"]
            for item, checksum, size, key in objects
        ),
    )
    split_and_label_columns = ["split_a", "split_b", "label_a", "label_b", "label_conflict"]
    write_table(
        run / PAIRS,
        ["a", "b", *_MATCH_COLUMNS, *split_and_label_columns, *_EXACTNESS_COLUMNS],
        (
            [
                p.a.id,
                p.b.id,
                *map(values.get, _MATCH_COLUMNS),
                p.a.split,
                p.b.split,
                p.a.label,
                p.b.label,
                p.label_conflict,
                *map(values.get, _EXACTNESS_COLUMNS),
            ]
            for p, values in ((pair, pair.match.as_dict()) for pair in audit.pairs)
        ),
    )
    write_table(
        run / GROUPS,
        ["id", "group", "keeper", "split", "label"],
        (
            [item.id, number, group[0].id, item.split, item.label]
            for number, group in enumerate(audit.groups, start=1)
            for item in group
        ),
    )
    columns = ["id", "check", "score", "split", "label", "message", "action", "value", "partner"]
    write_table(run / FINDINGS, columns, audit.findings)
    write_table(
        run / SCORES,
        ["id", *audit.scores],
        (
            [item.id, *(by_id.get(item.id, "") for by_id in audit.scores.values())]
            for item, *_ in objects
        ),
    )
    write_table(run / PREDICTIONS, ["id", "class"], sorted(audit.predictions.items()))
    write_manifest(run / MANIFEST, audit.edits)
    (run / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
    write_json(run / RECORD, {"format": FORMAT, "cache": _CACHE_VERSION, **audit.record})


def is_finished(run: Path) -> bool:
    return _record(run) is not None


def read_record(run: Path) -> dict[str, Any]:
    record = _record(run)
    if record is None:
        raise BadInput(f"{run}: is not the folder of a finished audit; it has no {RECORD}")
    return record


def source_of(run: Path, record: dict[str, Any]) -> Path:
    source = record["source"]["path"]
    if not source or not Path(source).exists():
        what = f"its source {source} is no longer there" if source else "its source was arrays"
        raise BadInput(f"{run}: {what}; say where the data is with --source")
    return Path(source)


def read_objects(run: Path) -> list[tuple[Item, str]]:
    rows = read_columns(run / OBJECTS, *Item._fields, "checksum")
    return [(Item._make(row[:3]), row[3]) for row in rows]


def read_cache_keys(run: Path) -> dict[str, int]:
    """Return each readable object's key by id. Up to 0.5.0, that was its checksum."""
    rows = read_columns(run / OBJECTS, "id", "cache_key", "checksum")
    texts = ((object_id, key or checksum) for object_id, key, checksum in rows)
    return {object_id: int(text.partition(":")[2], 16) for object_id, text in texts if text}


def read_shape_sizes(run: Path) -> dict[str, ShapeSize]:
    rows = read_columns(run / OBJECTS, "id", *ShapeSize._fields)
    return {name: ShapeSize(int(faces or 0), int(points or 0)) for name, faces, points in rows}


def read_columns(path: Path, *columns: str) -> Iterator[tuple[str, ...]]:
    """Two or more columns of a table. All but the first are empty where it lacks them."""
    table = read_table(path, columns[:1])
    places = (table.columns.index(name) if name in table.columns else -1 for name in columns)
    return map(itemgetter(*places), ([*cells, ""] for _, cells in table.rows))


def _record(run: Path) -> dict[str, Any] | None:
    record = read_json(run / RECORD) if (run / RECORD).is_file() else None
    if not isinstance(record, dict) or "m40clean" not in record:
        return None
    if record["format"] > FORMAT:
        raise BadInput(
            f"{run / RECORD}: was written by m40clean {record['m40clean']}; upgrade to open it"
        )
    return record
