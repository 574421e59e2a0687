import numpy as np
import pytest
import trimesh
from helpers import as_trimesh, meshes, moved, scan, similarity, stand, stretched
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from m40clean.geometry.canonical import canonical
from m40clean.geometry.closest import closest_offsets, find_largest_distances, tree_of
from m40clean.geometry.descriptor import describe
from m40clean.geometry.heading import quarter_turns
from m40clean.geometry.mesh import measure, points_of
from m40clean.geometry.patches import surface_of
from m40clean.geometry.two_sample import sample_difference
from m40clean.ops.cpu import farthest_points
from m40clean.shapes import Shape, rotation, y_up

seeds = st.integers(0, 10_000)


@given(seeds, st.floats(-720, 720))
def test_rotation_is_right_handed(seed, degrees):
    axis = Rotation.random(rng=seed).apply([1, 0, 0])
    expected = Rotation.from_rotvec(axis * degrees, degrees=True).as_matrix()
    np.testing.assert_allclose(rotation(axis, degrees), expected, atol=1e-9)


def test_z_up_becomes_y_up_by_a_rotation():
    turned = y_up(np.eye(3), "z")
    assert turned[2].tolist() == [0, 1, 0] and np.linalg.det(turned) == 1


@given(seeds, st.sampled_from([1e-9, 1.0, 6e11]))
def test_moments_are_those_of_the_surface(seed, scale):
    shape = moved(meshes(4, seed)[seed % 4], similarity(seed, scale))
    mesh, samples = measure(shape), scan(shape, 20_000, seed)
    radius = mesh.to_source[0, 0]
    assert mesh.areas[-1] * radius**2 == pytest.approx(as_trimesh(shape).area)
    for points in (samples, points_of(shape, 20_000), points_of(shape, 200_000)[:20_000]):
        assert np.abs(points.mean(axis=0) - mesh.to_source[:3, 3]).max() < 0.03 * radius
        np.testing.assert_allclose(np.cov(points.T) / radius**2, mesh.covariance, atol=0.03)


@given(seeds, st.integers(1, 200))
def test_closest_point_agrees_with_brute_force(seed, count):
    random = np.random.default_rng(seed)
    corners = random.normal(size=(count, 1, 3)) + random.normal(
        size=(count, 3, 3)
    ) * random.uniform(0.01, 1, (count, 3, 1))
    mesh = measure(Shape(corners.reshape(-1, 3), np.arange(3 * count).reshape(-1, 3)))
    tree, points = tree_of(mesh), random.normal(size=(30, 3))
    triangles = mesh.points[mesh.faces]
    closest = [trimesh.triangles.closest_point(triangles, np.tile(p, (count, 1))) for p in points]
    exact = np.linalg.norm(np.array(closest) - points[:, None], axis=2).min(axis=1)
    np.testing.assert_allclose(closest_offsets(tree, points, 99.0)[:, 3], exact, atol=1e-4)
    assert find_largest_distances(tree, points, 4, 99.0) == pytest.approx(
        np.sort(exact)[-4:], abs=1e-4
    )
    assert find_largest_distances(tree, points, 4, np.sort(exact)[-4] * 0.9)[0] == np.inf


@given(seeds, st.booleans(), st.sampled_from([1e-6, 1.0, 1e9]))
def test_descriptor_ignores_pose_but_not_a_stretch(seed, mirror, scale):
    shape = meshes(4, seed)[seed % 4]
    cloud = scan(shape, 600, seed)
    first, second, other = (
        describe(canonical(points).points)
        for points in (
            cloud,
            moved(cloud, similarity(seed, scale, mirror)),
            stretched(Shape(cloud)).points,
        )
    )
    assert np.linalg.norm(first - second) < 1e-3
    assert np.linalg.norm(first - other) > 0.05


def test_strays_and_repeats_do_not_move_the_frame():
    cloud = scan(meshes(1)[0], 1000, 0)
    spoilt = np.vstack([cloud, cloud[:400], [[1e9, 0, 0], [0, 500, 0]]])
    frames = [np.abs(canonical(points).to_source) for points in (cloud, spoilt)]
    np.testing.assert_allclose(*frames, atol=0.01)


@pytest.mark.parametrize("count", [400, 1024, 2048])
@pytest.mark.parametrize("even", [False, True])
def test_two_samplings_of_one_surface_are_within_the_noise(count, even):
    def surface(shape, seed):
        mesh = measure(shape)
        cloud = np.ascontiguousarray(
            scan(Shape(mesh.points, mesh.faces), 5 * count, seed).T, np.float32
        )
        picks = np.arange(count, dtype=np.int32)
        if even:
            farthest_points(cloud, picks)
        return surface_of(cloud.take(picks, axis=1))

    def mismatch(a, b):
        return sample_difference((a, b, np.eye(4)), (b, a, np.eye(4))).mismatch

    shapes = meshes(20)
    assert np.mean([mismatch(surface(s, 1), surface(s, 2)) <= 1 for s in shapes]) >= 0.95
    assert min(mismatch(surface(s, 1), surface(stretched(s), 2)) for s in shapes) > 1.2


def test_quarter_turns_are_undone_and_half_turns_left():
    random, up = np.random.RandomState(0), np.array([0.0, 1.0, 0.0])
    references = [stand(random, 500) for _ in range(30)]
    planted = [0, 90, 180, 270] * 5
    shapes = [stand(random, 500) @ rotation(up, degrees).T for degrees in planted]
    assert quarter_turns(shapes, references) == [0, 270, 0, 90] * 5
