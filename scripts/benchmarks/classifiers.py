"""The jobs, whole, beside plain PyTorch's time for the same objects, scaled up from a batch."""

from functools import partial

import plain
import torch

import m40clean
from benchmarks.measuring import SMALL_CLOUDS, Bench, command, python, seconds
from benchmarks.training import plain_step
from m40clean.models.registry import new_network

_NETWORK, _BATCH = "pointnext-s", 16


def run(bench: Bench) -> None:
    network, imports = new_network(_NETWORK, 40), python("-c", "import torch, h5py").seconds
    tests = m40clean.load(bench.release, "v0", "test", points=1024)
    points = torch.stack([tests[at][0] for at in range(_BATCH)])
    with torch.no_grad():
        infer = partial(plain.pointnext, network.state_dict(), points)
        inferring = min(seconds(infer) for _ in range(3)) / _BATCH
    baseline, against = inferring * len(tests), "plain PyTorch"
    scoring = command("score", bench.release, "--model", _NETWORK)
    bench.row(f"score, {len(tests):,} clouds, command", scoring, imports + baseline, against)
    scoring = seconds(lambda: m40clean.score(bench.release, _NETWORK))
    bench.row(f"score, {len(tests):,} clouds, Python", scoring, baseline, against)

    source, step = bench.clouds(SMALL_CLOUDS), plain_step(_NETWORK, network, points)
    baseline = min(seconds(step) for _ in range(2)) / _BATCH * SMALL_CLOUDS
    what = f"train, an epoch of {SMALL_CLOUDS} clouds"
    training = command("train", source, "--epochs", 1, "--out", bench.fresh("trained"))
    bench.row(f"{what}, command", training, imports + baseline, against)
    training = seconds(lambda: m40clean.train(source, out=bench.fresh("trained"), epochs=1))
    bench.row(f"{what}, Python", training, baseline, against)
