"""What a check is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, NamedTuple

import numpy as np

from m40clean.datasets.base import Item
from m40clean.geometry.profile import PROFILE_BLOCKS
from m40clean.manifest import SAME
from m40clean.pipeline.pairs import Pair, Twins, twins_of
from m40clean.pipeline.rows import BATCH, Rows
from m40clean.settings import Settings
from m40clean.shapes import Array
from m40clean.work import Workers

SMALLEST_CLASS = 5


class Finding(NamedTuple):
    id: str
    check: str
    score: float
    """Higher is worse."""
    split: str
    label: str
    message: str
    action: str = ""
    value: str = ""
    """The suggested edit, as in a manifest."""
    partner: str = ""
    """The other object, where the finding is about two."""


class Flag(NamedTuple):
    """The part of a finding that a check has to supply."""

    message: str
    action: str = ""
    value: str = ""
    partner: str = ""

    def on(self, item: Item, check: str, score: float) -> Finding:
        return Finding(item.id, check, float(score), item.split, item.label, *self)


@dataclass(frozen=True)
class Verdict:
    scores: dict[str, float] = field(default_factory=dict)
    """By id, flagged or not."""
    findings: list[Finding] = field(default_factory=list)
    skipped: str = ""
    """Why the data cannot support the check."""
    notes: list[str] = field(default_factory=list)
    """What holds for a whole class or dataset, and is said once."""
    details: dict[str, Any] = field(default_factory=dict)
    """Figures for the report."""


@dataclass(frozen=True)
class Evidence:
    """Every table has a row for each of `items`. Load wide columns only a batch at a time."""

    settings: Settings
    items: list[Item]
    """The usable objects, sorted by id."""
    features: Rows
    traits: Rows
    """Empty unless a check that needs them was asked for."""
    embeddings: Rows | None
    broken: dict[Item, str]
    """The other objects, with the cause."""
    pairs: list[Pair]
    groups: list[list[Item]]
    workers: Workers
    memo: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def classes(self) -> dict[str, Array]:
        """The rows of each label; those of objects without one stand under the empty name."""
        rows: dict[str, list[int]] = {}
        for at, item in enumerate(self.items):
            rows.setdefault(item.label, []).append(at)
        return {label: np.array(rows[label]) for label in sorted(rows)}

    @cached_property
    def twins(self) -> Twins:
        """The `same` partners."""
        return twins_of(pair for pair in self.pairs if pair.match.relation == SAME)

    @cached_property
    def partners(self) -> Twins:
        """The `same` and the `near` partners."""
        return twins_of(self.pairs)

    @cached_property
    def twin_leaders(self) -> Array:
        """For each row, the first row of its group of twins, which must not vouch for it."""
        rows, leaders = {item: at for at, item in enumerate(self.items)}, np.arange(len(self.items))
        for group in self.groups:
            members = [rows[item] for item in group]
            leaders[members] = min(members)
        return leaders

    @cached_property
    def geometry(self) -> Rows:
        """Float32 vectors of what shapes look like, which owe nothing to any label."""
        profiles, descriptors = self.traits.field("profile"), self.features.field("descriptor")
        noise, spreads = self.features["noise"], self.features["spreads"]
        texture = np.log(np.hstack([noise[:, :3], spreads]) + 0.01)
        raw = self.features.derived(
            lambda part: np.hstack([profiles[part], descriptors[part], texture[part]])
        )
        balance = balancer(raw, [*PROFILE_BLOCKS, descriptors.shape[1], texture.shape[1]])
        return raw.derived(lambda part: balance(raw[part]) / 3)

    def usual(self, values: Array, percent: float = 50) -> Array:
        """For each row, a percentile of its class, or of all rows if the class is too small."""
        usual = np.full(len(values), np.percentile(values, percent))
        for rows in self.classes.values():
            if len(rows) >= SMALLEST_CLASS:
                usual[rows] = np.percentile(values[rows], percent)
        return usual

    def for_classes[Result](
        self, function: Callable[[Array, Workers], Result], classes: list[Array]
    ) -> list[Result]:
        """Call `function` on each class's rows. Small ones run side by side with one worker each,
        and large ones in turn with all."""
        small = (rows for rows in classes if len(rows) <= BATCH)
        done = iter(self.workers.each(lambda rows: function(rows, Workers(1)), small))
        return [function(r, self.workers) if len(r) > BATCH else next(done) for r in classes]

    def verdict(self, check: str, scores: Array, flags: dict[int, Flag], **more: Any) -> Verdict:
        by_id = dict(zip((item.id for item in self.items), scores.tolist(), strict=True))
        findings = [flag.on(self.items[at], check, scores[at]) for at, flag in flags.items()]
        return Verdict(by_id, findings, **more)


def once[Result](function: Callable[[Evidence], Result]) -> Callable[[Evidence], Result]:
    """For work that several checks share."""

    @wraps(function)
    def remembered(evidence: Evidence) -> Result:
        if function not in evidence.memo:
            evidence.memo[function] = function(evidence)
        return evidence.memo[function]

    return remembered


def balancer(vectors: Rows, widths: list[int]) -> Callable[[Array], Array]:
    """A map that centres vectors, and gives each block of columns a mean squared length of 1."""
    count = len(vectors)
    mean = sum(batch.sum(axis=0, dtype=np.float64) for batch in vectors.batches()) / count
    variances = np.sum([np.square(batch - mean).sum(axis=0) for batch in vectors.batches()], 0)
    lengths = np.sqrt(np.add.reduceat(variances, np.cumsum([0, *widths[:-1]])) / count)
    centre, scales = np.float32(mean), np.repeat(np.maximum(lengths, 1e-3), widths).astype("f4")
    return lambda batch: (batch - centre) / scales


def rows_where(mask: Array) -> list[int]:
    return np.flatnonzero(mask).tolist()


def listed(names: list[str]) -> str:
    """A few names for a sentence."""
    more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    return ", ".join(names[:12]) + more
