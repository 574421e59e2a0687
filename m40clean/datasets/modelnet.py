"""What ModelNet40 consists of, and the manifests of its cleaned versions."""

from functools import cache

from m40clean.bundled import bundled
from m40clean.datasets.base import BUILD_RECORD, TEST, TRAIN, Dataset, Item
from m40clean.errors import BadInput
from m40clean.tables import read_table

MANIFESTS = bundled("manifests")
DEFINITIONS = {
    "flower_pot": "A plant or a pot with flower petals.",
    "plant": "Leaves only, with or without a pot.",
    "vase": "An empty pot.",
    "desk": "A table made for one person to sit at.",
}
"""How "ModelNet40: What is left?" tells the classes apart that blur."""
# ModelNet10, which has the same ids, holds two fifths of the objects.
_MIN_DOWNLOADED_SHARE = 0.5


@cache
def census() -> tuple[frozenset[Item], frozenset[str]]:
    """All 12,311 objects, and the ids of the three that the HDF5 release lacks."""
    items, optional = set(), set()
    for _, row in read_table(MANIFESTS / "modelnet40.csv", ["class"]).records():
        label, train = row["class"], int(row["train"])
        for number in range(1, train + int(row["test"]) + 1):
            items.add(Item(f"{label}_{number:04}", label, TRAIN if number <= train else TEST))
        optional.update(row["absent_from_hdf5"].split())
    return frozenset(items), frozenset(optional)


@cache
def class_names() -> frozenset[str]:
    return frozenset(item.label for item in census()[0])


def resembles_modelnet40(dataset: Dataset) -> bool:
    """Return whether this is the original ModelNet40, or a download of it that lacks objects."""
    if (dataset.path / BUILD_RECORD).is_file():
        return False
    items = census()[0]
    return len(items.intersection(dataset.items)) > _MIN_DOWNLOADED_SHARE * len(items)


def require_modelnet40(dataset: Dataset, version: str) -> None:
    items, optional = census()
    foreign = sorted(set(dataset.items) - items)
    missing = sorted({item.id for item in items} - optional - dataset.positions.keys())
    if foreign:
        first = foreign[0]
        cause = (
            f"{len(foreign):,} objects are not ModelNet40's, such as '{first.id}' with label "
            f"'{first.label}' and split '{first.split}'"
        )
    elif missing:
        cause = f"{len(missing):,} of its objects are missing, such as '{missing[0]}'"
    else:
        return
    raise BadInput(
        f"{dataset.path}: version {version} needs the original ModelNet40, but {cause}. "
        "Other data is cleaned with a manifest and no version"
    )
