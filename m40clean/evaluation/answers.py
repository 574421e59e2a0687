"""Reading what a method answered: ids to drop, pairs, groups or a ranking."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from m40clean.errors import BadInput
from m40clean.evaluation.links import Link, Links
from m40clean.groups import connected
from m40clean.tables import NoHeader, Table, read_lines, read_table

IDS, PAIRS, GROUPS, RANKING = "ids", "pairs", "groups", "ranking"
_ALIASES = {
    "obj_id": "id",
    "object_id": "id",
    "id_a": "a",
    "id_b": "b",
    "id1": "a",
    "id2": "b",
    "cluster": "group",
}
_RELATIONS = ("same", "near", "different")
_NO_GROUP = ("", "-1", "-1.0")  # pandas writes floats once a cell is empty.
_NOT_SCORES = ("", "id", "label", "split", "reason", "class", "new_label", "checksum")


@dataclass(frozen=True)
class Answer:
    kind: str
    ids: set[str] = field(default_factory=set)
    """Those to drop."""
    pairs: dict[Link, str] = field(default_factory=dict)
    """The relation of each pair, its smaller id first."""
    groups: list[list[str]] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    """Higher is worse."""

    def mentioned(self) -> set[str]:
        return self.ids.union(self.scores, *self.pairs, *self.groups)

    def links(self, relations: tuple[str, ...]) -> Links:
        pairs = (pair for pair, relation in self.pairs.items() if relation in relations)
        return Links(pairs, self.groups)

    def components(self, relations: tuple[str, ...]) -> list[list[str]]:
        return self.groups or connected(sorted(self.links(relations).pairs))


def read_answer(path: Path, column: str | None = None) -> Answer:
    """The kind of answer follows from the columns. `column` picks a score, or a check's rows."""
    try:
        table = read_table(path, ["a", "b"], ["id"], aliases=_ALIASES)
    except NoHeader:
        lines = read_lines(path)
        if not lines or any(separator in line for line in lines for separator in ",;\t"):
            raise
        return Answer(IDS, ids=set(lines))
    columns = table.columns
    rows, has_pairs = list(table.records()), {"a", "b"} <= set(columns)
    for place, row in rows:
        for name in ("a", "b") if has_pairs else ("id",):
            if not row[name]:
                raise BadInput(f"{place}: the cell under '{name}' is empty")
    if has_pairs:
        return Answer(PAIRS, pairs=_pairs(table))
    if "check" in columns and "score" in columns:
        checks = sorted({row["check"] for _, row in rows})
        if column not in checks and (column or len(checks) > 1):
            raise BadInput(f"{path}: choose one of its checks with --column: {', '.join(checks)}")
        rows, column = [(p, row) for p, row in rows if column in (None, row["check"])], "score"
    elif column is None and "group" in columns:
        groups: dict[str, list[str]] = {}
        for _, row in rows:
            if row["group"] not in _NO_GROUP:
                groups.setdefault(row["group"], []).append(row["id"])
        links = ((group[0], member) for group in groups.values() for member in group)
        return Answer(GROUPS, groups=[group for group in connected(links) if len(group) > 1])
    elif column is None and "action" in columns:
        return Answer(IDS, ids={row["id"] for _, row in rows if row["action"].lower() == "drop"})
    column = column or next((name for name in ("score", "rank") if name in columns), None)
    others = [name for name in columns if name not in _NOT_SCORES]
    if column is None and not others:
        return Answer(IDS, ids={row["id"] for _, row in rows})
    if column not in columns:
        raise BadInput(
            f"{path}: name the column to rank by with --column, one of: {', '.join(others)}. "
            "A list of ids to drop has only the column 'id'"
        )
    scores: dict[str, float] = {}
    for place, row in rows:
        if row[column]:
            score = _number(place, row[column]) * (-1 if column == "rank" else 1)
            scores[row["id"]] = max(score, scores.get(row["id"], -math.inf))
    return Answer(RANKING, scores=scores)


def _pairs(table: Table) -> dict[Link, str]:
    pairs = {}
    for place, row in table.records():
        relation = row.get("relation", "same").lower()
        if relation not in _RELATIONS:
            raise BadInput(
                f"{place}: the relation '{relation}' is not one of {', '.join(_RELATIONS)}"
            )
        if row["a"] != row["b"]:
            pairs[min(row["a"], row["b"]), max(row["a"], row["b"])] = relation
    return pairs


def _number(place: str, text: str) -> float:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise BadInput(f"{place}: '{text}' is not a number")
    return number
