"""Write the manifest of a run's safe edits and reviewed decisions."""

import os
from dataclasses import dataclass
from pathlib import Path

from m40clean import run_folder
from m40clean.errors import BadInput
from m40clean.manifest import BASE_COLUMNS, EXACT, LEVELS, Edit, read_manifest, write_manifest
from m40clean.outputs import hash_file, write_json
from m40clean.reviewing.outcome import Preview, preview
from m40clean.reviewing.run import Run
from m40clean.tables import FilePath, read_json

REVIEWED = "reviewed.csv"
# The SHA-256 of each file that was exported from the run, by its path relative to the run.
_LEDGER = "exports.json"


@dataclass(frozen=True)
class Export:
    file: Path
    preview: Preview


def export(
    run: FilePath, out: FilePath | None = None, *, drop: str = EXACT, force: bool = False
) -> Export:
    """Write the manifest of a run's automatic drops and reviewed decisions.

    Args:
        run: The run folder of an audit.
        out: The manifest; by default `RUN/reviewed.csv`.
        drop: `exact` for the automatic drops. `same` and `near` drop every object that is related
            to a keeper at that level, unless a person has decided about it.
        force: Whether to replace an earlier export that was edited since.

    Returns:
        The file and its edits.
    """
    if drop not in LEVELS:
        raise BadInput(f"drop must be one of {', '.join(LEVELS)}, got '{drop}'")
    opened = Run(Path(run))
    checks = opened.record["settings"]["checks"]
    if drop != EXACT and not {"duplicates", "leakage"} & set(checks):
        raise BadInput(
            f"{run}: that audit did not check for duplicates, so it cannot drop '{drop}'"
        )
    file = Path(run, REVIEWED) if out is None else Path(out)
    source = opened.record["source"]["path"]
    if source and file.resolve().is_relative_to(source):
        raise BadInput(f"{file}: is inside the source {source}; choose another place with --out")
    if file.resolve() == Path(run, run_folder.MANIFEST).resolve():
        raise BadInput(f"{file}: is the audit's own manifest; choose another place with --out")
    ledger_path = Path(run, _LEDGER)
    ledger = read_json(ledger_path) if ledger_path.exists() else {}
    ledger_key = os.path.relpath(file.resolve(), Path(run).resolve())
    result = preview(opened, drop)
    if file.exists():
        _validate_replacement(file, ledger.get(ledger_key), opened, result.edits, force)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_manifest(file, result.edits)
    write_json(ledger_path, ledger | {ledger_key: hash_file(file)})
    return Export(file, result)


def _validate_replacement(
    file: Path, exported_hash: str | None, run: Run, edits: list[Edit], force: bool
) -> None:
    if exported_hash is None:
        with file.open("rb") as stream:
            if not stream.readline(1 << 16).startswith(",".join(BASE_COLUMNS).encode()):
                raise BadInput(f"{file}: exists and is not an earlier export; choose another name")
    if force or exported_hash == hash_file(file):
        return
    if exported_hash is None:
        # Up to 0.5.0 there was no ledger, but every exported row had its object's checksum.
        exported = {(edit.id, edit.action, edit.value) for edit in edits}
        if all(
            (edit.id, edit.action, edit.value) in exported
            or (edit.checksum and edit.checksum == run.checksums.get(edit.id))
            for edit in read_manifest(file)
        ):
            return
    raise BadInput(
        f"{file}: was edited since it was exported; choose another place with --out, "
        "or replace it with --force"
    )
