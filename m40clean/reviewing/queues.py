"""What there is to decide, in the order in which it is asked."""

import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from m40clean.datasets.base import TEST
from m40clean.reviewing.consensus import Consensus
from m40clean.reviewing.decisions import SAME, Subject
from m40clean.reviewing.run import Run

DUPLICATES, LABELS, ALIGNMENT = "duplicates", "labels", "alignment"
QUEUES = (DUPLICATES, "corrupt", "flat", "scenes", "outliers", LABELS, ALIGNMENT, "scale")
_OTHERS_PER_SCREEN = 4
_FLAGGED_PER_DECOY = 4


class Task(NamedTuple):
    """One screen: an object, or a keeper followed by its twins."""

    queue: str
    ids: tuple[str, ...]

    @property
    def subjects(self) -> list[Subject]:
        first, *others = self.ids
        return [(self.queue, tuple(sorted((first, o)))) for o in others] or [(self.queue, self.ids)]


class Standing(NamedTuple):
    done: int
    total: int
    waiting: Iterator[Task]
    """What people flagged, and then what the audit did."""


def standing(run: Run, queue: str, known: Consensus, annotator: str) -> Standing:
    """How far one person is. It takes time for each decision, but not for each waiting task."""
    audited, task_of = _audited(run, queue), _task_of(run, queue)
    flagged = [Task(queue, ids) for name, ids in known.flags if name == queue]
    flagged = [task for task in flagged if task not in audited]
    answered = {s for s, answers in known.answers.items() if s[0] == queue and annotator in answers}
    begun = {*flagged, *(task_of[subject] for subject in answered if subject in task_of)}
    done = {task for task in begun if answered.issuperset(task.subjects)}
    waiting = (task for task in chain(flagged, audited) if task not in done)
    return Standing(len(done), len(flagged) + len(audited), waiting)


def progress(run: Run, annotator: str) -> dict[str, tuple[int, int]]:
    """Per queue, the tasks that the annotator has done, and all."""
    known = run.consensus()
    return {queue: standing(run, queue, known, annotator)[:2] for queue in QUEUES}


def most_useful(run: Run, annotator: str) -> str | None:
    """The queue with the most test objects waiting, since those decide a score."""
    known = run.consensus()

    def weight(queue: str) -> float:
        left = standing(run, queue, known, annotator).waiting
        return sum(1 if _touches_test(run, task) else 0.01 for task in left)

    best = max(QUEUES, key=weight)
    return best if weight(best) else None


def closeness(run: Run, task: Task) -> float:
    """How close a group of one label is to its keeper, from 0 at the limit of `same` to 1.

    Anything that needs a look, such as a near pair or a second label, is below 0.
    """
    settings, worst = run.record["settings"], 0.0
    for _, ids in task.subjects:
        pair = run.pair(*ids)
        if (
            pair.get("relation") != SAME
            or pair["label_conflict"] == "true"
            or not pair["transform"]
        ):
            return -1
        measure = "mismatch" if pair["evidence"] == "samples" else "distance"
        worst = max(worst, float(pair[measure]) / settings[f"same_{measure}"])
    return 1 - worst


@lru_cache(maxsize=32)
def _audited(run: Run, queue: str) -> dict[Task, None]:
    if queue == DUPLICATES:
        return dict.fromkeys(_groups(run))
    ids = list(run.findings.get(queue, {}))
    if queue == LABELS:
        # Unflagged objects are mixed in, so that being asked is no hint that the label is wrong.
        shuffle, clean = random.Random(0), sorted(run.predictions.keys() - ids)
        for decoy in shuffle.sample(clean, min(len(ids) // _FLAGGED_PER_DECOY, len(clean))):
            ids.insert(shuffle.randint(0, len(ids)), decoy)
    return dict.fromkeys(Task(queue, (object_id,)) for object_id in ids)


@lru_cache(maxsize=32)
def _task_of(run: Run, queue: str) -> dict[Subject, Task]:
    return {subject: task for task in _audited(run, queue) for subject in task.subjects}


def _groups(run: Run) -> list[Task]:
    others: dict[str, list[str]] = {}
    for member, keeper in run.keepers.items():
        if member != keeper:
            others.setdefault(keeper, []).append(member)
    groups = [
        Task(DUPLICATES, (keeper, *members[start : start + _OTHERS_PER_SCREEN]))
        for keeper, members in others.items()
        for start in range(0, len(members), _OTHERS_PER_SCREEN)
    ]
    # One near pair stands for all between the same two groups.
    near: dict[frozenset[str], Task] = {}
    for ids, pair in run.pairs.items():
        ends = frozenset(run.keepers.get(i, i) for i in ids)
        if pair["relation"] != SAME and len(ends) == 2:
            near.setdefault(
                ends, Task(DUPLICATES, tuple(sorted(ids, key=lambda i: run.items[i].split != TEST)))
            )
    safe = {edit.id for edit in run.safe_edits}
    everything = [*groups, *near.values()]
    return sorted(everything, key=lambda t: (safe.issuperset(t.ids[1:]), not _touches_test(run, t)))


def _touches_test(run: Run, task: Task) -> bool:
    return any(run.items[object_id].split == TEST for object_id in task.ids)
