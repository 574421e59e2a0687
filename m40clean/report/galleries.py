"""Which shapes the report shows. They are drawn together, in the source's order."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from m40clean.checks.base import Evidence, Finding, Verdict
from m40clean.datasets.base import Dataset, Item
from m40clean.errors import BrokenShape
from m40clean.manifest import ROTATE, Edit
from m40clean.pictures import BLUE, GREY, ORANGE, Colour, picture
from m40clean.shapes import Array

_CARDS, _GROUPS, _MEMBERS, _LINE_UPS, _CLASSES = 24, 30, 6, 4, 14


@dataclass
class Figure:
    item: Item
    caption: str = ""
    colour: Colour = BLUE
    linear: Array | None = None
    share: float = 0.0
    """Its size in a line-up, as a share of the largest; 0 elsewhere."""
    url: str = ""


class Group(NamedTuple):
    figures: list[Figure]
    size: int
    badges: list[str]


class Galleries:
    def __init__(self, dataset: Dataset, evidence: Evidence) -> None:
        self._dataset, self._evidence = dataset, evidence
        self._twins = evidence.twins
        self._figures: list[Figure] = []

    def groups(self) -> list[Group]:
        """The worst groups, each member laid in the pose of its keeper."""

        def badges(group: list[Item]) -> list[str]:
            labels, splits = ({getattr(i, key) for i in group} - {""} for key in ("label", "split"))
            return ["in several splits"] * (len(splits) > 1) + ["under several labels"] * (
                len(labels) > 1
            )

        shown = []
        for group in sorted(self._evidence.groups, key=lambda g: (-len(badges(g)), -len(g)))[
            :_GROUPS
        ]:
            keeper = group[0]
            # One of each label and split comes first, so that the badges can be seen to be true.
            firsts = list({(item.label, item.split): item for item in reversed(group)}.values())
            members = list(dict.fromkeys([keeper, *firsts, *group]))[:_MEMBERS]
            figures = [self._figure(keeper, "keeper")]
            for item in members[1:]:
                match = self._twins[keeper].get(item)
                if match is None or match.transform is None:
                    figures.append(self._figure(item, "", ORANGE))
                    continue
                changes = ["mirrored"] * match.mirrored + [
                    f"size x{1 / match.scale:.3g}"
                ] * match.resized
                figures.append(
                    self._figure(item, ", ".join(changes), ORANGE, match.transform[:3, :3])
                )
            shown.append(Group(figures, len(group), badges(group)))
        return shown

    def findings(self, findings: list[Finding]) -> list[tuple[Finding, list[Figure]]]:
        """The worst findings, each with its shape and what to compare that with."""
        cards = []
        for finding in sorted(findings, key=lambda f: (-f.score, f.id))[:_CARDS]:
            item = self._item(finding.id)
            figures = [] if item in self._evidence.broken else [self._figure(item, "", ORANGE)]
            if finding.action == ROTATE:
                turn = Edit(item.id, ROTATE, finding.value).linear()
                figures.append(self._figure(item, f"after {finding.value}", BLUE, turn))
            elif finding.partner:
                twin = self._item(finding.partner)
                transform = self._evidence.partners[item][twin].transform
                linear = None if transform is None else transform[:3, :3]
                figures.append(
                    self._figure(twin, f"its twin ({twin.split or twin.label})", BLUE, linear)
                )
            cards.append((finding, figures))
        return cards

    def line_ups(self, sizes: Array, verdict: Verdict) -> list[tuple[str, list[Figure]]]:
        """Rows of objects at their true relative size."""
        items, flagged = self._evidence.items, {finding.id for finding in verdict.findings}
        ordered = {
            name: rows[np.argsort(sizes[rows])]
            for name, rows in self._evidence.classes.items()
            if name
        }

        def line_up(rows: list[int]) -> list[Figure]:
            figures = []
            for row in sorted(set(rows), key=sizes.__getitem__):
                colour = ORANGE if items[row].id in flagged else GREY
                figures.append(self._figure(items[row], f"{sizes[row]:.4g}", colour))
                figures[-1].share = float(sizes[row] / sizes[rows].max())
            return figures

        largest = sorted(ordered, key=lambda name: -len(ordered[name]))[:_CLASSES]
        shown = [
            (
                "The median object of each class",
                line_up([ordered[n][len(ordered[n]) // 2] for n in largest]),
            )
        ]
        for name, _ in Counter(finding.label for finding in verdict.findings).most_common(
            _LINE_UPS
        ):
            places = np.quantile(
                np.arange(len(ordered[name])),
                [0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97],
                method="nearest",
            )
            mildest = min((f for f in verdict.findings if f.label == name), key=lambda f: f.score)
            rows = [
                *ordered[name].take(np.array(places, int)).tolist(),
                items.index(self._item(mildest.id)),
            ]
            shown.append((f"Within {name}", line_up(rows)))
        return shown

    def draw(self) -> None:
        def draw(figure: Figure) -> None:
            try:
                shape = self._dataset.read(self._dataset.positions[figure.item.id])
            except BrokenShape:
                return
            figure.url = picture(
                shape,
                str(self._evidence.settings.up),
                200,
                figure.colour,
                figure.linear,
                figure.share > 0,
            )

        self._figures.sort(key=lambda figure: self._dataset.positions[figure.item.id])
        for _ in self._evidence.workers.map("Drawing the report", draw, self._figures, batch=4):
            pass

    def _figure(
        self, item: Item, caption: str, colour: Colour = BLUE, linear: Array | None = None
    ) -> Figure:
        self._figures.append(Figure(item, caption, colour, linear))
        return self._figures[-1]

    def _item(self, object_id: str) -> Item:
        return self._dataset.items[self._dataset.positions[object_id]]
