"""Every choice of a training and its evaluation, and the combinations that papers used."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from m40clean.errors import BadInput
from m40clean.models.card import IMAGE_SIZES, POINT_COUNTS, SAMPLINGS, Images

CHOICES: dict[str, tuple[Any, ...]] = {
    "sampling": SAMPLINGS,
    "augmentation": ("scale-shift", "pointnet2", "rotate-jitter", "none"),
    "turns": ("none", "quarter", "any"),
    "loss": ("smooth", "ce"),
    "selection": ("last", "final", "best-test"),
    "vote": ("none", "rotation", "scaling"),
    "optimiser": ("adamw-cosine", "adam-plateau", "adam-steps"),
    "subset": (100, 50, 25),
}
_RATE = 0.001
_PATIENCE = 10


@dataclass(frozen=True)
class Protocol:
    name: str = "standard"
    sampling: str = "fixed"
    augmentation: str = "scale-shift"
    turns: str = "none"
    """Random turns about the up axis, on top of the augmentation."""
    loss: str = "smooth"
    selection: str = "last"
    vote: str = "none"
    optimiser: str = "adamw-cosine"
    epochs: int = 100
    subset: int = 100
    """The percentage of the training set to use."""
    points: int = 1024
    centred: bool = False
    """Centre and scale even clouds that lie in the unit sphere."""
    images: Images = Images()  # noqa: RUF009
    batch: int | None = None
    weight_decay: float | None = None
    evaluations: int | None = None
    """How often to repeat a random test. `settled` fills in these three if they are None."""

    def __post_init__(self) -> None:
        for factor, allowed in CHOICES.items():
            if (value := getattr(self, factor)) not in allowed:
                raise BadInput(
                    f"the {factor} '{value}' is not one of {', '.join(map(str, allowed))}"
                )
        for what, least in [("epochs", 1), ("batch", 2), ("evaluations", 1), ("weight_decay", 0)]:
            if (value := getattr(self, what)) is not None and not value >= least:
                raise BadInput(f"the {what} must be at least {least}, not {value}")
        for what, value, span in [
            ("number of points", self.points, POINT_COUNTS),
            ("image size", self.images.size, IMAGE_SIZES),
        ]:
            if value not in span:
                raise BadInput(f"the {what} must be from {span[0]} to {span[-1]:,}, not {value}")

    @property
    def uses_test_labels(self) -> bool:
        """Whether the score is the best of many looks at the test set, and so too high."""
        return self.selection == "best-test" or (self.vote == "scaling" and self.evaluations != 1)

    def changed(self, **changes: Any) -> "Protocol":
        """A copy with the fields that are not None replaced; `image_size` is one too."""
        changes = {key: value for key, value in changes.items() if value is not None}
        if "image_size" in changes:
            changes["images"] = self.images._replace(size=changes.pop("image_size"))
        if unknown := changes.keys() - {field.name for field in fields(self)}:
            raise BadInput(f"a protocol has no setting '{min(unknown)}'")
        # Wherever a protocol is named, its epochs and turns are stated beside it.
        if any(getattr(self, k) != changes[k] for k in changes.keys() - {"epochs", "turns"}):
            changes.setdefault("name", f"modified {self.name.removeprefix('modified ')}")
        return replace(self, **changes)

    def settled(self, network: str) -> "Protocol":
        """With the values that the papers chose by network, or by vote."""
        plateau = self.optimiser == "adam-plateau"
        decay = 1e-4 if plateau and network == "dgcnn" else 0.0
        if self.optimiser == "adamw-cosine":
            decay = 0.05
        evaluations = 10 if self.sampling == "random" else 1
        if self.vote == "scaling":
            evaluations = 300
        elif self.vote == "rotation" and network in ("pointnet2", "rscnn"):
            evaluations = 10
        is_random = self.vote != "none" or self.sampling == "random"
        return replace(
            self,
            batch=self.batch or (18 if plateau and network.startswith("simpleview") else 32),
            weight_decay=decay if self.weight_decay is None else self.weight_decay,
            evaluations=(self.evaluations or evaluations) if is_random else 1,
        )

    def learning_rate(self, losses: Sequence[float], step: int) -> float:
        """The rate after epochs with these mean training `losses`, and `step` steps in all."""
        if self.optimiser == "adam-steps":
            return _RATE * 0.7 ** (step // 20_000)
        if self.optimiser == "adamw-cosine":
            return 1e-6 + (_RATE - 1e-6) * (1 + math.cos(math.pi * len(losses) / self.epochs)) / 2
        rate, best, stalled = _RATE, math.inf, 0
        for loss in losses:
            best, stalled = (loss, 0) if loss < best * (1 - 1e-4) else (best, stalled + 1)
            if stalled > _PATIENCE:
                rate, stalled = max(rate / 2, 1e-5), 0
        return rate

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"images": self.images._asdict()}


def _revisited(name: str, **factors: Any) -> Protocol:
    """One of the eight protocols of Goyal et al., which share their optimiser."""
    return Protocol(name, optimiser="adam-plateau", epochs=1000, **factors)


_POINTNET2: dict[str, Any] = {"augmentation": "pointnet2", "loss": "ce", "selection": "final"}
_RSCNN: dict[str, Any] = {"sampling": "resampled", "loss": "ce", "selection": "best-test"}

PROTOCOLS = {
    protocol.name: protocol
    for protocol in [
        Protocol(),
        _revisited("pointnet2", **_POINTNET2),
        _revisited("pointnet2-vote", **_POINTNET2, vote="rotation"),
        _revisited("dgcnn-smooth", selection="best-test"),
        _revisited("dgcnn-ce", loss="ce", selection="best-test"),
        _revisited("dgcnn-ce-final", loss="ce", selection="final"),
        _revisited("rscnn", **_RSCNN),
        _revisited("rscnn-vote", **_RSCNN, vote="scaling"),
        _revisited("simpleview", selection="final"),
        Protocol("pointnext", selection="best-test", epochs=600),
        Protocol(
            "scanobjectnn",
            sampling="random",
            augmentation="rotate-jitter",
            loss="ce",
            optimiser="adam-steps",
            epochs=300,
            batch=20,
            centred=True,
            images=Images(mean=0.0445, variance=0.0618, crop=0.35),
        ),
    ]
}
PROTOCOLS["scanobjectnn-transfer"] = PROTOCOLS["scanobjectnn"].changed(
    name="scanobjectnn-transfer", images=Images(mean=0.0630, variance=0.0871, crop=0.35)
)


def require_protocol(protocol: str | Protocol) -> Protocol:
    if isinstance(protocol, Protocol):
        return protocol
    if protocol not in PROTOCOLS:
        raise BadInput(f"the protocol '{protocol}' is not one of {', '.join(PROTOCOLS)}")
    return PROTOCOLS[protocol]
