"""Held-out objects whose shape is also in an earlier split."""

from m40clean.checks.base import Evidence, Flag, Verdict
from m40clean.checks.duplicates import describe, pair_scores
from m40clean.datasets.base import SPLITS, Item
from m40clean.manifest import NEAR, SAME


def run(evidence: Evidence) -> Verdict:
    if len({item.split for item in evidence.items} - {""}) < 2:
        return Verdict(skipped="the data has fewer than two splits")
    leaks = (
        (i, p.match) for p in evidence.pairs for i, other in (p[:2], p[1::-1]) if _leaks(other, i)
    )
    scores, findings = pair_scores(evidence.items, leaks), []
    counts = dict.fromkeys((SAME, NEAR), 0)
    for item, partners in evidence.partners.items():
        earlier = [partner for partner in partners if _leaks(partner, item)]
        if not earlier:
            continue
        closest = min(earlier, key=lambda partner: (partners[partner].relation != SAME, partner))
        counts[partners[closest].relation] += 1
        more = f" {len(earlier) - 1} more twins come before it." if len(earlier) > 1 else ""
        message = describe(partners[closest], closest) + more
        # No edit is suggested: the remedy is to drop the twin, which `duplicates` proposes.
        findings.append(Flag(message, partner=closest.id).on(item, "leakage", scores[item.id]))
    return Verdict(scores, findings, details={"counts": counts})


def _leaks(seen: Item, held_out: Item) -> bool:
    return bool(seen.split and held_out.split) and SPLITS.index(seen.split) < SPLITS.index(
        held_out.split
    )
