"""From predictions to the table of models by versions, as plain data."""

from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from m40clean.shapes import Array
from m40clean.training.ladder import Ladder
from m40clean.training.metrics import accuracies, confusion, paired_difference, spread

FORMAT = 1


class Result(NamedTuple):
    name: str
    family: str
    """Results of one family are seeds of one training, and share a row."""
    network: str
    history: str
    uses_test_labels: bool
    truths: Array
    """The name to compare for each of the dataset's classes; empty for one that is left out."""
    predicted: Array | None = None
    """A name for each of the ladder's rows; None if the model was not scored."""
    misfit: str = ""
    absent: tuple[str, ...] = ()
    """The versions that it has too few predictions for."""


def scoreboard(
    results: list[Result], ladder: Ladder, objects: int, leaked: set[int] | None
) -> dict[str, Any]:
    """`objects` is the size of the whole dataset, and `leaked` holds positions in it."""
    families: dict[str, list[Result]] = {}
    for result in results:
        if result.predicted is not None:
            families.setdefault(result.family, []).append(result)
    rows = [_row(seeds, ladder, objects, leaked) for seeds in families.values()]
    differences = []
    for model, right in rows:
        versions = list(right)
        # A manifest is applied to the source, not to the version before it in the table.
        chain = [version for version in versions if version != "cleaned"]
        steps = [*pairwise(chain), *((versions[0], last) for last in versions[len(chain) - 1 :])]
        differences += [
            _difference((model, before, right), (model, after, right))
            for before, after in dict.fromkeys(steps)
            if before != after
        ]
    for (first, first_right), (second, second_right) in combinations(rows, 2):
        differences += [
            _difference((first, version, first_right), (second, version, second_right))
            for version in first_right
            if version in second_right
        ]
    return {
        "format": FORMAT,
        "versions": {version: len(rung.places) for version, rung in ladder.rungs.items()},
        "models": [model for model, _ in rows],
        "differences": differences,
        "not_scored": {r.name: r.misfit for r in results if r.predicted is None},
    }


def _row(
    seeds: list[Result], ladder: Ladder, objects: int, leaked: set[int] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A model's figures, and for each version how often each object was right."""
    first, versions, right = seeds[0], {}, {}
    for version, rung in ladder.rungs.items():
        kept = first.truths[rung.labels] != ""
        if version in first.absent or not kept.any():
            continue
        truth, positions = first.truths[rung.labels[kept]], rung.positions[kept]
        predicted = np.stack([np.asarray(seed.predicted)[rung.places[kept]] for seed in seeds])
        runs, hits = [accuracies(run, truth) for run in predicted], predicted == truth
        figures: dict[str, Any] = {"objects": len(truth), "correct": hits.sum(1).tolist()}
        figures |= {key: spread([run[key] for run in runs]) for key in runs[0]}
        if leaked is not None:
            seen = np.isin(positions, list(leaked))
            for part, mask in (("leaked", seen), ("unleaked", ~seen)):
                accuracy = spread(hits[:, mask].mean(1).tolist()) if mask.any() else None
                figures[part] = {"objects": int(mask.sum()), "accuracy": accuracy}
        versions[version] = figures | {"confusion": confusion(predicted, truth)}
        right[version] = np.full(objects, np.nan)
        right[version][positions] = hits.mean(0)
    model = {
        "name": first.name + f" and {len(seeds) - 1} more" * (len(seeds) > 1),
        "network": first.network,
        "history": first.history,
        "seeds": [seed.name for seed in seeds],
        "uses_test_labels": first.uses_test_labels,
        "misfit": next((seed.misfit for seed in seeds if seed.misfit), ""),
        "versions": versions,
    }
    return model, right


def _difference(*sides: tuple[dict[str, Any], str, dict[str, Array]]) -> dict[str, Any]:
    before, after = ({"model": model["name"], "version": version} for model, version, _ in sides)
    marked = any(model["uses_test_labels"] for model, _, _ in sides)
    interval = paired_difference(*(right[version] for _, version, right in sides))
    return {"from": before, "to": after, **interval, "uses_test_labels": marked}
