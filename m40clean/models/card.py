"""What a weights file says about itself, in the metadata of its safetensors header."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from m40clean import __version__
from m40clean.datasets.modelnet import class_names
from m40clean.errors import BadInput
from m40clean.models.registry import NETWORKS

FORMAT = 1
POINT_COUNTS = range(32, 8193)
IMAGE_SIZES = range(16, 1025)
SAMPLINGS = ("fixed", "resampled", "random")
_KEY = "m40clean"


class Images(NamedTuple):
    """How SimpleView's depth images are made."""

    size: int = 128
    mean: float = 0.0
    variance: float = 1.0
    crop: float = 0.0
    """In training, each edge moves by up to this share of the side."""


@dataclass(frozen=True)
class Card:
    network: str
    classes: list[str]
    """The name of each logit."""
    points: int = 1024
    sampling: str = "fixed"
    centred: bool = False
    """Whether even clouds that lie in the unit sphere are centred and scaled again."""
    up: str = "y"
    images: Images = Images()  # noqa: RUF009
    protocol: dict[str, Any] = field(default_factory=dict)
    """Empty if unknown."""
    data: dict[str, Any] = field(default_factory=dict)
    """The `name`, `version`, `objects` and `sha256` of the training set."""
    seed: int | None = None
    epoch: int | None = None
    """How many epochs these weights had seen."""

    @property
    def selected_on_test(self) -> bool:
        return self.protocol.get("selection") == "best-test"

    @property
    def history(self) -> str:
        """How the weights were trained, in a few words."""
        if not self.protocol:
            return "training unknown"
        turns = {"quarter": ", random quarter turns", "any": ", random turns"}
        data = self.data.get("version") or f"of {self.data.get('name')}"
        return (
            f"train {data} ({self.data.get('objects')} objects), "
            f"{self.protocol.get('name')} protocol, "
            f"{self.protocol.get('epochs')} epochs{turns.get(self.protocol.get('turns', ''), '')}"
        )

    def metadata(self) -> dict[str, str]:
        card = asdict(self) | {"images": self.images._asdict()}
        return {_KEY: json.dumps({"format": FORMAT, "m40clean": __version__, "card": card})}


def read_card(path: Path) -> Card:
    try:
        with safe_open(path, "np") as file:
            text, names = (file.metadata() or {}).get(_KEY), file.keys()
            shapes = {name: file.get_slice(name).get_shape() for name in names}
    except (SafetensorError, OSError) as error:
        raise BadInput(f"{path}: is not a safetensors file ({error})") from None
    if text is None:
        return _guessed(path, shapes)
    try:
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise BadInput(f"{path}: was written by m40clean {record['m40clean']}; upgrade to it")
        card = Card(**record["card"] | {"images": Images(**record["card"]["images"])})
        checks = {
            "network": card.network in NETWORKS,
            "classes": isinstance(card.classes, list) and set(map(type, card.classes)) == {str},
            "points": card.points in POINT_COUNTS and card.sampling in SAMPLINGS,
            "up axis": card.up == "y",
            "images": card.images.size in IMAGE_SIZES and card.images.variance > 0,
            "history": isinstance(card.protocol, dict) and isinstance(card.data, dict),
        }
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: its description is damaged ({error!r})") from None
    if wrong := [what for what, fine in checks.items() if not fine]:
        raise BadInput(f"{path}: this version of m40clean cannot use its {wrong[0]}")
    return card


def _guessed(path: Path, shapes: dict[str, list[int]]) -> Card:
    """Bare tensors are understood if they are PointNeXt-S with ModelNet40's 40 outputs."""
    name = {(32, 3): "pointnext-s", (64, 3): "pointnext-s-64"}.get(
        tuple(shapes.get("stem.weight", ()))  # type: ignore[arg-type]
    )
    if name is None or shapes.get("head.out.bias") != [len(class_names())]:
        raise BadInput(f"{path}: does not say which network it holds; 'm40clean train' files do")
    return Card(name, sorted(class_names()))
