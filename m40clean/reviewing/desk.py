"""One person's place in the app: the screens that they are offered, and what their keys do."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from m40clean.reviewing import queues
from m40clean.reviewing.decisions import FLAG, SAME, Decision
from m40clean.reviewing.queues import DUPLICATES, LABELS, QUEUES, Task
from m40clean.reviewing.run import Run
from m40clean.reviewing.screens import Screen, caption, decisions_for, key, screen_for, tile, view
from m40clean.reviewing.workspace import Workspace

PAGE = 27
_SAMPLE = 9
_MATRIX_CLASSES = 60
_FLAG_KEYS = dict(zip("dcfsolaz", QUEUES, strict=True))

type Event = dict[str, Any]


class Offer(NamedTuple):
    screen: Screen
    act: Callable[[Event], None]


class Desk:
    def __init__(self, space: Workspace, annotator: str) -> None:
        self.space, self.annotator = space, annotator
        self.focus: str | None = None
        """The object that is open in Browse."""
        self.cell: tuple[str, str] | None = None
        """The label and prediction that Browse is narrowed to."""
        self._offer: Offer | None = None
        self._pages: dict[str, int] = {}
        self._said, self._turn = "", 0

    def handle(self, event: Event) -> None:
        """Act on a key, once, and only if it was pressed on the screen that is on offer."""
        if self._offer is None or event.get("token") != self._offer.screen["token"]:
            return
        offer, self._offer, self._said, self._turn = self._offer, None, "", self._turn + 1
        if event["answer"] == "undo":
            self._undo(offer.screen["undoes"])
        else:
            offer.act(event)

    def queue(self, queue: str, blind: bool = True) -> Screen:
        run = self.space.run
        done, total, waiting = queues.standing(run, queue, run.consensus(), self.annotator)
        if (task := next(waiting, None)) is None:
            text = f"All {total:,} are decided." if total else "Nothing was flagged."
            return self._show({"text": text}, [], queue)
        screen = screen_for(self.space, task, blind) | {"count": f"{done + 1:,} of {total:,}"}
        return self._show(screen, task, queue, lambda event: self._decide([task], event))

    def conflict(self) -> Screen:
        known = self.space.run.consensus()
        if not (conflicts := known.conflicts()):
            return self._show({"text": "There are no conflicts to settle."}, [], "settled")
        task = Task(*conflicts[0])
        answers = [
            f"{name}: {d.answer} {d.value}".strip()
            for name, d in known.answers[conflicts[0]].items()
        ]
        screen = screen_for(self.space, task, blind=False)
        screen |= {
            "text": f"Settle {task.queue}. {'; '.join(answers)}.",
            "count": f"{len(conflicts):,} left",
        }
        return self._show(
            screen, task, "settled", lambda event: self._decide([task], event, settles=True)
        )

    def bulk(self, threshold: float) -> Screen:
        """All waiting groups that are at least this close, shown by the worst and a random few."""
        run = self.space.run
        scored = [
            (queues.closeness(run, t), t)
            for t in queues.standing(run, DUPLICATES, run.consensus(), self.annotator).waiting
        ]
        chosen = [task for score, task in sorted(scored) if score >= threshold]
        if not chosen:
            return self._show({"text": "No waiting group is that close."}, [], DUPLICATES)
        sample = [*chosen[:3], *random.Random(0).sample(chosen[3:], min(len(chosen[3:]), _SAMPLE))]
        copies = [run.items[i] for task in chosen for i in task.ids[1:]]
        splits = ", ".join(
            f"{n:,} {split}".strip() for split, n in Counter(i.split for i in copies).items()
        )
        screen = {
            "mode": "grid",
            "columns": 8,
            "text": f"A sample of {len(chosen):,} groups, worst first. Accepting drops {splits}.",
            "tiles": [tile(self.space, i, caption(run, i)) for t in sample for i in t.ids[:2]],
            "keys": [key("a", f"Accept all {len(chosen):,}", SAME)],
        }
        return self._show(screen, chosen, DUPLICATES, lambda event: self._decide(chosen, event))

    def sweep(self, label: str) -> Screen:
        """A whole class, least typical first, in which to mark those that do not belong."""
        ids = [item.id for item in reversed(self.space.run.members[label])]
        return self._grid(f"sweep {label}", ids, {"l": LABELS}, opens=False)

    def browse(self, search: str = "", label: str = "", split: str = "", check: str = "") -> Screen:
        run = self.space.run
        if self.focus in run.items:
            return self._detail(str(self.focus))
        ids = _matching(run, search.strip().lower(), label, split, check, self.cell)
        flags = {name: queue for name, queue in _FLAG_KEYS.items() if queue != DUPLICATES}
        return self._grid(repr((search, label, split, check, self.cell)), ids, flags, opens=True)

    def matrix(self) -> Screen:
        run = self.space.run
        cells = Counter((run.items[i].label, predicted) for i, predicted in run.predictions.items())
        if not cells:
            return self._show({"text": "The audit did not check labels."}, [], FLAG)
        wrong = Counter(label for (label, predicted) in cells.elements() if label != predicted)
        names = sorted(
            sorted({label for label, _ in cells}, key=lambda n: -wrong[n])[:_MATRIX_CLASSES]
        )
        screen = {
            "mode": "matrix",
            "text": "Rows are labels, columns predictions. Click a cell to see its objects.",
            "names": names,
            "cells": [[cells[a, b] for b in names] for a in names],
        }

        def narrow(event: Event) -> None:
            self.cell, self.focus = (names[event["row"]], names[event["column"]]), None

        return self._show(screen, names, FLAG, narrow)

    def _grid(self, name: str, ids: list[str], flags: dict[str, str], opens: bool) -> Screen:
        pages = max(-(-len(ids) // PAGE), 1)
        page = min(self._pages.get(name, 0), pages - 1)
        shown = ids[page * PAGE : (page + 1) * PAGE]
        screen = {
            "mode": "grid",
            "columns": 9,
            "cursor": name + str(page),
            "text": f"{len(ids):,} objects."
            + (" Labelled {}, predicted {}.".format(*self.cell) if opens and self.cell else ""),
            "count": f"page {page + 1:,} of {pages:,}",
            "tiles": [tile(self.space, i, caption(self.space.run, i)) for i in shown],
            "keys": [
                *[key("Enter", "Open", "open")] * opens,
                *(key(k, f"Flag: {queue}", FLAG, queue) for k, queue in flags.items()),
                key("PageUp", "Back", "page", "-1"),
                key("PageDown", "Next", "page", "1"),
            ],
        }

        def act(event: Event) -> None:
            if event["answer"] == "page":
                self._pages[name] = (page + int(event["value"])) % pages
            elif event.get("id") in shown:
                self._open_or_flag(event, (event["id"],))

        return self._show(screen, shown, FLAG, act)

    def _detail(self, object_id: str) -> Screen:
        run = self.space.run
        found = [
            f"{check}: {rows[object_id]['message']}"
            for check, rows in run.findings.items()
            if object_id in rows
        ]
        near = self.space.neighbours(object_id, 12)
        screen = {
            "mode": "grid",
            "columns": 4,
            "cursor": object_id,
            "text": " ".join(found)
            or "Not flagged. Beside it are its nearest neighbours in any pose.",
            "views": [view(self.space, object_id, caption(run, object_id))],
            "tiles": [tile(self.space, i, f"{i}\n{gap:.3f}") for i, gap in near],
            "keys": [
                key("Escape", "Close", "open"),
                key("Enter", "Open", "open", "neighbour"),
                *(
                    key(k, "Flag: copy of neighbour" if q == DUPLICATES else q, FLAG, q)
                    for k, q in _FLAG_KEYS.items()
                ),
            ],
        }

        def act(event: Event) -> None:
            other = event.get("id") if event.get("id") in dict(near) else None
            if event["answer"] == "open":
                self.focus = other if event["value"] else None
            elif event["value"] != DUPLICATES:
                self._open_or_flag(event, (object_id,))
            elif other:
                self._open_or_flag(event, tuple(sorted((object_id, other))))

        return self._show(screen, object_id, FLAG, act)

    def _open_or_flag(self, event: Event, ids: tuple[str, ...]) -> None:
        if event["answer"] == "open":
            self.focus = ids[0]
        elif event["value"] in QUEUES:
            checksums = tuple(self.space.run.checksums[i] for i in ids)
            self.space.run.log.add(self.annotator, [Decision(event["value"], ids, checksums, FLAG)])
            self._said = f"{' and '.join(ids)}: now in the queue {event['value']}."

    def _decide(self, tasks: list[Task], event: Event, settles: bool = False) -> None:
        run = self.space.run
        decisions = [decision for task in tasks for decision in decisions_for(run, task, event)]
        run.log.add(self.annotator, decisions, settles)
        first = decisions[0]
        what = f"{first.answer}{', keeping' * (first.answer == SAME)} {first.value}".strip()
        self._said = f"Saved: {', '.join(tasks[0].ids)}: {what}."
        if len(tasks) > 1:
            self._said = f"Saved: {len(tasks):,} groups."
        elif first.queue == LABELS:
            label, predicted = (
                run.items[first.ids[0]].label,
                run.predictions.get(first.ids[0], "nothing"),
            )
            self._said += f" It was labelled {label}; predicted: {predicted}."

    def _undo(self, kind: str) -> None:
        """Take back the last step of the kind that is on screen, so that its effect is seen."""
        for step in reversed(self.space.run.log.steps()):
            first = step.decisions[0]
            own_kind = "settled" if step.settles else FLAG if first.answer == FLAG else first.queue
            if step.annotator == self.annotator and own_kind == kind:
                self.space.run.log.undo(step)
                self._said = "Undone."
                return
        self._said = "Nothing to undo here."

    def _show(
        self,
        screen: Screen,
        about: object,
        undoes: str,
        act: Callable[[Event], None] = lambda event: None,
    ) -> Screen:
        # A hash, since the browser must not learn the id of an object that is judged blind.
        token = hashlib.sha256(
            repr((self.annotator, self._turn, id(self), undoes, about)).encode()
        ).hexdigest()
        screen = screen | {"token": token, "said": self._said, "undoes": undoes}
        self._offer = Offer(screen, act)
        return screen


@lru_cache(maxsize=8)
def _matching(
    run: Run, search: str, label: str, split: str, check: str, cell: tuple[str, str] | None
) -> list[str]:
    return [
        item.id
        for item in map(run.items.__getitem__, run.findings.get(check, {}) if check else run.items)
        if search in item.id.lower()
        and label in ("", item.label)
        and split in ("", item.split)
        and (cell is None or cell == (item.label, run.predictions.get(item.id)))
    ]
