import os
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.measuring import Bench, Cost, command, python
from m40clean.synthetic import KINDS, furniture, off_text


def run(bench: Bench) -> None:
    def best(*arguments: object) -> Cost:
        return min(python(*arguments) for _ in range(3))

    source, torch, typer = (
        small_meshes(bench),
        best("-c", "import torch"),
        best("-c", "import typer"),
    )
    for name in ("--help", "models"):
        bench.row(name, best("-m", "m40clean", name), typer, "importing typer")

    def audit(*options: str) -> Cost:
        return command("audit", source, "--out", bench.fresh("startup"), *options)

    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(bench.fresh("kernels"))):
        bench.row("100 small meshes, first run", audit(), torch, "importing torch")
        bench.row("100 small meshes", min(audit() for _ in range(3)), torch, "importing torch")
        bench.row("100 small meshes, no embedder", audit("--embedder", "none"), torch, "the same")
    bench.row("demo", command("demo", "--out", bench.fresh("demo") / "run"), torch, "the same")


def small_meshes(bench: Bench) -> Path:
    random, source = np.random.default_rng(bench.seed), bench.fresh("small-meshes")
    for number in range(100):
        kind = list(KINDS)[number % len(KINDS)]
        path = source / kind / ("train" if number % 5 else "test") / f"{number}.off"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(off_text(furniture(kind, random)))
    return source
