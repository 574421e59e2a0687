import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from m40clean import Arrays
from m40clean.manifest import Edit
from m40clean.plan import make_plan

NAMES = "abcdef"
DATASET = Arrays([np.eye(3)] * 6, labels=list("xxxyyy"), ids=list(NAMES))


def left(*drops):
    plan = make_plan(DATASET, [Edit(drop[0], "drop", drop[1:]) for drop in drops])
    return "".join(NAMES[row.position] for row in plan.rows)


def test_one_member_stays_when_the_keeper_is_gone():
    assert left("ba", "ca") == "adef"
    assert left("a", "ba", "ca") == left("ba", "ca", "a") == "bdef"
    assert left("a", "b", "ba", "ca") == "cdef"
    assert left("ab", "ba", "ca") == "bdef"
    assert left("a", "a", "aa", "bb") == "bcdef"


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(["", *NAMES]))))
def test_an_object_dropped_as_a_copy_always_has_a_copy_left(drops):
    remaining = set(left(*map("".join, drops)))
    unconditional = {name for name, keeper in drops if not keeper}
    assert not remaining & unconditional
    for name in set(NAMES) - remaining - unconditional:
        group = {name}
        for _ in NAMES:
            group.update(*(drop for drop in drops if drop[1] and group & set(drop)))
        assert group & remaining


def test_edits_apply_in_order():
    edits = [
        ("rotate", "x:90"),
        ("relabel", "y"),
        ("rotate", "z:90"),
        ("scale", "2"),
        ("relabel", "x"),
    ]
    row = make_plan(DATASET, [Edit("a", *edit) for edit in edits]).rows[0]
    assert row.label == "x" and (row.linear @ [0, 0, 1]).tolist() == [2, 0, 0]
