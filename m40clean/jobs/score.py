"""Score models on every version of a test set."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from m40clean import run_folder
from m40clean.datasets import Source, guard_output
from m40clean.datasets.base import TEST, TRAIN, Dataset, Row
from m40clean.datasets.modelnet import require_modelnet40
from m40clean.datasets.preprocessing import Preparation, up_axis
from m40clean.errors import BadInput, BrokenShape
from m40clean.jobs.build import planned
from m40clean.models.registry import MAIN_NETWORKS, bundled, find_weights
from m40clean.tables import FilePath, guard_table, read_table, write_table
from m40clean.training import frames
from m40clean.training.classes import are_crossed, comparable
from m40clean.training.entrants import Entrant, families, from_file, from_module, read_predictions
from m40clean.training.examples import Examples, read_examples, rows_in
from m40clean.training.hardware import Hardware, pick_hardware
from m40clean.training.ladder import Ladder, version_rows
from m40clean.training.predict import highest
from m40clean.training.scoreboard import Result, scoreboard
from m40clean.versions import VERSIONS
from m40clean.work import Progress, no_progress

type Model = FilePath | nn.Module


def score(
    source: Source,
    models: Model | Sequence[Model] | Mapping[str, Model] = (),
    *,
    predictions: FilePath | Sequence[FilePath] = (),
    manifests: FilePath | Sequence[FilePath] = (),
    audit: FilePath | None = None,
    confusion: FilePath | None = None,
    up: str | None = None,
    points: int = 1024,
    force: bool = False,
    device: str = "auto",
    precision: str = "float32",
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Score on test v0 to v4 of the original ModelNet40, or else on the source's test split.

    A model is a bundled name, a weights file, a training's folder, or a module that maps
    `(b, points, 3)` clouds, y up, to logits in the order of the source's classes. With neither
    models nor `predictions`, the bundled weights are scored. `manifests` add a version,
    `cleaned`. A model that does not fit the data's frame gets no score unless `force` is set.
    """
    hardware = pick_hardware(device, precision)
    files = [predictions] if isinstance(predictions, str | os.PathLike) else predictions
    with planned(source, None, manifests, progress) as (dataset, plan):
        if confusion is not None:
            guard_output(dataset, Path(confusion))
            guard_table(Path(confusion), _CONFUSION, "table of confusions")
        entrants, notes = _entrants(models, dataset, points, bool(files))
        versions = _versions(dataset) | ({"cleaned": plan.rows} if manifests else {})
        ladder = Ladder(dataset, {v: rows_in(dataset, rows, TEST) for v, rows in versions.items()})
        if not all(len(rung.places) for rung in ladder.rungs.values()):
            raise BadInput(f"{dataset.path}: has no labelled objects in a test split")
        leaked = None if audit is None else _leaked(Path(audit), dataset, ladder.rows)
        results = [
            _from_predictions(path, dataset, ladder, notes)
            for path in dict.fromkeys(map(Path, files))
        ]
        examiner = _Examiner(dataset, ladder, up_axis(dataset, up), hardware, force, progress)
        results += map(examiner.result, entrants, families(entrants))
        board = scoreboard(results, ladder, len(dataset.items), leaked)
    if not board["models"]:
        raise BadInput("\n".join(f"{r.name}: is not scored: {r.misfit}" for r in results))
    board["notes"] = list(dict.fromkeys(notes + examiner.notes))
    if confusion is not None:
        _write_confusion(Path(confusion), board)
    return board


def _versions(dataset: Dataset) -> dict[str, list[Row]]:
    try:
        require_modelnet40(dataset, VERSIONS[0])
    except BadInput:
        return {TEST: version_rows(dataset, None)}
    return {version: version_rows(dataset, version) for version in VERSIONS}


def _entrants(
    models: Model | Sequence[Model] | Mapping[str, Model],
    dataset: Dataset,
    points: int,
    has_predictions: bool,
) -> tuple[list[Entrant], list[str]]:
    known, notes = bundled(), []
    if isinstance(models, str | os.PathLike | nn.Module):
        models = [models]
    if not models and not has_predictions:
        models = [name for name in MAIN_NETWORKS if name in known]
        if lacking := [name for name in MAIN_NETWORKS if name not in known]:
            notes.append(
                f"No weights are bundled yet for {', '.join(lacking)}; 'train' makes some."
            )
    named = models.items() if isinstance(models, Mapping) else [("", model) for model in models]
    entrants, seen = {}, Counter[str]()
    for name, model in named:
        if isinstance(model, nn.Module):
            name = name or type(model).__name__
            seen[name] += 1
            name += f" {seen[name]}" * (seen[name] > 1)
            entrants[name] = from_module(model, name, dataset.classes, points)
        else:
            path = find_weights(given := os.fspath(model), known)
            # A file that is named twice is not a second seed.
            entrants[str(path.resolve())] = from_file(
                path, name or (path.stem if given in known else given)
            )
    return list(entrants.values()), notes


class _Examiner:
    """Runs models over the test set, each object once, after a look at the training set."""

    def __init__(
        self,
        dataset: Dataset,
        ladder: Ladder,
        up: str,
        hardware: Hardware,
        force: bool,
        progress: Progress,
    ) -> None:
        self._dataset, self._ladder, self._up = dataset, ladder, up
        self._hardware, self._force, self._progress = hardware, force, progress
        self._read = cache(self._read_rows)
        self.notes: list[str] = []

    def result(self, entrant: Entrant, family: str) -> Result:
        card, classes = entrant.card, self._dataset.classes
        own, theirs = comparable(card.classes, classes)
        history = card.history if isinstance(entrant.source, Path) else "a module"
        result = Result(entrant.name, family, card.network, history, card.selected_on_test, theirs)
        shared = frozenset(
            c for c, name in zip(classes, theirs, strict=True) if name and name in own
        )
        tested = {row.label for row in self._ladder.rows}
        if not shared & tested:
            example = f"it has '{card.classes[0]}', the data '{min(tested)}'"
            return result._replace(misfit=f"it knows none of the test set's classes ({example})")
        how = Preparation(card.points, card.sampling != "fixed", card.centred, self._up)
        with entrant.running(self._hardware, self._progress) as scores:
            sample, misfit = self._read(how, shared), ""
            if len(sample):
                misfit = frames.misfit(
                    lambda clouds: scores(clouds, "Checking the frame", np.asarray),
                    own,
                    sample.clouds,
                    theirs[sample.labels],
                    self._up,
                )
            else:
                self.notes.append("Without training objects, up axis and headings go unchecked.")
            if misfit and not self._force:
                return result._replace(misfit=f"{misfit} (--force scores it anyway)")
            predicted = own[scores(self._read(how, None).clouds, entrant.name, highest)]
        if are_crossed(card.classes, classes):
            self.notes.append(f"{entrant.name}: scored on the 11 classes that both datasets have.")
        elif unknown := sorted(tested - shared):
            self.notes.append(f"{entrant.name}: cannot be right on {', '.join(unknown)}.")
        if card.protocol.get("turns", "none") != "none" and "v4" in self._ladder.rungs:
            self.notes.append(
                "Weights trained with random turns hardly notice the turns of v4; "
                "'m40clean reproduce ladder' shows their effect."
            )
        return result._replace(predicted=predicted, misfit=misfit)

    def _read_rows(self, how: Preparation, sampled_classes: frozenset[str] | None) -> Examples:
        """The test rows; or, given classes, an even sample of their training objects."""
        dataset, rows = self._dataset, self._ladder.rows
        if sampled_classes is not None:
            # A heading is judged by the rest of its class, so each class needs a few objects.
            chosen = sorted(sampled_classes)[: frames.SAMPLE // 4]
            known = [row for row in version_rows(dataset, None) if row.label in chosen]
            rows = rows_in(dataset, known, TRAIN, frames.SAMPLE // len(chosen))
            rows = [row for row in rows if _is_readable(dataset, row)]
        return read_examples(dataset, rows, how, "Reading shapes", self._progress)


def _is_readable(dataset: Dataset, row: Row) -> bool:
    try:
        return bool(np.ptp(dataset.read(row.position).points, axis=0).any())
    except BrokenShape:
        return False


def _from_predictions(path: Path, dataset: Dataset, ladder: Ladder, notes: list[str]) -> Result:
    classes = read_predictions(path, dataset)
    lacking = {
        version: [dataset.items[p].id for p in rung.positions.tolist() if p not in classes]
        for version, rung in ladder.rungs.items()
    }
    if all(lacking.values()):
        fewest = min(lacking.values(), key=len)
        raise BadInput(f"{path}: lacks {len(fewest):,} test objects, such as '{fewest[0]}'")
    absent = tuple(version for version, ids in lacking.items() if ids)
    if absent:
        notes.append(f"{path}: lacks objects of {', '.join(absent)}.")
    if moved := sum(row.linear is not None for row in ladder.rows):
        notes.append(f"{path}: one prediction serves before and after {moved:,} objects are moved.")
    predicted = np.array([classes.get(row.position, "") for row in ladder.rows], str)
    names = np.array(dataset.classes, str)
    return Result(str(path), str(path), "", "predictions", False, names, predicted, absent=absent)


def _leaked(run: Path, dataset: Dataset, rows: list[Row]) -> set[int]:
    """The positions of test objects that have a twin in an earlier split, by an audit."""
    record = run_folder.read_record(run)
    if "leakage" not in record["settings"]["checks"] or "leakage" in record["skipped"]:
        raise BadInput(f"{run}: that audit did not check for leakage")
    audited = {item.id: checksum for item, checksum in run_folder.read_objects(run)}
    for position in sorted({row.position for row in rows}):
        object_id = dataset.items[position].id
        try:
            same = audited.get(object_id) == dataset.fetch(position).checksum
        except BrokenShape:
            same = False
        if not same:
            raise BadInput(f"{run}: is an audit of other data; it has not seen this '{object_id}'")
    findings = (row for _, row in read_table(run / run_folder.FINDINGS, ["id", "check"]).records())
    ids = {finding["id"] for finding in findings if finding["check"] == "leakage"}
    return {row.position for row in rows if dataset.items[row.position].id in ids}


_CONFUSION = ["model", "version", "class", "predicted", "count", "uses_test_labels"]


def _write_confusion(path: Path, board: dict[str, Any]) -> None:
    rows = (
        [model["name"], version, truth, predicted, count, model["uses_test_labels"]]
        for model in board["models"]
        for version, figures in model["versions"].items()
        for truth, counts in figures["confusion"].items()
        for predicted, count in counts.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(path, _CONFUSION, rows)
