"""Train the six classifiers on train v1 with random quarter turns, and bundle them in float16.

Weights are bundled only if, as bundled, they come within four points of the published accuracy
on test v0. The command resumes; the networks may be done one at a time.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import m40clean
from m40clean.cli import show
from m40clean.models.registry import MAIN_NETWORKS, WEIGHTS
from m40clean.models.weights import save_weights
from m40clean.outputs import new_file

# The epochs, and the published accuracy: Table 5 of Goyal et al., and the cleaning paper's.
PLAN = {
    "pointnet": (100, 89.2),
    "pointnet2": (60, 92.7),
    "dgcnn": (60, 92.3),
    "rscnn": (60, 91.7),
    "simpleview": (80, 93.0),
    "pointnext-s": (70, 93.3),
}


def main(
    source: Path, networks: list[str], epochs: int | None, eager: bool, margin: float, to: Path
) -> int:
    short = False
    to.mkdir(parents=True, exist_ok=True)
    for name in networks:
        planned, published = PLAN[name]
        with show.progress_bars() as progress:
            trained = m40clean.train(
                source,
                name,
                version="v1",
                turns="quarter",
                epochs=epochs or planned,
                eager=eager,
                progress=progress,
            )
        network, card = m40clean.load_model(trained.weights)
        with tempfile.TemporaryDirectory() as scratch:
            halved = Path(scratch, f"{name}.safetensors")
            save_weights(halved, network.state_dict(), card, half=True)
            figures = m40clean.score(source, halved, force=True)["models"][0]["versions"]["v0"]
            accuracy = 100 * figures["accuracy"]["mean"]
            if good := accuracy >= published - margin:
                with new_file(to / halved.name) as partial:
                    shutil.copyfile(halved, partial)
        short |= not good
        verdict = f"bundled in {to}" if good else "not bundled; raise --epochs"
        print(f"{name}: {accuracy:.2f} on test v0, published {published}: {verdict}")
    return int(short)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder modelnet40_ply_hdf5_2048")
    parser.add_argument("--networks", nargs="+", choices=MAIN_NETWORKS, default=MAIN_NETWORKS)
    parser.add_argument("--epochs", type=int, help="in place of the planned ones")
    parser.add_argument("--eager", action="store_true", help="on CUDA, do not compile the step")
    parser.add_argument("--margin", type=float, default=4.0, help="in points of accuracy")
    parser.add_argument("--to", type=Path, default=WEIGHTS)
    sys.exit(main(**vars(parser.parse_args())))
