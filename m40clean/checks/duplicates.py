"""Objects with the same shape as another."""

from collections.abc import Iterable

import numpy as np

from m40clean.checks.base import Evidence, Flag, Verdict
from m40clean.datasets.base import Item
from m40clean.manifest import DROP, EXACT, NEAR, SAME
from m40clean.pipeline import judge
from m40clean.pipeline.judge import Match


def run(evidence: Evidence) -> Verdict:
    if len(evidence.items) < 2:
        return Verdict(skipped="there are fewer than two usable shapes")
    scores = pair_scores(evidence.items, ((i, p.match) for p in evidence.pairs for i in p[:2]))
    twins, findings = evidence.twins, []
    for keeper, *others in evidence.groups:
        for item in [keeper, *others]:
            rival = min(
                (t for t in twins[item] if t.label and item.label not in ("", t.label)),
                default=None,
            )
            # The keeper has no row of its own, so dropping what is flagged leaves a copy.
            if item == keeper and not rival:
                continue
            partner = rival or (keeper if keeper in twins[item] else min(twins[item]))
            message = describe(twins[item][partner], partner)
            if rival:
                message += f" The same shape has two labels: {item.label} and {rival.label}."
            elif partner != keeper:
                message += f" It is only linked to its group's keeper, {keeper.id}, through others."
            edit = (DROP, keeper.id) if keeper in twins[item] else ("", "")
            findings.append(
                Flag(message, *edit, partner.id).on(item, "duplicates", scores[item.id])
            )
    return Verdict(scores, findings)


def pair_scores(items: list[Item], matches: Iterable[tuple[Item, Match]]) -> dict[str, float]:
    """By each object's closest match: 2 to 3 for `same`, 1 to 2 for `near`, else 0."""
    scores = dict.fromkeys((item.id for item in items), 0.0)
    for item, match in matches:
        gap = {judge.SAMPLES: np.exp(match.mismatch - 1), judge.EMBEDDING: match.cosine / 0.01}
        score = (
            1 + (match.relation == SAME) + 1 / (1 + gap.get(match.evidence, match.distance / 0.01))
        )
        scores[item.id] = max(scores[item.id], float(score))
    return scores


def describe(match: Match, partner: Item) -> str:
    """One sentence on an object, given the match from its partner onto it."""
    name = f"{partner.id} ({partner.split})" if partner.split else partner.id
    if match.evidence == judge.EMBEDDING:
        return f"Close to {name} in embedding: cosine distance {match.cosine:.4f}, not verified."
    changes = [
        ", mirrored" * match.mirrored,
        f", at {match.scale:.3g} times the size" * match.resized,
    ]
    if match.evidence == judge.IDENTICAL:
        proof = "the stored shapes are identical"
    elif match.exact or match.difference:
        proof = "the shapes differ only by pose and rounding"
    elif match.evidence == judge.SURFACE:
        proof = (
            f"99% of the surfaces agree within {match.distance:.2%} of the radius, "
            f"and all within {match.max_distance:.2%}"
        )
    elif match.relation == SAME and match.evidence == judge.MIXED:
        proof = f"the cloud covers the mesh, within {match.distance:.2%} of the radius"
    elif match.relation == SAME:
        proof = f"they differ no more than two samplings (mismatch {match.mismatch:.2f})"
    elif match.max_distance > 0:
        proof = f"at full density they are up to {match.max_distance:.2%} of the radius apart"
    else:
        proof = f"they differ little more than two samplings (mismatch {match.mismatch:.2f})"
    relation = {EXACT: "Exact copy of", SAME: "Same shape as", NEAR: "Nearly the shape of"}
    difference = f" Not an exact copy because of: {match.difference}." if match.difference else ""
    return f"{relation[match.level]} {name}{''.join(changes)}: {proof}.{difference}"
