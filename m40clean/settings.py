"""What a user can set about an audit."""

from dataclasses import dataclass

from m40clean.errors import BadInput

ABOUT = {
    "duplicates": "Objects with the same shape as another, in any pose or size.",
    "leakage": "Held-out objects with a same or near twin in an earlier split.",
    "flat": "Sheets and cut-outs in a class of solid objects.",
    "scenes": "Several separate objects in one sample.",
    "outliers": "Shapes that do not belong to their class, or to any.",
    "corrupt": "Unreadable files, stray far parts, spikes, and collapsed or repeated points.",
    "labels": "Objects that look more like another class.",
    "alignment": "Objects that are turned away from the pose that their class shares.",
    "scale": "Objects far larger or smaller than their class, as after a slip of units.",
}
"""What each check finds."""
CHECKS = tuple(ABOUT)
MOST_MISMATCH = 2
MAX_DISTANCE_FACTOR = 5
"""No point of a `same` pair is further than this many times `same_distance` from the other."""


@dataclass(frozen=True)
class Settings:
    checks: tuple[str, ...] = CHECKS
    method: str = "geometry"
    """`geometry`, or `paper` for the rules of "ModelNet40: What is left?"."""
    embedder: str = "pointnext-s"
    """A bundled name, a safetensors file, or `none`."""
    device: str = "auto"
    up: str | None = None
    """`y` or `z`; by default, the layout's convention."""
    mirror: bool = True
    """Whether a mirror image counts as a copy."""
    scale: bool = True
    """Whether a copy of another size counts."""
    same_distance: float = 0.01
    near_distance: float = 0.05
    """Limits on the exact distance to a mesh, in RMS radii."""
    same_mismatch: float = 1.0
    near_mismatch: float = 1.2
    """Limits on the mismatch of clouds, where 1 is about the most that sampling explains."""
    cosine: float = 0.01
    """The limit of the paper's rule."""

    def __post_init__(self) -> None:
        choices = [
            *(("check", check, CHECKS) for check in self.checks or [""]),
            ("method", self.method, ("geometry", "paper")),
            ("device", self.device, ("auto", "cpu", "cuda")),
            ("up axis", self.up or "y", ("y", "z")),
        ]
        for what, value, allowed in choices:
            if value not in allowed:
                raise BadInput(f"the {what} '{value}' is not one of {', '.join(allowed)}")
        limits = [
            ("distances", self.same_distance, self.near_distance, 0.07),
            ("mismatches", self.same_mismatch, self.near_mismatch, MOST_MISMATCH),
        ]
        for what, same, near, most in limits:
            if not (0 < same <= most and 0 < near <= most):
                raise BadInput(f"the {what} for same and near must be above 0 and at most {most}")
        if not 0 < self.cosine <= 0.1:
            raise BadInput("the cosine distance must be above 0 and at most 0.1")
        if self.method == "paper" and self.embedder == "none" and self.needs_pairs:
            raise BadInput("the paper's rule compares embeddings, so it needs an embedder")

    @property
    def needs_pairs(self) -> bool:
        # The last four keep an object's twins from vouching for it.
        return self._wants("duplicates", "leakage", "labels", "scenes", "outliers", "alignment")

    @property
    def needs_embeddings(self) -> bool:
        return self.embedder != "none" and self.needs_pairs

    @property
    def needs_traits(self) -> bool:
        return self._wants("scenes", "outliers", "corrupt", "labels", "alignment", "scale")

    def _wants(self, *checks: str) -> bool:
        return any(check in self.checks for check in checks)
