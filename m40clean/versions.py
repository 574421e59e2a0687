"""The cleaned versions of ModelNet40, as edits."""

from m40clean.datasets.base import TEST, TRAIN, Dataset
from m40clean.datasets.modelnet import MANIFESTS, require_modelnet40
from m40clean.errors import BadInput, BrokenShape
from m40clean.geometry.heading import quarter_turns
from m40clean.manifest import ROTATE, Edit, read_manifest
from m40clean.plan import make_plan
from m40clean.shapes import Array, y_up

VERSIONS = ("v0", "v1", "v2", "v3", "v4")
_TURNED_CLASS = "tv_stand"
_MESH_SAMPLES = 2048


def require_version(version: str) -> None:
    if version not in VERSIONS:
        raise BadInput(f"the version '{version}' is not one of {', '.join(VERSIONS)}")


def version_edits(dataset: Dataset, version: str) -> list[Edit]:
    require_modelnet40(dataset, version)
    edits = [
        edit._replace(origin=step)
        for step in VERSIONS[1 : min(VERSIONS.index(version), 3) + 1]
        for edit in read_manifest(MANIFESTS / f"{step}.csv")
    ]
    return edits + _turns(dataset, edits) if version == "v4" else edits


def _turns(dataset: Dataset, earlier: list[Edit]) -> list[Edit]:
    clouds: dict[str, dict[str, Array]] = {TRAIN: {}, TEST: {}}
    for row in make_plan(dataset, earlier).rows:
        if row.label == _TURNED_CLASS:
            item = dataset.items[row.position]
            clouds[item.split][item.id] = y_up(_cloud(dataset, row.position), dataset.up)
    train, test = (dict(sorted(clouds[split].items())) for split in (TRAIN, TEST))
    turns = quarter_turns(list(test.values()), list(train.values()))
    reason = "a quarter turn off the training objects of its class"
    return [
        Edit(object_id, ROTATE, f"{dataset.up}:{degrees}", reason, origin="v4")
        for object_id, degrees in zip(test, turns, strict=True)
        if degrees
    ]


def _cloud(dataset: Dataset, position: int) -> Array:
    try:
        shape = dataset.read(position)
        if shape.faces is None:
            return shape.points
        from m40clean.geometry.mesh import points_of  # Spares the HDF5 build numba's start-up.

        return points_of(shape, _MESH_SAMPLES)
    except BrokenShape as error:
        object_id = dataset.items[position].id
        raise BadInput(
            f"{dataset.path}: v4 needs '{object_id}', which is broken: {error}"
        ) from None
