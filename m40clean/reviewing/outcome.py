"""From decisions and safe edits to a manifest."""

from collections import Counter
from dataclasses import dataclass

from m40clean import run_folder
from m40clean.datasets.base import Item
from m40clean.keepers import choose_drops, make_keeper_key
from m40clean.manifest import ACTIONS, DROP, EXACT, RELABEL, Edit
from m40clean.reviewing.decisions import SAME, Decision
from m40clean.reviewing.run import Run


@dataclass(frozen=True)
class Preview:
    edits: list[Edit]
    splits: dict[str, str]
    """Of each edited object."""
    automatic: int
    """How many of the edits nobody reviewed."""
    withdrawn: int
    """Safe edits that a person's decision replaced or undid."""
    conflicts: int
    outdated: int
    unproved: int
    """Automatic drops of an earlier release that are not shown to be exact copies."""

    def summary(self) -> list[str]:
        counts = Counter(
            (a, self.splits[i]) for i, a in {(edit.id, edit.action) for edit in self.edits}
        )
        changes = [
            f"{action} {count:,} {split}".strip()
            for (action, split), count in sorted(counts.items())
        ]
        by_level = [edit for edit in self.edits if edit.drop_level]
        notes = {
            "Drops that nobody reviewed": self.automatic,
            "Of those, not exact copies": sum(edit.drop_level != EXACT for edit in by_level),
            "Of those, with another label than their keeper": sum(
                edit.audited_label != edit.audited_keeper_label for edit in by_level
            ),
            "Drops of an earlier release that are left out, as not proved exact": self.unproved,
            "Safe edits that a decision overrides": self.withdrawn,
            "Unsettled conflicts, which change nothing": self.conflicts,
            "Decisions left out because their shape has changed or gone": self.outdated,
        }
        return [
            f"Changes: {', '.join(changes) or 'none'}.",
            *(f"{k}: {n:,}." for k, n in notes.items() if n),
        ]


def preview(run: Run, level: str = EXACT) -> Preview:
    """Return the decided edits, and the drops at `level` that no decision stands against."""
    known, reviewed = run.consensus(), {}
    for subject in known.answers:
        if decision := known.verdict(subject):
            names = [n for n, d in known.answers[subject].items() if d == decision]
            how = "settled" if subject in known.settled else f"decided by {', '.join(names)}"
            for edit in _edits(run, decision, f"{decision.queue}: {how}"):
                reviewed[edit[:3]] = edit
    labels = {edit.id: edit.value for edit in reviewed.values() if edit.action == RELABEL}
    pairs = [subject for subject in known.answers if len(subject[1]) == 2]
    judged = {frozenset(ids) for _, ids in pairs}
    keepers = {verdict.value for subject in pairs if (verdict := known.verdict(subject))}

    def stands(edit: Edit) -> bool:
        # A safe drop rests on the two having one label, and on nobody having judged the pair.
        pair = frozenset((edit.id, edit.value))
        one_label = len({labels.get(i, run.items[i].label) for i in pair}) == 1
        return one_label and pair not in judged and edit.id not in keepers

    safe = [edit for edit in run.safe_edits if stands(edit)]
    unreviewed = safe
    if level != EXACT:
        dropped = {edit.id for edit in reviewed.values() if edit.action == DROP}
        # Whatever a person has answered about stays, unless it is an exact copy.
        answered = {i for _, ids in known.answers for i in ids} - {edit.id for edit in safe}
        unreviewed = _drop_by_level(run, level, dropped, answered, judged)
    edits = [*sorted(reviewed.values(), key=lambda edit: edit.id), *unreviewed]
    splits = {edit.id: run.items[edit.id].split for edit in edits}
    return Preview(
        edits,
        splits,
        len(unreviewed),
        len(run.safe_edits) - len(safe),
        len(known.conflicts()),
        known.outdated,
        len(run.manifest_edits) - len(run.safe_edits),
    )


def _drop_by_level(
    run: Run, level: str, dropped: set[str], protected: set[str], judged: set[frozenset[str]]
) -> list[Edit]:
    links = [
        (run.items[a], run.items[b], EXACT if pair.get("exact") == "true" else pair["relation"])
        for (a, b), pair in run.pairs.items()
        if a not in dropped and b not in dropped and frozenset((a, b)) not in judged
    ]

    def can_drop(item: Item, keeper: Item) -> bool:
        return item.id not in protected

    keeper_key = make_keeper_key(run_folder.read_shape_sizes(run.folder))
    return [
        drop.build_edit(f"--drop {level}: {drop.level} copy of {drop.keeper.id}", run.checksums)
        for drop in choose_drops(links, level, keeper_key, can_drop)
    ]


def _edits(run: Run, decision: Decision, reason: str) -> list[Edit]:
    ids, answer, value = decision.ids, decision.answer, decision.value
    if answer == SAME and value in run.items:
        return [
            Edit(i, DROP, value, reason, run.checksums[i], run.checksums[value])
            for i in ids
            if i != value
        ]
    if answer not in ACTIONS or (answer == RELABEL and value == run.items[ids[0]].label):
        return []
    return [Edit(ids[0], answer, value, reason, run.checksums[ids[0]])]
