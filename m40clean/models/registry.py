"""Every network by name, and the weights that come with the package."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from m40clean.errors import BadInput

if TYPE_CHECKING:
    from m40clean.models.card import Images
    from m40clean.models.layers import Network


class Entry(NamedTuple):
    about: str
    definition: str
    """The module in this package, and its class."""
    embedding: int
    options: Mapping[str, Any] = {}
    """Keywords for the class; a variant of another entry has some."""


def _simpleview(about: str, **options: Any) -> Entry:
    views = len(options.get("views", range(6)))
    return Entry(f"SimpleView, {about}", "simpleview.SimpleView", 128 * views, options)


NETWORKS = {
    "pointnet": Entry("PointNet", "pointnet.PointNet", 1024),
    "pointnet2": Entry("PointNet++, multi-scale", "pointnet2.PointNet2", 1024),
    "dgcnn": Entry("DGCNN", "dgcnn.DGCNN", 2048),
    "rscnn": Entry("RSCNN, single-scale", "rscnn.RSCNN", 1024),
    "simpleview": _simpleview("six views"),
    "simpleview-1-view": _simpleview("the front view", views=(1,)),
    "simpleview-3-views": _simpleview("three orthogonal views", views=(1, 2, 5)),
    "simpleview-orthographic": _simpleview("without perspective", orthographic=True),
    "simpleview-pooling": _simpleview("maximum over views", pooled=True),
    "simpleview-min-depth": _simpleview("least depth in a pixel", nearest=True),
    "pointnext-s": Entry("PointNeXt-S, width 32", "pointnext.PointNeXt", 512),
    "pointnext-s-64": Entry("PointNeXt-S, width 64", "pointnext.PointNeXt", 1024, {"width": 64}),
}
MAIN_NETWORKS = tuple(name for name, entry in NETWORKS.items() if not entry.options)

WEIGHTS = Path(__file__).parents[1] / "weights"
EMBEDDER_WEIGHTS = WEIGHTS / "pointnext-s-yaw.safetensors"


def require_network(name: str) -> Entry:
    if name not in NETWORKS:
        raise BadInput(f"the network '{name}' is not one of {', '.join(NETWORKS)}")
    return NETWORKS[name]


def new_network(name: str, classes: int, images: "Images | None" = None) -> "Network":
    """An untrained network. `images` matter only to one that looks at images."""
    entry = require_network(name)
    module, _, definition = entry.definition.partition(".")
    kind = getattr(import_module(f"m40clean.models.{module}"), definition)
    network = kind(classes, **entry.options)
    if images and hasattr(network, "images"):
        network.images = images
    return network


def bundled() -> dict[str, Path]:
    """The weights that each name stands for."""
    return {path.stem: path for path in sorted(WEIGHTS.glob("*.safetensors"))}


def find_weights(model: str, known: Mapping[str, Path]) -> Path:
    """The file that a bundled name, a path or a training's folder stands for."""
    path = known.get(model, Path(model))
    if (path / "weights.safetensors").is_file():
        return path / "weights.safetensors"
    if path.is_file():
        return path
    if model in NETWORKS:
        raise BadInput(
            f"{model}: has no bundled weights yet; make some with "
            f"'m40clean train SOURCE --network {model}' and give their file"
        )
    raise BadInput(f"{model}: is not a weights file, nor one of {', '.join(known)}")
