"""Ray Data as an engine. It runs the very jobs that the local threads run."""

import logging
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray import cloudpickle
from threadpoolctl import threadpool_limits

from m40clean import __version__
from m40clean.errors import BadInput

_WINDOW_BYTES = 256 << 20
_BLOCK_TASKS = 16
_ATTEMPTS = 5
_CONNECT_SECONDS = 10


@contextmanager
def ray_engine(address: str | None, cores: int, shared: list[Path]) -> Iterator["RayEngine"]:
    """On the cluster that this process is in already, else the one at `address`, else a new one."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if address is None:
                stack.enter_context(_on_loopback())
                _init("local", num_cpus=cores, num_gpus=0, include_dashboard=False)
            else:
                _join(address)
        stack.enter_context(_without_chatter())
        yield RayEngine([path.absolute() for path in shared])


def _init(address: str, **options: Any) -> None:
    on_termination = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    # Ray has put in a handler of its own, which prints a stack dump.
    if on_termination is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_termination)


@contextmanager
def _on_loopback() -> Iterator[None]:
    with (
        # Ray swaps 127.0.0.1 for the machine's outside address, unless clusters are switched off.
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with statistics and the dashboard off, this process would ask the metadata servers
        # of three clouds where it runs. Ray Data does not need it.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not port.isdecimal()):
        raise BadInput(f"--address {address}: is not 'auto' or HOST:PORT, such as head:6379")
    try:
        # Ray itself would try for many minutes.
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address)
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise BadInput(f"--address {address}: cannot join a Ray cluster there ({error})") from None


@contextmanager
def _without_chatter() -> Iterator[None]:
    context, logger = ray.data.DataContext.get_current(), logging.getLogger("ray.data")
    with ExitStack() as stack:
        stack.enter_context(patch.object(context, "enable_progress_bars", False))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield


class RayEngine:
    def __init__(self, shared: list[Path]) -> None:
        self._shared = shared
        self.count = max(int(ray.cluster_resources().get("CPU", 1)), 1)

    def run[Task, Result](
        self, job: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        packed, stored = map(cloudpickle.dumps, tasks), None
        while window := _window(packed):
            stored = stored or ray.put(cloudpickle.dumps(job))
            size = min(len(window) // (4 * self.count) + 1, _BLOCK_TASKS)
            blocks = [
                {"id": uuid.uuid4().hex, "tasks": cloudpickle.dumps(window[at : at + size])}
                for at in range(0, len(window), size)
            ]
            results = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map_batches(
                _work, batch_size=None, fn_args=[[stored], self._shared, __version__], num_cpus=1
            )
            try:
                for batch in results.iter_batches(batch_size=None):
                    for outcome in map(cloudpickle.loads, batch["outcome"]):
                        if isinstance(outcome, Exception):
                            raise outcome
                        yield from outcome
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise BadInput(f"the Ray cluster failed ({cause}); run this again") from None


def _window(packed: Iterator[bytes]) -> list[bytes]:
    """The next tasks. Only a source of arrays, which travel in them, needs more than one window."""
    window, size = [], 0
    for task in packed:
        window.append(task)
        if (size := size + len(task)) > _WINDOW_BYTES:
            break
    return window


def _work(
    batch: dict[str, Any], job: list[Any], shared: list[Path], version: str
) -> dict[str, Any]:
    """Run blocks of tasks on a worker. The errors that a user can mend travel back as they are."""
    outcomes = []
    for block, tasks in zip(batch["id"], batch["tasks"], strict=True):
        try:
            _admit(block, shared, version)
            function = _job(job[0])
            outcome: Any = [function(cloudpickle.loads(task)) for task in cloudpickle.loads(tasks)]
        except (BadInput, OSError) as error:
            outcome = error
        outcomes.append(cloudpickle.dumps(outcome))
    return {"outcome": outcomes}


def _admit(block: str, shared: list[Path], version: str) -> None:
    machine = f"the Ray worker on {socket.gethostname()}"
    if version != __version__:
        raise BadInput(f"{machine} has m40clean {__version__}, but this audit has {version}")
    for path in shared:
        if not path.exists():
            raise BadInput(
                f"{path}: {machine} cannot see it; the source and the run folder must be on "
                "storage that every machine has at the same path"
            )
    # Ray Data retries for ever, also a shape that exhausts every worker's memory.
    with (shared[0] / f"attempts-{block}").open("ab") as attempts:
        if attempts.tell() >= _ATTEMPTS:
            raise BadInput(
                f"{_ATTEMPTS} Ray workers died on the same few shapes, most likely for lack of "
                "memory; give each more, or use fewer, and run this again"
            )
        attempts.write(b".")


@lru_cache(1)
def _job(stored: Any) -> Callable[[Any], Any]:
    """A worker keeps its job, and with it the network or the meshes that the job has loaded."""
    threadpool_limits(1)
    return cloudpickle.loads(ray.get(stored))
