import json
from itertools import combinations
from pathlib import Path

import pytest
from helpers import ROOT, cli, meshes, rows
from hypothesis import given
from hypothesis import strategies as st

import m40clean
from m40clean import BadInput

RELEASED = [row["id"] for row in rows(ROOT / "manifests/v1.csv")]
R0, R1, R2 = RELEASED[:3]
TRUTH = "a,b,relation\nx,y,same\nz,y,same\nx,z,same\np,q,near\nm,n,same\n"


def evaluate(text, truth=None, target="duplicates", **options):
    Path("answer.csv").write_text(text)
    if truth:
        Path("truth.csv").write_text(truth)
    return m40clean.evaluate("answer.csv", truth and "truth.csv", **options)["scores"][target]


def counts(figures):
    return figures["hits"], figures["claims"], figures["positives"]


@pytest.mark.parametrize("header", ["id\n", "obj_id\n", ""])
def test_bare_ids_match_exactly(header):
    figures = evaluate(f"{header}{R0}\n{R0}\n{R1}\ncup_0001\n")
    assert counts(figures) == (2, 3, 525) and figures["f1"] == 4 / 528
    assert counts(figures["per_class"]["airplane"]) == (2, 2, 159)
    assert figures["per_class"]["cup"]["precision"] == 0


def test_a_group_earns_its_released_ids_up_to_its_size_less_one():
    groups = f"id,group\n{R0},1\n{R1},1\n{R2},2\ncup_0001,2\ncup_0002,2\ncup_0003,3\n"
    pairs = f"a,b,relation\n{R0},{R1},same\n{R2},cup_0001,near\ncup_0002,cup_0001,same\n{R0},{R2},different\n"
    assert counts(evaluate(groups)) == counts(evaluate(pairs)) == (2, 3, 525)
    assert counts(evaluate(pairs, same_only=True)) == (1, 2, 525)


@pytest.mark.parametrize("none", ["", "-1", "-1.0"])
def test_objects_of_no_group_are_not_copies(none):
    assert counts(evaluate(f"id,group\n{R0},{none}\n{R1},{none}\n")) == (0, 0, 525)


def test_an_audit_lends_its_groups_and_its_scope():
    twin, other = meshes(2)
    m40clean.audit(
        m40clean.Arrays([twin, twin, other], ids=[R0, "cup_0001", R1]), "run", embedder="none"
    )
    assert counts(evaluate("cup_0001")) == (0, 1, 525)
    assert counts(evaluate("cup_0001", audit="run")) == (1, 1, 2)
    assert counts(evaluate(f"cup_0001\n{R0}", audit="run")) == (1, 2, 2)
    report = json.loads(cli("evaluate", "run", "--json").stdout)
    assert counts(report["scores"]["duplicates"]) == (1, 1, 2)
    assert "0.500" in cli("evaluate", "run/groups.csv").stdout


def test_pair_truth_counts_near_neither_way():
    answer = "a,b,relation\ny,x,same\np,q,same\nx,p,same\nm,n,near\nx,outside,same\n"
    assert counts(evaluate(answer, TRUTH)) == (1, 3, 4)
    Path("truth.ids.txt").write_text("\n".join("xyzpqmn"))
    assert counts(evaluate(answer, TRUTH)) == (1, 2, 4)
    assert counts(evaluate("id,group\nx,a\ny,a\nz,a\n", TRUTH)) == (3, 3, 4)


def as_groups(numbers):
    return "id,group\n" + "".join(f"{i},{number}\n" for i, number in numbers.items())


def as_pairs(numbers):
    pairs = combinations(numbers, 2)
    return "a,b\n" + "".join(f"{a},{b}\n" for a, b in pairs if numbers[a] == numbers[b])


GROUPINGS = st.dictionaries(
    st.sampled_from([f"{name}_000{n}" for name in ("bed", "cup", "sofa") for n in range(4)]),
    st.integers(0, 2),
)


@given(GROUPINGS, GROUPINGS)
def test_groups_score_as_all_their_pairs(answer, truth):
    expected = evaluate(as_pairs(answer), as_pairs(truth))
    for first, second in [(as_groups, as_groups), (as_groups, as_pairs), (as_pairs, as_groups)]:
        assert evaluate(first(answer), second(truth)) == expected


def test_the_pairs_of_a_large_group_are_counted_and_not_listed():
    ids = [f"n{n:05}" for n in range(10_000)]
    whole, pairs = as_groups(dict.fromkeys(ids, 1)), 10_000 * 9_999 // 2
    halves = as_groups({i: n % 2 for n, i in enumerate(ids)})
    star = "a,b\n" + "".join(f"{ids[0]},{i}\n" for i in ids[1:])
    assert counts(evaluate(whole, halves)) == (5_000 * 4_999, pairs, 5_000 * 4_999)
    assert counts(evaluate(star, whole)) == (9_999, 9_999, pairs)
    assert counts(evaluate(whole, f"a,b,relation\n{ids[0]},{ids[1]},near\n")) == (0, pairs - 1, 0)
    assert counts(evaluate("\n".join(ids), whole)) == (9_999, 10_000, 9_999)


def test_a_drop_is_right_while_a_true_copy_is_left():
    assert counts(
        evaluate("id,action\nx,drop\nm,drop\nn,drop\np,drop\nw,drop\ny,relabel\n", TRUTH)
    ) == (2, 4, 3)


def test_average_precision():
    ranking = "id,score\nchair_0001,9\nchair_0907,5\nchair_0900,4\nstool_0099,3\nplant_0252,2\n"
    figures = evaluate(ranking, target="label errors")
    assert figures["average_precision"] == pytest.approx((1 + 2 / 3) / 30)
    assert (figures["in_top_100"], figures["ranked"]) == (2, 4)
    assert figures["per_class"]["stool"]["average_precision"] == 1
    assert evaluate(ranking, target="flat")["average_precision"] == pytest.approx(1 / 4 / 8)
    assert (
        evaluate(ranking.replace("score", "rank"), target="discards")["average_precision"] == 1 / 20
    )
    tied = evaluate("id,mine\nchair_0907,1\nchair_0900,1\n", target="label errors", column="mine")
    assert tied["average_precision"] == pytest.approx(1 / 2 / 30)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id\nchair/a.off\n", "not a ModelNet40 id"),
        ("x,y\n1,2\n", "no header"),
        ("id,score\nchair_0001,high\n", "line 2: 'high' is not a number"),
        ("id,flat,odd\nchair_0001,1,2\n", "--column, one of: flat, odd"),
        ("id,check,score\nchair_0001,a,1\nchair_0001,b,1\n", "--column: a, b"),
        ("a,b\nchair_0001,\n", "under 'b' is empty"),
        ("id,a,b\n1,chair_0001,\n", "under 'b' is empty"),
    ],
)
def test_bad_answers(text, cause):
    with pytest.raises(BadInput, match=f"answer.csv.*{cause}"):
        evaluate(text)
