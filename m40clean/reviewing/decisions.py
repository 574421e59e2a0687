"""`decisions.jsonl`: every decision ever made on a run, one JSON line per key press."""

import json
import os
import threading
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from m40clean.errors import BadInput

FILE = "decisions.jsonl"
FORMAT = 1
SAME, DIFFERENT, UNSURE, KEEP, FLAG = "same", "different", "unsure", "keep", "flag"
"""The answers, beside a manifest's actions. `FLAG` only puts its subject in a queue."""

type Subject = tuple[str, tuple[str, ...]]
"""A queue, and the id or the sorted pair of ids that it asks about."""


class Decision(NamedTuple):
    queue: str
    ids: tuple[str, ...]
    checksums: tuple[str, ...]
    answer: str
    value: str = ""
    """The keeper, class, turn or factor."""

    @property
    def subject(self) -> Subject:
        return self.queue, self.ids


class Step(NamedTuple):
    """What one key press decided."""

    id: str
    annotator: str
    settles: bool
    decisions: list[Decision]


class Log:
    """Several threads and processes may share the file. Nothing in it is ever rewritten."""

    def __init__(self, run: Path) -> None:
        self.path = run / FILE
        self._steps: dict[str, Step] = {}
        self._offset = self._lines = 0
        self._lock = threading.Lock()

    def steps(self) -> list[Step]:
        """Those that stand, oldest first."""
        with self._lock:
            if self.path.exists():
                with self.path.open("rb") as file:
                    file.seek(self._offset)
                    # A line without its end is still being written, or was cut off by a kill.
                    for line in file.read().split(b"\n")[:-1]:
                        self._take(line)
                        self._offset, self._lines = self._offset + len(line) + 1, self._lines + 1
            return list(self._steps.values())

    def add(self, annotator: str, decisions: list[Decision], settles: bool = False) -> None:
        self._append(annotator, {"settles": settles, "decisions": [d._asdict() for d in decisions]})

    def undo(self, step: Step) -> None:
        self._append(step.annotator, {"undoes": step.id})

    def _append(self, annotator: str, content: dict[str, Any]) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        record = {"format": FORMAT, "id": uuid.uuid4().hex, "time": time, "annotator": annotator}
        line = json.dumps(record | content).encode() + b"\n"
        with FileLock(self.path.with_name(f".{FILE}.lock")), self.path.open("a+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            file.write(line if file.read(1) in (b"", b"\n") else _CUT_OFF + b"\n" + line)
            file.flush()
            os.fsync(file.fileno())

    def _take(self, line: bytes) -> None:
        if not line.strip() or line.endswith(_CUT_OFF):
            return
        place = f"{self.path}, line {self._lines + 1}"
        try:
            record = json.loads(line)
            if record["format"] > FORMAT:
                raise BadInput(f"{place}: was written by a later m40clean; upgrade to open it")
            if "undoes" in record:
                self._steps.pop(record["undoes"], None)
                return
            decisions = [
                Decision(
                    d["queue"], tuple(d["ids"]), tuple(d["checksums"]), d["answer"], d["value"]
                )
                for d in record["decisions"]
            ]
            self._steps[record["id"]] = Step(
                record["id"], record["annotator"], record["settles"], decisions
            )
        except (ValueError, KeyError, TypeError):
            raise BadInput(
                f"{place}: is damaged; mend or delete that line, and the rest is kept"
            ) from None


# Marks a line that a kill left unfinished. The screen never moved on from it.
_CUT_OFF = b" (cut off)"
