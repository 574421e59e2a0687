"""Time every feature through the command line, Python and the app, each beside its baseline.

Inputs are made anew from the real data and a seed, which is random unless one is given, so that
nothing can be tuned to them. Commands are timed whole, start-up included.
"""

import argparse
import platform
import secrets
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.measuring import Bench

from m40clean.work import available_cores

SUITES = {
    "startup": "--help, models, demo, 100 small meshes, and the first run's compiling",
    "meshes": "audit, query and build on small and large mesh trees; every file format",
    "clouds": "audit, query, build, load, evaluate and export on small and large HDF5",
    "app": "the first page and the next item, in Chromium",
    "classifiers": "score and train",
    "networks": "each network's inference",
    "training": "each network's training step",
    "modelnet40": "the audit and the build of the real release",
    "engines": "the same audit on threads and on Ray",
    "crowds": "ten thousand copies, one huge class, a thousand classes",
    "scale": "ten times as many clouds as the large input: time, memory, recall, and the app",
    "search": "search alone on a million descriptors",
}
DEFAULT = list(SUITES)[:5]


def main(data: Path, only: list[str], keep: Path | None, **options: object) -> None:
    # The plain PyTorch baseline and the browser's driver are the tests'.
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    print(f"{platform.machine()}, {available_cores()} cores, seed {options['seed']}")
    with tempfile.TemporaryDirectory(prefix="m40clean-") as temporary:
        folder = (keep or Path(temporary)).absolute() / f"seed-{options['seed']}"
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(data.absolute(), folder, **options)
        for name in only:
            print(f"\n{name}: {SUITES[name]}", flush=True)
            import_module(f"benchmarks.{name}").run(bench)
    if bench.gaps:
        print("\nThe worst gaps, in seconds over a fifth of the baseline:")
    for lost, what in sorted(bench.gaps, reverse=True)[:3]:
        print(f"  {lost:7.1f}  {what}")


if __name__ == "__main__":
    suites = "\n".join(f"  {name:12}{about}" for name, about in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites (by default the first {len(DEFAULT)}):\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="holds modelnet40_ply_hdf5_2048 and ModelNet10")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=DEFAULT, metavar="SUITE")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000))
    parser.add_argument("--large", type=int, default=12_300, help="clouds in the large input")
    parser.add_argument("--keep", type=Path, help="a folder in which inputs and runs stay")
    parser.add_argument("--device", default="auto", help="for the networks")
    parser.add_argument("--eager", action="store_true", help="on CUDA, do not compile the step")
    main(**vars(parser.parse_args()))
