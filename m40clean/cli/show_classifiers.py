"""The classifiers' tables on a terminal."""

import shlex
import sys
from typing import TYPE_CHECKING, Any

from m40clean.cli.show import print_json, say, table
from m40clean.training.experiments import EXPERIMENTS
from m40clean.training.protocols import PROTOCOLS

if TYPE_CHECKING:
    from m40clean.jobs.list_models import Model
    from m40clean.jobs.reproduce import Forecast
    from m40clean.jobs.train import Trained

_MARK = "* Chosen with the test set's labels, so it overstates the accuracy on new data."
_FACTORS = ["sampling", "augmentation", "loss", "selection", "vote", "optimiser", "epochs"]
_CONFUSIONS = 3


def models(listed: list["Model"], as_json: bool) -> None:
    if as_json:
        print_json([model._asdict() for model in listed])
        return
    table(
        ["network", "", "parameters", "embedding", "bundled weights"],
        ([*model[:4], model.weights or "none yet"] for model in listed),
    )
    table(
        ["protocol", *_FACTORS],
        (
            [name + _star(p.uses_test_labels), *(getattr(p, factor) for factor in _FACTORS)]
            for name, p in PROTOCOLS.items()
        ),
    )
    say(_MARK)
    table(["experiment", ""], ([name, e.about] for name, e in EXPERIMENTS.items()))


def trained(result: "Trained") -> None:
    card, test = result.card, result.test
    say(f"{card.network}: {card.history}; seed {card.seed}; kept epoch {card.epoch}.")
    if test:
        star = _star(test["uses_test_labels"])
        say(
            f"Test accuracy {test['accuracy']:.2%}{star}, class accuracy "
            f"{test['class_accuracy']:.2%}{star}, on {test['objects']:,} objects.",
            *[_MARK] * len(star),
        )
    say(
        f"Wrote {result.weights}; epochs.csv beside it has the course of the training.",
        f"  m40clean score SOURCE --model {shlex.quote(str(result.folder))}",
    )


def scores(board: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(board)
        return
    rows, versions = board["models"], list(board["versions"])

    def figure(model: dict[str, Any], version: str, key: str) -> str | None:
        found, star = model["versions"].get(version, {}).get(key), _star(model["uses_test_labels"])
        if found and "objects" in found:
            share = found["accuracy"]
            return f"{_spread(share, 100) + star if share else '-'} of {found['objects']:,}"
        return found and _spread(found, 100) + star

    header = [f"{version} ({count:,})" for version, count in board["versions"].items()]
    for key in ("accuracy", "class_accuracy", "leaked", "unleaked"):
        cells = [[m["name"], *(figure(m, version, key) for version in versions)] for m in rows]
        if any(any(row[1:]) for row in cells):
            table([f"{key.replace('_', ' ')}, %", *header], cells)
    changes: dict[tuple[str, ...], dict[str, str]] = {}
    gaps: dict[tuple[str, ...], dict[str, str]] = {}
    for d in board["differences"]:
        (first, before), (second, after) = d["from"].values(), d["to"].values()
        margin = 100 * (d["high"] - d["difference"])
        text = f"{100 * d['difference']:+.2f} ±{margin:.2f}{_star(d['uses_test_labels'])}"
        if first == second:
            changes.setdefault((first,), {})[f"{before} to {after}"] = text
        else:
            gaps.setdefault((second, first), {})[after] = text
    for title, lines in (("change, 95% interval", changes), ("gap, 95% interval", gaps)):
        if lines:
            columns = list(dict.fromkeys(column for line in lines.values() for column in line))
            table(
                [title, *columns],
                ([" minus ".join(names), *map(line.get, columns)] for names, line in lines.items()),
            )
    for model in rows:
        say(f"{model['name']}: {model['history']}.", *_confusions(model))
        if model["misfit"]:
            say(f"  Its scores mislead; {model['misfit']}.")
    say(*(f"{name}: is not scored: {why}." for name, why in board["not_scored"].items()))
    say(*(f"Note: {note}" for note in board["notes"]))
    if any(len(model["seeds"]) > 1 for model in rows):
        say("After an accuracy, ± is the standard deviation over seeds.")
    if any(model["uses_test_labels"] for model in rows):
        say(_MARK)


def forecast(expected: "Forecast") -> None:
    amount, unit = expected.seconds, "seconds"
    for larger, size in (("minutes", 60), ("hours", 60), ("days", 24)):
        if amount < 2 * size:
            break
        amount, unit = amount / size, larger
    sys.stderr.write(
        f"Trainings: {expected.trainings}, of which {expected.finished} are done. "
        f"Expected time on {expected.device}: about {amount:,.0f} {unit}. "
        "--epochs, --seeds and --network shorten it.\n"
    )


def reproduction(result: dict[str, Any], as_json: bool) -> None:
    cells = result["cells"]
    if as_json:
        print_json(result)
    elif cells:
        say(f"{result['about']}. Seeds: {result['seeds']}.")
        table(
            ["setting", "network", "ours", "paper"],
            (
                [
                    cell["setting"],
                    cell["network"],
                    _spread(cell, 1) + (star := _star(cell["uses_test_labels"])),
                    cell["paper"] + star if cell["paper"] else None,
                ]
                for cell in cells
            ),
        )
        if changes := ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in result["changes"].items()):
            say(f"Unlike the paper: {changes}.")
        say(*filter(None, [result["note"], _MARK * any(c["uses_test_labels"] for c in cells)]))


def _confusions(model: dict[str, Any]) -> list[str]:
    version, figures = list(model["versions"].items())[-1]
    mistakes = [
        (-count, truth, predicted or "another class")
        for truth, counts in figures["confusion"].items()
        for predicted, count in counts.items()
        if predicted != truth
    ]
    worst = [f"{truth} as {other} ({-n})" for n, truth, other in sorted(mistakes)[:_CONFUSIONS]]
    return [f"  Most confused on {version}: {', '.join(worst)}."] if worst else []


def _spread(figure: dict[str, Any], factor: float) -> str:
    deviation = "" if figure["deviation"] is None else f"±{factor * figure['deviation']:.2f}"
    return f"{factor * figure['mean']:.2f}{deviation}"


def _star(marked: bool) -> str:
    return "*" if marked else ""
