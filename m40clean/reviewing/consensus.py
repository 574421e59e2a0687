"""What the annotators' decisions come to: verdicts, conflicts, and their agreement."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from m40clean.reviewing.decisions import FLAG, UNSURE, Decision, Step, Subject


@dataclass
class Consensus:
    answers: dict[Subject, dict[str, Decision]] = field(default_factory=dict)
    """Each annotator's last answer."""
    settled: dict[Subject, Decision] = field(default_factory=dict)
    flags: dict[Subject, None] = field(default_factory=dict)
    """In the order in which they were raised."""
    outdated: int = 0
    """How many decisions are about shapes that have since changed or gone."""

    def verdict(self, subject: Subject) -> Decision | None:
        """None while nobody is sure, or the annotators disagree."""
        sure = self._sure(subject)
        return self.settled.get(subject) or (sure.pop() if len(sure) == 1 else None)

    def conflicts(self) -> list[Subject]:
        return [s for s in self.answers if s not in self.settled and len(self._sure(s)) > 1]

    def agreement(self) -> dict[str, tuple[int, float | None]]:
        """Per queue: the subjects that several were sure of, and Krippendorff's alpha on those."""
        units: dict[str, list[list[str]]] = {}
        for (queue, _), answers in self.answers.items():
            # Which twin stays is a matter of taste; that they are twins is the judgement.
            marks = [
                d.answer + d.value * (len(d.ids) == 1)
                for d in answers.values()
                if d.answer != UNSURE
            ]
            if len(marks) > 1:
                units.setdefault(queue, []).append(marks)
        return {queue: (len(marks), nominal_alpha(marks)) for queue, marks in units.items()}

    def _sure(self, subject: Subject) -> set[Decision]:
        return {d for d in self.answers.get(subject, {}).values() if d.answer != UNSURE}


def consensus(steps: Iterable[Step], checksums: Mapping[str, str]) -> Consensus:
    result = Consensus()
    for step in steps:
        for decision in step.decisions:
            if tuple(map(checksums.get, decision.ids)) != decision.checksums:
                result.outdated += 1
            elif decision.answer == FLAG:
                result.flags[decision.subject] = None
            elif step.settles:
                result.settled[decision.subject] = decision
            else:
                result.answers.setdefault(decision.subject, {})[step.annotator] = decision
    return result


def nominal_alpha(units: list[list[str]]) -> float | None:
    """Each unit has two or more marks. None if all marks are alike, so chance is unknown."""

    def unlike_pairs(marks: list[str]) -> int:
        return len(marks) ** 2 - sum(count**2 for count in Counter(marks).values())

    pooled = [mark for unit in units for mark in unit]
    observed = sum(unlike_pairs(unit) / (len(unit) - 1) for unit in units)
    return 1 - observed * (len(pooled) - 1) / unlike_pairs(pooled) if unlike_pairs(pooled) else None
