"""What the suites share: their inputs, a stopwatch, and the table."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.deformed import write_deformed
from m40clean import run_folder

SMALL_CLOUDS = 300
# A child's peak memory starts at its parent's, so a small process stands between them.
_STOPWATCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([time.perf_counter() - start, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)]))
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float = 0.0


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def python(*arguments: object) -> Cost:
    """The cost of a whole Python process."""
    line = [sys.executable, "-c", _STOPWATCH, sys.executable, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(*json.loads(done.stdout))


def command(*arguments: object) -> Cost:
    return python("-m", "m40clean", *arguments)


def cached_embeddings(run: Path, ids: list[str]) -> np.ndarray:
    rows = np.concatenate([np.load(part)["rows"] for part in run.rglob("embeddings-*/*.npz")])
    places = {f"sha256:{key:016x}": at for at, key in enumerate(rows["key"].tolist())}
    checksums = {item.id: checksum for item, checksum in run_folder.read_objects(run)}
    return rows["vector"][[places[checksums[i]] for i in ids]].astype(np.float32)


@dataclass
class Bench:
    data: Path
    folder: Path
    seed: int
    large: int
    device: str
    eager: bool
    gaps: list[tuple[float, str]] = field(default_factory=list)

    @property
    def release(self) -> Path:
        return self.data / "modelnet40_ply_hdf5_2048"

    def fresh(self, name: str) -> Path:
        """A place for an output, which holds nothing yet."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def clouds(self, count: int, classes: int = 0) -> Path:
        source = self.folder / f"clouds-{count}-{classes}"
        if not source.exists():
            write_deformed(self.data, source, count, self.seed + count, classes)
        return source

    def audited(self, source: Path) -> tuple[Path, Cost]:
        """The run folder and the cost of a default audit, which is made only once."""
        run, note = (self.folder / f"{source.name}{end}" for end in ("-run", "-cost.json"))
        if not note.exists():
            note.write_text(json.dumps(command("audit", source, "--out", self.fresh(run.name))))
        return run, Cost(*json.loads(note.read_text()))

    def row(self, what: str, ours: Cost | float, baseline: Cost | float, against: str) -> None:
        taken, peak = ours if isinstance(ours, Cost) else Cost(ours)
        theirs = baseline.seconds if isinstance(baseline, Cost) else baseline
        memory = f"{peak:5.2f} GB" if peak else ""
        print(
            f"  {what:52} {taken:8.3f} s {memory:8} {theirs / taken:6.2f}x  {against}, {theirs:.3f} s",
            flush=True,
        )
        self.gaps.append((taken - theirs / 5, what))

    def both(
        self,
        what: str,
        arguments: list[object],
        call: Callable[[], object],
        baseline: float,
        against: str,
        imports: str = "shutil",
    ) -> None:
        """One feature as a call in a warm process, and as a command, for which the baseline too
        has to start Python and load its `imports`."""
        start_up = python("-c", f"import {imports}").seconds
        self.row(f"{what}, command", command(*arguments), start_up + baseline, against)
        call()
        self.row(f"{what}, Python", seconds(call), baseline, against)
