"""The command line: arguments in, tables out. Each command is one call of a public function."""

import errno
import gc
import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import m40clean
from m40clean.cli.classifiers import register
from m40clean.cli.options import Data, Json, Moved, RunFolder, Up
from m40clean.errors import BadInput
from m40clean.settings import CHECKS, Settings

app = typer.Typer(
    help="Audit and clean 3D shape datasets, with duplicates proved by geometry.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports and tables make millions of objects, and searching them for garbage takes seconds.
    gc.set_threshold(100_000)
    # On Linux, PyTorch then takes large tensors in huge pages; page faults slow a CPU's training.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Its idle threads would spin for milliseconds, on the cores that our kernels need next.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # A scheduler's request to stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="m40clean")
    except (BadInput, OSError) as error:
        from m40clean.cli.show import plain

        sys.stderr.write(f"Error: {plain(_explained(error))}\n")
        sys.exit(2)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Free some space, or choose another --out, and run this again"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder.")] = Path("runs/demo"),
) -> None:
    """Audit a small made-up dataset with planted faults."""
    from m40clean.cli import show

    with show.progress_bars() as progress:
        result = m40clean.demo(out, progress)
    show.demo(result)


@app.command()
def build(
    source: Annotated[
        Path | None, Argument(help="A dataset. Without it, ModelNet40 is downloaded.")
    ] = None,
    version: Annotated[
        str | None,
        Option(metavar="v0..v4", help="A version of ModelNet40; v4 for it without a manifest."),
    ] = None,
    manifest: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Edits to apply after the version. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="By default data/modelnet40_VERSION or data/NAME_clean."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace a build of another source, or an edited one.")
    ] = False,
) -> None:
    """Write a cleaned copy of a dataset, in its own layout."""
    from m40clean.cli import show

    with show.progress_bars() as progress:
        result = m40clean.build(source, version, manifest or (), out, progress, force=force)
    show.build(result)


@app.command()
def audit(
    source: Data,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder; by default runs/NAME.")
    ] = None,
    checks: Annotated[str, Option(metavar="A,B", help="The checks to run.")] = ",".join(CHECKS),
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda", help="Where to embed and search.")
    ] = Settings.device,
    up: Up = None,
    embedder: Annotated[
        str, Option(metavar="NAME|FILE|none", help="The network that also proposes pairs.")
    ] = Settings.embedder,
    method: Annotated[
        str,
        Option(
            metavar="geometry|paper",
            help="'paper' takes close embeddings and thin boxes, unverified.",
        ),
    ] = Settings.method,
    mirror: Annotated[bool, Option(help="Count a mirror image as a copy.")] = True,
    scale: Annotated[bool, Option(help="Count a copy of another size.")] = True,
    same_distance: Annotated[
        float, Option(help="For meshes, in RMS radii.")
    ] = Settings.same_distance,
    near_distance: Annotated[
        float, Option(help="For meshes, in RMS radii.")
    ] = Settings.near_distance,
    same_mismatch: Annotated[
        float, Option(help="For clouds; 1 is the sampling noise.")
    ] = Settings.same_mismatch,
    near_mismatch: Annotated[float, Option(help="For clouds.")] = Settings.near_mismatch,
    cosine: Annotated[float, Option(help="For --method paper.")] = Settings.cosine,
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="CHECK",
            help="Exit 1 if it finds anything, 2 if it is skipped. Repeatable.",
        ),
    ] = None,
    engine: Annotated[
        str, Option(metavar="local|ray", help="Threads, or Ray Data (needs the ray extra).")
    ] = "local",
    address: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT|auto", help="A Ray cluster to join; else a local one is started."
        ),
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Threads; by default one per core.")] = None,
    force: Annotated[
        bool, Option("--force", help="Replace the audit of another source in runs/NAME.")
    ] = False,
) -> None:
    """Find duplicates, leakage, broken shapes, wrong labels, poses and scales."""
    from m40clean.cli import show

    with show.progress_bars() as progress:
        result = m40clean.audit(
            source,
            out,
            checks=",".join([checks, *(fail_on or [])]),
            engine=engine,
            address=address,
            workers=workers,
            force=force,
            progress=progress,
            device=device,
            up=up,
            embedder=embedder,
            method=method,
            mirror=mirror,
            scale=scale,
            same_distance=same_distance,
            near_distance=near_distance,
            same_mismatch=same_mismatch,
            near_mismatch=near_mismatch,
            cosine=cosine,
        )
    show.audit(result, source)
    result.validate_checks_ran(",".join(fail_on or []))
    if result.found(",".join(fail_on or [])):
        raise typer.Exit(1)


@app.command()
def query(
    run: RunFolder,
    paths: Annotated[list[Path], Argument(help="Shape files, or folders of them.")],
    neighbours: Annotated[
        int, Option(min=0, max=1000, help="How many similar objects to list.")
    ] = 5,
    source: Moved = None,
    json: Json = False,
) -> None:
    """Find each new shape's twins and nearest neighbours in an audited dataset."""
    from m40clean.cli import show

    with show.progress_bars() as progress:
        lookups = m40clean.query(
            run, paths, neighbours=neighbours, source=source, progress=progress
        )
    show.query(lookups, json)
    if lookups and all(lookup.error for lookup in lookups):
        raise BadInput(f"{lookups[0].name}: {lookups[0].error}")


@app.command()
def evaluate(
    file: Annotated[
        Path, Argument(help="Ids to drop, pairs, groups or ranked ids; or a run folder.")
    ],
    truth: Annotated[
        Path | None, Option(metavar="FILE", help="True pairs; by default the released labels.")
    ] = None,
    audit: Annotated[
        Path | None, Option(metavar="RUN", help="Match bare ids through this audit's groups.")
    ] = None,
    scope: Annotated[Path | None, Option(metavar="FILE", help="The only ids that count.")] = None,
    column: Annotated[str | None, Option(help="The score or the check to rank by.")] = None,
    same_only: Annotated[bool, Option("--same-only", help="Leave out 'near' pairs.")] = False,
    json: Json = False,
) -> None:
    """Score any method's output against ModelNet40's released labels, or a pair truth."""
    from m40clean.cli import show

    result = m40clean.evaluate(
        file, truth, audit=audit, scope=scope, column=column, same_only=same_only
    )
    show.evaluation(result, json)


@app.command()
def review(
    run: RunFolder,
    port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 8501,
    source: Moved = None,
    annotator: Annotated[str | None, Option(help="Your name; by default your login.")] = None,
) -> None:
    """Decide the findings of an audit in the browser."""
    m40clean.review(run, port, source=source, annotator=annotator)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path | None, Option(metavar="FILE", help="By default RUN/reviewed.csv.")] = None,
    drop: Annotated[
        str,
        Option(metavar="exact|same|near", help="Drop every object that is so related to a keeper."),
    ] = "exact",
    force: Annotated[
        bool, Option("--force", help="Replace an export that was edited since.")
    ] = False,
) -> None:
    """Write the manifest of the automatic drops and the reviewed decisions."""
    from m40clean.cli import show

    show.export(m40clean.export(run, out, drop=drop, force=force))


register(app)
