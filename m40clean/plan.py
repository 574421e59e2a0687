"""From a stack of edits to the rows that are left: the only place where edits get a meaning."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from m40clean.datasets.base import Dataset, Row
from m40clean.errors import BrokenShape
from m40clean.manifest import DROP, EXACT, RELABEL, Edit
from m40clean.shapes import Array

APPLIED = "applied"


@dataclass(frozen=True)
class Plan:
    rows: list[Row]
    outcomes: list[tuple[Edit, str]]
    """Each edit, with `APPLIED` or the reason why it changed nothing."""


def make_plan(dataset: Dataset, edits: list[Edit]) -> Plan:
    _check(dataset, edits)
    drops = _drop_outcomes(edits)
    dropped = {edits[number].id for number, outcome in drops.items() if outcome == APPLIED}
    labels: dict[str, str] = {}
    linears: dict[str, Array] = {}
    outcomes = []
    for number, edit in enumerate(edits):
        outcome = drops.get(number, "the object is dropped" if edit.id in dropped else APPLIED)
        outcomes.append((edit, outcome))
        if edit.action == RELABEL:
            labels[edit.id] = edit.value
        elif edit.action != DROP and outcome == APPLIED:
            earlier = linears.get(edit.id)
            linears[edit.id] = edit.linear() if earlier is None else edit.linear() @ earlier
            try:
                dataset.read(dataset.positions[edit.id])
            except BrokenShape as error:
                raise edit.error(
                    f"cannot {edit.action} '{edit.id}', which is broken: {error}"
                ) from None
    rows = [
        Row(position, labels.get(item.id, item.label), linears.get(item.id))
        for position, item in enumerate(dataset.items)
        if item.id not in dropped
    ]
    return Plan(rows, outcomes)


def _drop_outcomes(edits: list[Edit]) -> dict[int, str]:
    """Decide the drops, by their place in `edits`, so that no group loses its last member.

    Drops without a keeper come first, wherever they stand: they are unconditional, and the
    others must know whether their keeper is left.
    """
    heirs: dict[str, str] = {}
    """For each dropped object, the copy that stands for it, if one is known."""
    outcomes = {}
    drops = [(number, edit) for number, edit in enumerate(edits) if edit.action == DROP]
    for number, edit in sorted(drops, key=lambda drop: bool(drop[1].value)):
        keeper = edit.value
        while heirs.get(keeper):
            keeper = heirs[keeper]
        if edit.id in heirs:
            outcomes[number] = "already dropped"
        elif keeper == edit.id or keeper in heirs:
            outcomes[number] = f"kept, since its keeper {edit.value} is dropped"
            if keeper in heirs:
                heirs[keeper] = edit.id
        else:
            outcomes[number], heirs[edit.id] = APPLIED, keeper
    return outcomes


def _check(dataset: Dataset, edits: list[Edit]) -> None:
    expected = []
    for edit in edits:
        _require(edit, "id", edit.id, dataset.positions)
        expected.append((dataset.positions[edit.id], edit.checksum, edit))
        if edit.action == RELABEL:
            _require(edit, "class", edit.value, dataset.classes)
        if edit.action == DROP and edit.value:
            _require(edit, "keeper", edit.value, dataset.positions)
            expected.append((dataset.positions[edit.value], edit.keeper_checksum, edit))
            if edit.drop_level:
                _validate_split_and_labels(dataset, edit)
    # In the source's order, because a compressed shard is slow to read in any other.
    for position, checksum, edit in sorted(expected):
        try:
            changed = checksum and dataset.fetch(position).checksum != checksum.lower()
        except BrokenShape:
            changed = True
        if changed:
            raise edit.error(
                f"the shape '{dataset.items[position].id}' is not the one that this edit was made "
                "for; audit the source again"
            )
    for edit in edits:
        if (
            edit.action == DROP
            and edit.value
            and edit.drop_level == EXACT
            and edit.checksum
            and edit.keeper_checksum
        ):
            _validate_attachments(dataset, edit)


def _validate_split_and_labels(dataset: Dataset, edit: Edit) -> None:
    item, keeper = (dataset.items[dataset.positions[name]] for name in (edit.id, edit.value))
    for name, field, actual, expected in (
        (item.id, "split", item.split, edit.audited_split),
        (item.id, "label", item.label, edit.audited_label),
        (keeper.id, "label", keeper.label, edit.audited_keeper_label),
    ):
        if actual != expected:
            raise edit.error(
                f"the {field} of '{name}' has changed from '{expected}' to '{actual}' since this "
                "drop was made; audit the source again"
            )


def _validate_attachments(dataset: Dataset, edit: Edit) -> None:
    """A checksum does not cover textures or side files, so objects with any are compared again."""
    item, keeper = (dataset.locate_content(dataset.positions[n])() for n in (edit.id, edit.value))
    if item.key == keeper.key or not (item.attachments or keeper.attachments):
        return
    from m40clean.pipeline.equality import compare_objects  # Spares most builds numba's start-up.

    if differences := compare_objects(item, keeper).differences:
        raise edit.error(
            f"'{edit.id}' is no longer an exact copy of '{edit.value}': they differ in "
            f"{', '.join(differences)}; audit the source again"
        )


def _require(edit: Edit, what: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        close = get_close_matches(name, list(known)[:20_000], 1, 0.8)
        hint = f"; the closest is '{close[0]}'" if close else ""
        raise edit.error(f"the source has no {what} '{name}'{hint}")
