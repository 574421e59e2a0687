"""Score a method's duplicates or ranking."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from m40clean import run_folder
from m40clean.datasets.base import TEST, class_in_id
from m40clean.datasets.modelnet import MANIFESTS, census
from m40clean.errors import BadInput
from m40clean.evaluation.answers import IDS, PAIRS, RANKING, Answer, read_answer
from m40clean.evaluation.links import Links
from m40clean.evaluation.metrics import Tally, ranking_report
from m40clean.tables import FilePath, read_table

_SAME, _NEAR, _EITHER = ("same",), ("near",), ("same", "near")


def evaluate(
    file: FilePath,
    truth: FilePath | None = None,
    *,
    audit: FilePath | None = None,
    scope: FilePath | None = None,
    column: str | None = None,
    same_only: bool = False,
) -> dict[str, Any]:
    """Score `file`, or a run folder's pairs, against the released labels or a pair `truth`.

    Returns `kind`, `against`, and under `scores` the figures for each target. `audit` is a run
    folder through whose groups bare ids match. Only the ids in the file `scope` count.
    """
    path = Path(file)
    if path.is_dir():
        run_folder.read_record(path)
        path /= run_folder.PAIRS
    answer = read_answer(path, column and column.lower())
    run = Path(audit) if audit else path.parent
    labels = {}
    if audit or (path.name in run_folder.TABLES and run_folder.is_finished(run)):
        run_folder.read_record(run)
        labels = {item.id: item.label for item, _ in run_folder.read_objects(run)}

    def class_of(object_id: str) -> str:
        return labels.get(object_id) or class_in_id(object_id)

    limits = [set(labels)] if labels else []
    if scope is None and truth and Path(truth).with_suffix(".ids.txt").is_file():
        scope = Path(truth).with_suffix(".ids.txt")
    if scope:
        limits.append(read_answer(Path(scope)).mentioned())

    def counts(object_id: str) -> bool:
        return all(object_id in limit for limit in limits)

    relations = _SAME if same_only else _EITHER
    if truth:
        known = read_answer(Path(truth))
        if answer.kind == RANKING or known.kind in (IDS, RANKING):
            raise BadInput(
                f"{path}: --truth takes pairs or groups, and scores ids, pairs or groups"
            )
        if limits and not any(map(counts, known.mentioned())):
            raise BadInput(f"{truth}: shares no id with the objects that {path} is about")
        score = _drops_against_pairs if answer.kind == IDS else _pairs_against_pairs
        scores = {"duplicates": score(answer, known, counts, class_of).report()}
    else:
        _require_modelnet_ids(path, answer)
        if answer.kind == RANKING:
            scores = _ranking(answer, counts, class_of)
        else:
            through = read_answer(run / run_folder.PAIRS) if audit else Answer(PAIRS)
            tally = _against_released(
                answer, through.components(relations), relations, counts, class_of
            )
            scores = {"duplicates": tally.report()}
    return {"kind": answer.kind, "against": str(truth or "the released labels"), "scores": scores}


def _require_modelnet_ids(path: Path, answer: Answer) -> None:
    unknown = answer.mentioned() - {item.id for item in census()[0]}
    if unknown:
        raise BadInput(
            f"{path}: '{min(unknown)}' is not a ModelNet40 id, such as chair_0907 "
            f"({len(unknown):,} are not); other data is scored with --truth"
        )


def _released(version: str) -> list[dict[str, str]]:
    return [row for _, row in read_table(MANIFESTS / f"{version}.csv", ["id"]).records()]


def _against_released(
    answer: Answer,
    audit_groups: list[list[str]],
    relations: tuple[str, ...],
    counts: Callable[[str], bool],
    class_of: Callable[[str], str],
) -> Tally:
    released = {row["id"] for row in _released("v1") if counts(row["id"])}
    tally = Tally(positives=Counter(map(class_of, released)))
    if answer.kind != IDS:
        # The release names no partners, so a group claims all its members but any one.
        for group in answer.components(relations):
            claimed = sorted(filter(counts, group), key=lambda i: (i in released, i))[1:]
            tally.claims.update(map(class_of, claimed))
            tally.hits.update(class_of(i) for i in claimed if i in released)
        return tally
    dropped = set(filter(counts, answer.ids))
    tally.claims.update(map(class_of, dropped))
    for group in [*audit_groups, *([i] for i in dropped.difference(*audit_groups))]:
        listed = sorted(released.intersection(group), key=lambda i: (i not in dropped, i))
        tally.hits.update(map(class_of, listed[: len(dropped.intersection(group))]))
    return tally


def _pairs_against_pairs(
    answer: Answer, truth: Answer, counts: Callable[[str], bool], class_of: Callable[[str], str]
) -> Tally:
    claims, positives = (side.links(_SAME).among(counts) for side in (answer, truth))
    neutral = claims & Links(truth.links(_NEAR).pairs)
    return Tally(
        (claims & positives).per_class(class_of),
        claims.per_class(class_of) - neutral.per_class(class_of),
        positives.per_class(class_of),
    )


def _drops_against_pairs(
    answer: Answer, truth: Answer, counts: Callable[[str], bool], class_of: Callable[[str], str]
) -> Tally:
    """A drop is right if a true copy is left; with only a `near` partner, it counts neither way."""
    dropped, tally = set(filter(counts, answer.ids)), Tally()
    groups = [list(filter(counts, group)) for group in truth.components(_SAME)]
    groups = [group for group in groups if len(group) > 1]
    for group in groups:
        removable = sorted(group, key=lambda i: (i in dropped, i))[1:]
        tally.positives.update(map(class_of, removable))
        tally.hits.update(class_of(i) for i in removable if i in dropped)
    neutral = truth.links(_NEAR).ids().difference(*groups)
    tally.claims.update(map(class_of, dropped - neutral))
    return tally


def _ranking(
    answer: Answer, counts: Callable[[str], bool], class_of: Callable[[str], str]
) -> dict[str, Any]:
    # Only the test set was inspected, so a training object is neither right nor wrong.
    inspected = {item.id for item in census()[0] if item.split == TEST and counts(item.id)}
    scores = {i: score for i, score in answer.scores.items() if i in inspected}
    kinds = {
        row["id"]: row["kind"]
        for row in _released("v2") + _released("v3")
        if row["id"] in inspected
    }
    targets = {
        "label errors": {"label"},
        "discards": {"flat", "scene", "corrupt", "no_class"},
        "flat": {"flat"},
        "scene, corrupt or no class": {"scene", "corrupt", "no_class"},
        "all": {"label", "flat", "scene", "corrupt", "no_class"},
    }
    return {
        name: ranking_report(scores, {i for i, kind in kinds.items() if kind in wanted}, class_of)
        for name, wanted in targets.items()
    }
