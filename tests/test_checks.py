"""Each check finds what is planted for it, says what to do, and is quiet on the rest."""

import numpy as np
import pytest
import trimesh
from helpers import meshes, moved, scan, similarity, unit_sphere
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import m40clean
from m40clean.checks import oddness
from m40clean.geometry import harmonics
from m40clean.geometry.poses import axis_turns
from m40clean.manifest import Edit
from m40clean.shapes import Shape, rotation, y_up
from m40clean.synthetic import KINDS, from_boxes, joined

X, Y, Z = np.eye(3)
SHAPES = meshes(160, seed=3)
LABELS = list(KINDS) * 40
SPLITS = ["train"] * 120 + ["test"] * 40


def audit(check, changes=None, shapes=SHAPES, labels=LABELS, **settings):
    shapes = [(changes or {}).get(at, shape) for at, shape in enumerate(shapes)]
    source = m40clean.Arrays(shapes, labels, SPLITS[: len(shapes)])
    return m40clean.audit(source, "run", checks=check, **{"embedder": "none", "up": "z"} | settings)


def found(result):
    return {int(finding.id): finding for finding in result.findings}


def mapped(at, linear):
    return Shape(SHAPES[at].points @ linear.T, SHAPES[at].faces)


@pytest.mark.parametrize("embedder", ["none", "pointnext-s"])
def test_clean_data_gets_a_score_everywhere_and_no_finding(embedder):
    result = audit("flat,scenes,outliers,corrupt,labels,alignment,scale", embedder=embedder)
    assert not result.findings and not result.record["notes"] and not result.record["skipped"]
    assert len(result.scores) == 8
    assert all(
        len(s) == 160 and np.isfinite(list(s.values())).all() for s in result.scores.values()
    )


@pytest.mark.parametrize("as_cloud", [False, True])
def test_scenes_are_objects_side_by_side_and_not_loose_legs(as_cloud):
    beside = Shape(SHAPES[4].points - 110 * X, SHAPES[4].faces)
    legs = [(x, y, 0, 9, 9, 55) for x in (0, 120) for y in (0, 60)]
    changes = {0: joined(SHAPES[0], beside), 1: from_boxes([*legs, (0, 0, 70, 129, 69, 4)])}
    if as_cloud:
        changes = {at: scan(shape, 1024, 0) for at, shape in changes.items()}
    flagged = found(audit("scenes", changes))
    assert list(flagged) == [0] and flagged[0].message.startswith("2 separate parts")


def test_outliers_are_foreign_shapes_and_not_turned_ones():
    changes = {0: trimesh.creation.icosphere(), 1: meshes(3)[2], 2: mapped(2, rotation(X, 50))}
    flagged = found(audit("outliers", changes))
    assert {at: (f.action, f.value) for at, f in flagged.items()} == {
        0: ("drop", ""),
        1: ("relabel", "shelf"),
    }


def test_damage():
    clouds = [scan(shape, 600, 0) for shape in SHAPES[:40]]
    spike = Shape(np.array([[0, 0, 9], [0, 1e-3, 9], [900, 0, 0]]), np.array([[0, 1, 2]]))
    changes = {
        0: np.vstack([clouds[0], [[900, 0, 0]] * np.linspace(1, 1.1, 3)[:, None]]),
        1: np.vstack([clouds[1][:300], np.zeros((300, 3))]),
        2: clouds[2] * [1, 0, 0],
        3: joined(SHAPES[3], spike),
        4: Shape(np.vstack([SHAPES[4].points, [9999, 0, 0]]), SHAPES[4].faces),
    }
    flagged = found(audit("corrupt", changes, clouds, LABELS[:40]))
    causes = {0: "Stray points", 1: "repeated", 2: "one line", 3: "spike"}
    assert flagged.keys() == causes.keys() and all(
        causes[at] in flagged[at].message for at in causes
    )


def test_clouds_that_are_all_padded_are_not_damaged():
    clouds = [np.tile(scan(shape, 300, 0), (2, 1)) for shape in SHAPES[:20]]
    assert not audit("corrupt", None, clouds, LABELS[:20]).findings


@pytest.mark.parametrize("embedder", ["none", "pointnext-s"])
def test_flipped_labels_get_their_class_back_in_both_splits(embedder):
    flips = {0: "sofa", 5: "chair", 130: "desk", 159: "shelf"}
    flagged = found(
        audit(
            "labels",
            labels=[flips.get(at, label) for at, label in enumerate(LABELS)],
            embedder=embedder,
        )
    )
    assert {at: (f.action, f.value) for at, f in flagged.items()} == {
        at: ("relabel", LABELS[at]) for at in flips
    }


def test_twins_do_not_vouch_for_each_others_label_and_speak_against_a_different_one():
    changes = {at: moved(SHAPES[1], np.diag([1 + at / 99] * 3 + [1])) for at in (0, 4, 8, 12)}
    flagged = found(audit("labels", changes))
    assert sorted(flagged) == [0, 4, 8, 12] and {
        (f.value, f.partner) for f in flagged.values()
    } == {("desk", "1")}


def test_classes_that_blur_are_named_once():
    labels = [
        "couch" if label == "sofa" and at % 8 == 3 else label for at, label in enumerate(LABELS)
    ]
    (note,) = audit("labels", labels=labels).record["notes"]["labels"]
    assert "couch and sofa" in note and "chair" not in note


@pytest.mark.parametrize("up", ["y", "z"])
def test_the_suggested_turn_restores_the_pose(up):
    turns = [
        rotation(Z, 90),
        rotation(Z, 270),
        rotation(Z, 40),
        rotation(Z, 180),
        rotation(X, 90),
        rotation(Y, 180),
        similarity(1)[:3, :3],
    ]
    planted = dict(zip([0, 1, 2, 3, 4, 5, 7], turns, strict=True))
    frame = y_up(np.eye(3), "z" if up == "y" else "y").T
    shapes = [mapped(at, frame @ planted.get(at, np.eye(3))) for at in range(160)]
    flagged = found(audit("alignment", None, shapes, up=up))
    assert flagged.keys() == planted.keys() and "side" in flagged[4].message
    for at, finding in flagged.items():
        left = Edit("", finding.action, finding.value).linear() @ frame @ planted[at] @ frame.T
        assert Rotation.from_matrix(left).magnitude() < np.radians(10)


def test_a_turn_that_a_shape_cannot_show_is_not_flagged():
    random = np.random.default_rng(0)
    cones = [trimesh.creation.cone(1, random.uniform(2, 4)) for _ in range(30)]
    posts = [from_boxes([(0, 0, 0, 1, 1, random.uniform(2, 3))]) for _ in range(30)]
    shapes = [
        Shape(np.array(c.vertices) @ rotation(Z, random.uniform(0, 360)), np.array(c.faces))
        for c in cones
    ]
    shapes += [
        Shape(p.points @ rotation([Z, X][at % 2], [90, 180][at % 2]), p.faces)
        for at, p in enumerate(posts)
    ]
    result = audit("alignment", None, shapes, ["cone"] * 30 + ["post"] * 30)
    assert not result.findings and not result.record["notes"]


def test_no_common_pose_is_said_once():
    random = np.random.default_rng(0)
    spun = {at: mapped(at, rotation(Z, random.uniform(0, 360))) for at in range(3, 160, 4)}
    result = audit("alignment", spun | {3: mapped(3, rotation(X, 90))})
    assert result.record["notes"]["alignment"] == [
        "Classes with a common up but no common heading: sofa."
    ]
    assert list(found(result)) == [3]
    result = audit(
        "alignment", {at: moved(shape, similarity(at)) for at, shape in enumerate(SHAPES)}
    )
    assert (
        result.record["notes"]["alignment"] == ["The dataset has no common pose."]
        and not result.findings
    )


@given(st.integers(0, 999), st.sampled_from("yz"))
def test_a_turn_reads_back_from_its_manifest_value(seed, up):
    turn = Rotation.random(rng=seed) if seed % 2 else Rotation.create_group("O")[seed // 2 % 24]
    frame, value = y_up(np.eye(3), up).T, axis_turns(turn.as_matrix(), up)
    written = Edit("", "rotate", value or "x:0").linear()
    np.testing.assert_allclose(frame @ written @ frame.T, turn.as_matrix(), atol=0.03)
    assert seed % 2 or len(value.split()) <= 2


@given(st.integers(0, 999))
def test_harmonics_turn_with_their_shape(seed):
    cloud, turn = (
        unit_sphere(scan(SHAPES[seed % 9], 300, 0)) * 1.6,
        Rotation.random(rng=seed).as_matrix(),
    )
    before, after = (
        harmonics.distance_field(np.ascontiguousarray(p.T, np.float32)) @ harmonics.analysis()
        for p in (cloud, cloud @ turn.T)
    )
    blocks = harmonics.rotation_blocks(turn[None])
    turned = np.hstack([before[:, harmonics.band(d)] @ blocks[d][0] for d in harmonics.DEGREES])
    assert np.linalg.norm(turned - after) < 0.2 * np.linalg.norm(before - after) + 0.05


def test_unit_slips_are_named_and_undone():
    factors = {0: 10, 1: 25.4, 2: 1e-3, 3: 1 / 25.4, 4: 2.2, 5: 0.45}
    flagged = found(
        audit("scale", {at: mapped(at, factor * np.eye(3)) for at, factor in factors.items()})
    )
    assert sorted(flagged) == [0, 1, 2, 3] and "25.4 (millimetres and inches)" in flagged[1].message
    assert all(
        float(f.value) * factors[at] == pytest.approx(1, rel=1e-5) for at, f in flagged.items()
    )


@pytest.mark.parametrize(
    "normalise",
    [
        lambda s: unit_sphere(scan(s, 300, 0)),
        lambda s: Shape(s.points / np.ptp(s.points, axis=0).max(), s.faces),
    ],
)
def test_normalised_data_has_no_sizes(normalise):
    result = audit("scale", None, [normalise(shape) for shape in SHAPES[:24]], LABELS[:24])
    assert "sizes are gone" in result.record["skipped"]["scale"]


def test_oddness_puts_every_flagged_object_first_and_mixes_the_rest():
    scores = {
        "outliers": {"a": 0.9, "b": 0.8, "c": 0.7, "d": 0.1, "e": 0},
        "scenes": dict.fromkeys("abce", 0) | {"d": 0.2},
        "corrupt": {"e": 1.1},
    }
    joined_scores = oddness(scores)
    assert sorted(joined_scores, key=joined_scores.get, reverse=True) == list("eadbc")


def test_degenerate_shapes_disturb_no_check():
    random, triangle = np.random.default_rng(0), np.array([[0, 1, 2]])
    cloud = scan(SHAPES[0], 500, 0)
    odd = [
        np.array([[0, 0, 0], [1, 0, 0]]),
        np.eye(3, dtype=np.int8) * 127,
        np.outer(np.arange(3000), [0, 0, 1]),
        np.indices((12, 12, 12)).reshape(3, -1).T,
        np.vstack([np.zeros((2000, 3)), np.eye(3)]),
        np.vstack([np.zeros((60_000, 3)), [[1, 1, 1]]]),
        np.vstack([cloud * 1e-30, [[1e30, 0, 0]]]),
        np.vstack([cloud, cloud + 1e9]),
        cloud.astype(np.float16),
        cloud * 1e150,
        cloud * 1e-150,
        cloud * [1, 1, 0] + 1e12,
        random.normal(size=(17, 3)),
        (np.eye(3), triangle),
        (np.eye(3) * 1e300, triangle),
        (np.array([[0, 0, 0], [1e6, 0, 0], [0, 1, 0]]), triangle),
        (np.vstack([np.eye(3), [[1e200, 0, 0]]]), triangle),
    ]
    changes = dict(enumerate(odd + [s[::-1] if isinstance(s, np.ndarray) else s for s in odd]))
    result = audit(m40clean.settings.CHECKS, changes, embedder="pointnext-s")
    assert all(np.isfinite(list(scores.values())).all() for scores in result.scores.values())
    assert len({int(finding.id) for finding in result.findings} - changes.keys()) <= 3
    assert not [
        p for p in result.pairs if p.match.relation == "same" and int(p.a.id) not in changes
    ]
