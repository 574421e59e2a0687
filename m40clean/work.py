"""Running many small tasks on threads, and telling a user interface how far they are."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from typing import Protocol

type Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units that are done, and their total."""


def no_progress(stage: str, done: int, total: int) -> None:
    """Report nothing."""


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Engine(Protocol):
    """What runs the heavy stages of an audit: this machine's `Workers`, or a Ray cluster."""

    count: int
    """How many tasks run at once."""

    def run[Task, Result](
        self, job: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield each task's result once, in any order. A task may be started more than once."""
        ...


def task_size(units: int, engine: Engine, most: int) -> int:
    """How many units of work make a task: few enough that no worker is left alone at the end."""
    return min(max(units // (32 * engine.count), 2), most)


class Workers:
    def __init__(self, count: int | None = None, progress: Progress = no_progress) -> None:
        self.count, self.progress = count or available_cores(), progress

    def run[Task, Result](
        self, job: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield the results in order. Few tasks run ahead, so memory stays flat."""
        pool = ThreadPoolExecutor(self.count)
        submitted = (pool.submit(job, task) for task in tasks)
        try:
            running = deque(islice(submitted, 8 * self.count))
            while running:
                result = running.popleft().result()
                running.extend(islice(submitted, 1))
                yield result
        finally:
            pool.shutdown(cancel_futures=True)

    def each[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> list[Result]:
        return list(self.run(function, tasks))

    def map[Task, Result](
        self, stage: str, function: Callable[[Task], Result], tasks: Sequence[Task], batch: int = 1
    ) -> Iterator[Result]:
        """Like `run`, a batch of tasks at a time, and with progress."""
        batches, done = batched(tasks, batch), 0
        for results in self.run(lambda part: list(map(function, part)), batches):
            done += len(results)
            self.progress(stage, done, len(tasks))
            yield from results
