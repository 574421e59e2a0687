"""The checks. Each module has `run(evidence) -> Verdict`, and is named in `settings.CHECKS`."""

from bisect import bisect_left
from importlib import import_module

from m40clean.checks.base import Evidence, Verdict

# The share of the first places in `oddness` that goes to each check's worst.
_ODD_SHARES = {"outliers": 0.5, "scenes": 0.4, "corrupt": 0.1}


def run_check(name: str, evidence: Evidence) -> Verdict:
    return import_module(f"{__name__}.{name}").run(evidence)


def oddness(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    """One rank from those of three checks: over 1 for what any of them flags, else below."""
    joined: dict[str, float] = {}
    for check, share in _ODD_SHARES.items():
        ordered = sorted(scores.get(check, {}).values())
        for object_id, score in scores.get(check, {}).items():
            place = (len(ordered) - bisect_left(ordered, score)) / share
            joined[object_id] = max(joined.get(object_id, 0), (score > 1) + 1 / (1 + place / 100))
    return joined
