"""Choosing what runs an audit's heavy stages."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from m40clean.errors import BadInput
from m40clean.work import Engine, Workers

type Starter = Callable[[list[Path]], AbstractContextManager[Engine]]
"""Starts an engine, given the scratch folder and then the other paths that workers must see."""


def engine_named(name: str, address: str | None, workers: Workers) -> Starter:
    if name not in ("local", "ray"):
        raise BadInput(f"the engine '{name}' is not one of local, ray")
    if name == "local":
        if address is not None:
            raise BadInput("--address names a Ray cluster, so it needs --engine ray")
        return lambda shared: nullcontext(workers)
    if not all(map(find_spec, ("ray", "pyarrow", "pandas"))):
        raise BadInput("--engine ray needs the ray extra; in the clone, run: pip install '.[ray]'")
    from m40clean.pipeline.ray_engine import ray_engine

    return partial(ray_engine, address, workers.count)
