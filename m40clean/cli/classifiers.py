"""The commands that list, train and score classifiers."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import m40clean
from m40clean.cli.options import Data, Json, Up


def _choice(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


Device = Annotated[str, _choice("auto|cpu|cuda", "Where to run.")]
Precision = Annotated[str, _choice("auto|float32|bfloat16", "'auto' is the faster one here.")]
Eager = Annotated[bool, Option("--eager", help="On CUDA, do not compile the training step.")]
Epochs = Annotated[int | None, Option(help="By default the protocol's.")]
Points = Annotated[int | None, Option(help="Points per cloud; by default 1,024.")]
ImageSize = Annotated[int | None, Option(help="SimpleView's pixels per side; by default 128.")]
Evaluations = Annotated[int | None, Option(help="Repeats of a test that has random draws.")]
PerClass = Annotated[int | None, Option(help="For a trial: only so many objects per class.")]


def register(app: typer.Typer) -> None:
    for command in (models, train, score, reproduce):
        app.command()(command)


def models(json: Json = False) -> None:
    """List the networks with their bundled weights, the protocols, and the experiments."""
    from m40clean.cli import show_classifiers

    show_classifiers.models(m40clean.list_models(), json)


def train(
    source: Data,
    network: Annotated[str, _choice("NAME", "See 'm40clean models'.")] = "pointnext-s",
    protocol: Annotated[str, _choice("NAME", "See 'm40clean models'.")] = "standard",
    out: Annotated[
        Path | None, _choice("DIR", "By default a folder in runs/ that only this training gets.")
    ] = None,
    version: Annotated[str | None, _choice("v0..v4", "A version of ModelNet40.")] = None,
    manifest: Annotated[
        list[Path] | None, _choice("FILE", "Edits to apply after the version. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(help="Sets the start and every random draw.")] = 0,
    epochs: Epochs = None,
    sampling: Annotated[str | None, _choice("fixed|resampled|random", "Which points.")] = None,
    augmentation: Annotated[
        str | None, _choice("scale-shift|pointnet2|rotate-jitter|none", "How they are changed.")
    ] = None,
    turns: Annotated[str | None, _choice("none|quarter|any", "Random turns about up.")] = None,
    loss: Annotated[str | None, _choice("smooth|ce", "Smoothed or plain cross-entropy.")] = None,
    selection: Annotated[
        str | None, _choice("last|final|best-test", "The epoch; 'final' asks a validation set.")
    ] = None,
    vote: Annotated[str | None, _choice("none|rotation|scaling", "Passes in the test.")] = None,
    optimiser: Annotated[
        str | None, _choice("adamw-cosine|adam-plateau|adam-steps", "With its schedule.")
    ] = None,
    subset: Annotated[int | None, _choice("100|50|25", "Percent of the training set.")] = None,
    batch: Annotated[int | None, Option(help="By default the protocol's.")] = None,
    points: Points = None,
    image_size: ImageSize = None,
    evaluations: Evaluations = None,
    per_class: PerClass = None,
    up: Up = None,
    device: Device = "auto",
    precision: Precision = "auto",
    eager: Eager = False,
) -> None:
    """Train a classifier. The same command resumes a training that was stopped."""
    from m40clean.cli import show, show_classifiers

    with show.progress_bars() as progress:
        result = m40clean.train(
            source,
            network,
            protocol,
            out,
            version=version,
            manifests=manifest or (),
            seed=seed,
            up=up,
            per_class=per_class,
            device=device,
            precision=precision,
            eager=eager,
            progress=progress,
            epochs=epochs,
            sampling=sampling,
            augmentation=augmentation,
            turns=turns,
            loss=loss,
            selection=selection,
            vote=vote,
            optimiser=optimiser,
            subset=subset,
            batch=batch,
            points=points,
            image_size=image_size,
            evaluations=evaluations,
        )
    show_classifiers.trained(result)


def score(
    source: Data,
    model: Annotated[
        list[str] | None, _choice("NAME|FILE", "Weights; by default the bundled ones. Repeatable.")
    ] = None,
    predictions: Annotated[
        list[Path] | None, _choice("FILE", "A CSV of id,class from any model. Repeatable.")
    ] = None,
    manifest: Annotated[
        list[Path] | None, _choice("FILE", "Also score the source with these edits. Repeatable.")
    ] = None,
    audit: Annotated[Path | None, _choice("RUN", "Split by this audit's leaked objects.")] = None,
    confusion: Annotated[Path | None, _choice("FILE", "Write the confusions as CSV.")] = None,
    force: Annotated[
        bool, Option("--force", help="Score weights that do not fit the data's frame.")
    ] = False,
    up: Up = None,
    device: Device = "auto",
    precision: Precision = "float32",
    json: Json = False,
) -> None:
    """Score models on test v0 to v4 of ModelNet40, or on any dataset's test split."""
    from m40clean.cli import show, show_classifiers

    with show.progress_bars() as progress:
        board = m40clean.score(
            source,
            model or (),
            predictions=predictions or (),
            manifests=manifest or (),
            audit=audit,
            confusion=confusion,
            up=up,
            force=force,
            device=device,
            precision=precision,
            progress=progress,
        )
    show_classifiers.scores(board, json)


def reproduce(
    name: Annotated[str, Argument(help="ladder, rotation, probe, table2..table7 or data-size.")],
    source: Annotated[
        Path | None, Argument(help="The original ModelNet40. Without it, it is downloaded.")
    ] = None,
    out: Annotated[Path, _choice("DIR", "Experiments share the trainings here.")] = Path(
        "runs/reproduce"
    ),
    scanobjectnn: Annotated[Path | None, _choice("DIR", "Its h5_files, for table6.")] = None,
    epochs: Epochs = None,
    seeds: Annotated[int | None, Option(help="By default as many as the paper used.")] = None,
    network: Annotated[list[str] | None, _choice("NAME", "Only this one. Repeatable.")] = None,
    evaluations: Evaluations = None,
    points: Points = None,
    image_size: ImageSize = None,
    per_class: PerClass = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only state the expected time.")] = False,
    up: Up = None,
    device: Device = "auto",
    precision: Precision = "auto",
    eager: Eager = False,
    json: Json = False,
) -> None:
    """Run an experiment of the papers, and print our figures beside theirs. It resumes."""
    from m40clean.cli import show, show_classifiers

    with show.progress_bars() as progress:
        table = m40clean.reproduce(
            name,
            source,
            out,
            scanobjectnn=scanobjectnn,
            seeds=seeds,
            networks=network or (),
            per_class=per_class,
            up=up,
            device=device,
            precision=precision,
            eager=eager,
            dry_run=dry_run,
            announce=show_classifiers.forecast,
            progress=progress,
            epochs=epochs,
            evaluations=evaluations,
            points=points,
            image_size=image_size,
        )
    show_classifiers.reproduction(table, json)
