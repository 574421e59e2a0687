"""Audit and clean 3D shape datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from m40clean.errors import BadInput

if TYPE_CHECKING:
    from m40clean.datasets.arrays import Arrays
    from m40clean.jobs.audit import audit
    from m40clean.jobs.build import build
    from m40clean.jobs.demo import demo
    from m40clean.jobs.evaluate import evaluate
    from m40clean.jobs.export import export
    from m40clean.jobs.list_models import list_models
    from m40clean.jobs.load import load
    from m40clean.jobs.load_model import load_model
    from m40clean.jobs.query import query
    from m40clean.jobs.reproduce import reproduce
    from m40clean.jobs.review import review
    from m40clean.jobs.score import score
    from m40clean.jobs.train import train

__version__ = "0.6.0"
__all__ = [
    "Arrays",
    "BadInput",
    "audit",
    "build",
    "demo",
    "evaluate",
    "export",
    "list_models",
    "load",
    "load_model",
    "query",
    "reproduce",
    "review",
    "score",
    "train",
]


def __getattr__(name: str) -> Any:
    # Each job is imported on first use, so that a build never waits for PyTorch or numba.
    if name not in __all__:
        raise AttributeError(f"module 'm40clean' has no attribute '{name}'")
    module = "m40clean.datasets.arrays" if name == "Arrays" else f"m40clean.jobs.{name}"
    return getattr(import_module(module), name)
