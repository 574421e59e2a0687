"""Which of some related objects stays, and which are dropped for it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from m40clean.datasets.base import TEST, TRAIN, VALIDATION, Item
from m40clean.manifest import DROP, EXACT, LEVELS, Edit

_SPLIT_PRIORITY = (TEST, VALIDATION, TRAIN, "")


class ShapeSize(NamedTuple):
    """A mesh has `faces` and no `points`; a cloud has `points` only."""

    faces: int = 0
    points: int = 0


type KeeperKey = Callable[[Item], tuple[int, int, int, str]]
type Link = tuple[Item, Item, str]
"""Two objects, and the closest of `LEVELS` that holds between them."""


class Drop(NamedTuple):
    item: Item
    keeper: Item
    level: str

    def build_edit(self, reason: str, checksums: Mapping[str, str]) -> Edit:
        """Return the manifest row, with the facts that the drop rests on."""
        item, keeper = self.item, self.keeper
        conditions = checksums[item.id], checksums[keeper.id], self.level, item.split, item.label
        return Edit(item.id, DROP, keeper.id, reason, *conditions, keeper.label)


def make_keeper_key(sizes: Mapping[str, ShapeSize]) -> KeeperKey:
    """Return a sort key that puts first the latest split, then the richest shape, then the id."""

    def compute_key(item: Item) -> tuple[int, int, int, str]:
        size = sizes.get(item.id, ShapeSize())
        return _SPLIT_PRIORITY.index(item.split), -size.faces, -size.points, item.id

    return compute_key


def is_lossless_drop(item: Item, keeper: Item) -> bool:
    """Return whether an exact copy of `keeper` may go without review."""
    return item.split not in (VALIDATION, TEST) and item.label == keeper.label


def choose_drops(
    links: Iterable[Link],
    level: str,
    keeper_key: KeeperKey,
    can_drop: Callable[[Item, Item], bool] = lambda item, keeper: True,
) -> list[Drop]:
    """Drop each object that is directly related to an earlier one that stays.

    Args:
        links: The related pairs.
        level: The loosest of `LEVELS` that counts. `exact` gives the automatic drops.
        keeper_key: The order in which objects stay.
        can_drop: Whether an object may be dropped for a keeper.

    Returns:
        The drops, sorted by id. No keeper is dropped, and none is linked only through a chain.
    """
    partners: dict[Item, dict[Item, str]] = {}
    for first, second, link_level in links:
        if LEVELS.index(link_level) <= LEVELS.index(level):
            partners.setdefault(first, {})[second] = link_level
            partners.setdefault(second, {})[first] = link_level
    keepers, drops = set[Item](), []
    for item in sorted(partners, key=keeper_key):
        options = [
            Drop(item, keeper, link_level)
            for keeper, link_level in partners[item].items()
            if keeper in keepers
            and can_drop(item, keeper)
            and (level != EXACT or is_lossless_drop(item, keeper))
        ]
        if options:
            drops.append(min(options, key=lambda d: (LEVELS.index(d.level), keeper_key(d.keeper))))
        else:
            keepers.add(item)
    return sorted(drops)
