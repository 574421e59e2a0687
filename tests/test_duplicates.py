"""Every invariance comes with a near miss that must differ."""

from itertools import combinations

import numpy as np
import pytest
import trimesh
from helpers import as_trimesh, meshes, moved, scan, similarity, stretched, unit_sphere

import m40clean
from m40clean.shapes import Shape
from m40clean.synthetic import from_boxes


def audit(shapes, labels=None, splits=None, **settings):
    source = m40clean.Arrays(list(shapes.values()), labels, splits, list(shapes))
    return m40clean.audit(source, "run", checks="duplicates,leakage", embedder="none", **settings)


def same(result):
    return {(p.a.id, p.b.id): p.match for p in result.pairs if p.match.relation == "same"}


def shape_of(mesh):
    return Shape(np.array(mesh.vertices), np.array(mesh.faces))


def radius(shape):
    return np.sqrt(scan(shape, 2000, 0).var(axis=0).sum())


def remeshed(shape, seed):
    finer, random = as_trimesh(shape).subdivide(), np.random.default_rng(seed)
    order = random.permutation(len(finer.vertices))
    return Shape(finer.vertices[order], np.argsort(order)[random.permutation(finer.faces)])


def noisy(points, shape, seed):
    return points + np.random.default_rng(seed).normal(0, 0.002 * radius(shape), points.shape)


def with_strays(points, seed):
    strays = np.random.default_rng(seed).uniform(-3, 3, (6, 3)) * radius(meshes(1)[0])
    return np.vstack([points, points.mean(axis=0) + strays])


WAYS = {
    "exact": lambda s, n: s,
    "remeshed": remeshed,
    "doubled faces": lambda s, n: Shape(s.points, np.vstack([s.faces, s.faces[-24:]])),
    "noisy mesh": lambda s, n: Shape(noisy(s.points, s, n), s.faces),
    "scan": lambda s, n: scan(s, 1024, n + 50),
    "dense scan with noise and strays": lambda s, n: with_strays(noisy(scan(s, 9000, n), s, n), n),
}


@pytest.mark.parametrize("way", WAYS)
def test_copies_of_meshes_are_found_with_their_transform(way):
    shapes, truth = {}, {}
    for n, shape in enumerate(meshes(8)):
        truth[f"{n}", f"{n}copy"] = matrix = similarity(n, 10.0 ** (n - 4), mirror=n % 3 == 0)
        shapes[f"{n}"], shapes[f"{n}copy"] = shape, moved(WAYS[way](shape, n), matrix)
        shapes[f"{n}longer"] = moved(WAYS[way](stretched(shape), n), matrix)
    found = same(audit(shapes))
    assert found.keys() == truth.keys()
    for (a, b), match in found.items():
        expected = moved(shapes[a], truth[a, b])
        assert np.abs(
            moved(shapes[a], match.transform).points - expected.points
        ).max() < 0.02 * radius(expected)
        assert match.mirrored == (np.linalg.det(truth[a, b]) < 0)
        assert match.scale == pytest.approx(np.linalg.norm(truth[a, b][0, :3]), rel=0.01)


@pytest.mark.parametrize("count", [500, 1024, 5000])
def test_independent_samplings_in_any_pose(count):
    shapes = {}
    for n, shape in enumerate(meshes(12)):
        shapes[f"{n}"] = scan(shape, 1024, n)
        shapes[f"{n}copy"] = with_strays(
            moved(scan(shape, count, n + 50), similarity(n, mirror=n % 2)), n
        )
        shapes[f"{n}longer"] = scan(stretched(shape), count, n + 99)
    assert same(audit(shapes)).keys() == {(f"{n}", f"{n}copy") for n in range(12)}


SYMMETRIC = [
    trimesh.creation.box(),
    trimesh.creation.box([1, 1, 2]),
    trimesh.creation.icosphere(3),
    trimesh.creation.cylinder(1, 1.73),
    trimesh.creation.cone(1, 3),
    trimesh.creation.torus(1, 0.3),
    trimesh.creation.icosahedron(),
    trimesh.Trimesh([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]]),
]


@pytest.mark.parametrize("way", ["remeshed", "scan"])
def test_shapes_whose_principal_axes_are_ambiguous(way):
    shapes = {}
    for n, shape in enumerate(map(shape_of, SYMMETRIC)):
        shapes[f"{n}"], shapes[f"{n}copy"] = shape, moved(WAYS[way](shape, n), similarity(n, 3.0))
        shapes[f"{n}longer"] = moved(WAYS[way](stretched(shape), n), similarity(n + 9))
    found = same(audit(shapes))
    assert found.keys() == {(f"{n}", f"{n}copy") for n in range(len(SYMMETRIC))}
    assert not any(match.mirrored for match in found.values())


def test_one_small_part_decides():
    body = (0, 0, 0, 10, 6, 8)
    plain, knob = from_boxes([body]), from_boxes([body, (2, -1.5, 5, 2, 1.5, 1.5)])
    result = audit({"plain": plain, "knob": knob, "thicker": from_boxes([(0, 0, 0, 10, 6.3, 8)])})
    assert [(p.a.id, p.b.id, p.match.relation) for p in result.pairs] == [
        ("plain", "thicker", "near")
    ]
    assert 0.01 < result.pairs[0].match.distance < 0.03 and not result.findings
    assert not same(audit({"plain": scan(plain, 2048, 0), "knob": scan(knob, 2048, 1)}))


def test_a_partial_scan_is_no_copy():
    box = from_boxes([(0, 0, 0, 10, 6, 8)])
    points = scan(box, 2400, 0)
    assert not same(audit({"box": box, "open": points[(points[:, 2] < 8) | (points[:, 0] < 6)]}))


@pytest.mark.parametrize("count", [3, 12, 100])
def test_tiny_clouds_match_only_point_for_point(count):
    first, second = (scan(meshes(1)[0], count, seed) for seed in (0, 1))
    found = same(audit({"a": first, "b": moved(first[::-1], similarity(0)), "c": second}))
    assert list(found) == [("a", "b")]


def test_mirror_and_scale_each_have_a_switch():
    shape = meshes(1)[0]
    shapes = {
        "a": shape,
        "mirrored": moved(shape, similarity(0, mirror=True)),
        "scaled": moved(shape, similarity(1, 2.0)),
    }
    assert len(same(audit(shapes))) == 3
    assert list(same(audit(shapes, mirror=False))) == [("a", "scaled")]
    assert list(same(audit(shapes, scale=False))) == [("a", "mirrored")]


def test_a_group_is_complete_however_large_and_costs_no_more_than_linear():
    shape, shapes = meshes(1)[0], {}
    for n in range(150):
        # Three triangulations make three cliques, each larger than a list of neighbours.
        shapes[f"{n:03}"] = moved(remeshed(shape, n % 3), similarity(n))
    shapes |= {f"clone{n:04}": shape for n in range(2000)}
    result = audit(shapes)
    assert [len(group) for group in result.groups] == [2150] and len(result.pairs) < 12 * 2150
    assert len(result.edits) == 2149 and {edit.value for edit in result.edits} == {"000"}


def test_a_small_group_lists_every_pair():
    shapes = {f"{n:02}": moved(meshes(1)[0], similarity(n)) for n in range(24)}
    assert list(same(audit(shapes))) == list(combinations(shapes, 2))


def test_only_plain_copies_of_the_keeper_outside_the_test_set_go_unreviewed():
    shape = meshes(1)[0]
    objects = [
        ("a copy", similarity(0), "x", "train"),
        ("mirrored", similarity(1, mirror=True), "x", "train"),
        ("larger", similarity(2, 1.05), "x", "train"),
        ("relabelled", similarity(3), "y", "train"),
        ("test 1", similarity(4), "x", "test"),
        ("test 2", similarity(5), "x", "test"),
    ]
    names, matrices, labels, splits = zip(*objects, strict=True)
    result = audit(
        {n: moved(shape, m) for n, m in zip(names, matrices, strict=True)}, labels, splits
    )
    assert [edit[:3] for edit in result.edits] == [("a copy", "drop", "test 1")]
    assert {finding.id for finding in result.found("leakage")} == {"test 1", "test 2"}
    assert sum(pair.label_conflict for pair in result.pairs) == 5
    assert "two labels: y and x" in next(f.message for f in result.findings if f.id == "relabelled")


def test_a_chain_of_small_steps_drops_only_the_keepers_own_twin():
    result = audit({f"{n}": from_boxes([(0, 0, 0, 10, 6 + 0.11 * n, 8)]) for n in range(4)})
    assert [len(group) for group in result.groups] == [4]
    drops = m40clean.export("run", drop="same").preview.edits
    assert not result.edits
    assert [(edit.id, edit.value) for edit in drops] == [("1", "0"), ("3", "2")]


def test_normalised_clouds_have_no_size_to_differ_in():
    cloud = scan(meshes(1)[0], 1024, 0)
    result = audit({"a": unit_sphere(cloud), "b": unit_sphere(cloud[::-1]) * 0.97}, scale=False)
    assert list(same(result)) == [("a", "b")]
