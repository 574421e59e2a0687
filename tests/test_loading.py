"""`Arrays`, `load`, and the numbers of labels."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from classifying import TINY
from helpers import manifest, meshes, scan, unit_sphere, write_tree
from hypothesis import given
from hypothesis import strategies as st

import m40clean
from m40clean import BadInput
from m40clean.geometry.subsampling import select_points
from m40clean.shapes import in_unit_sphere

SHAPES = meshes(4)
CLOUDS = np.float32([scan(shape, 64, 0) for shape in SHAPES])
NUMBERS = [7, 3, 11, 0]


def load(source, **options):
    return m40clean.load(source, None, None, **options)


def write_numbered_source(kind):
    clouds = np.float32([unit_sphere(cloud) for cloud in CLOUDS])
    if kind == "arrays":
        return m40clean.Arrays(clouds, NUMBERS, ["test"] * 4)
    if kind == "hdf5":
        with h5py.File("test0.h5", "w") as file:
            file["data"], file["label"] = clouds, NUMBERS
        return "test0.h5"
    for index, cloud in enumerate(clouds):
        np.save(f"{index}.npy", cloud)
    lines = (f"{index}.npy,{number},test\n" for index, number in enumerate(NUMBERS))
    Path("all.csv").write_text("path,label,split\n" + "".join(lines))
    return "all.csv"


class Oracle(torch.nn.Module):
    """Gives the logit of each cloud's own number."""

    def forward(self, points):
        known = torch.tensor(np.float32([unit_sphere(cloud) for cloud in CLOUDS]))
        indices = torch.cdist(points.flatten(1), known.flatten(1)).argmin(1)
        return torch.nn.functional.one_hot(torch.tensor(NUMBERS)[indices], 12).float()


@pytest.mark.parametrize("kind", ["hdf5", "table", "arrays"])
def test_numeric_labels_keep_their_numbers(kind):
    source = write_numbered_source(kind)
    loaded = load(source)
    assert loaded.labels == NUMBERS
    assert [loaded.classes[number] for number in NUMBERS] == list(map(str, NUMBERS))
    board = m40clean.score(source, Oracle(), points=64)
    assert board["models"][0]["versions"]["test"]["accuracy"]["mean"] == 1
    edits = manifest(f"{loaded.ids[0]},drop,,", f"{loaded.ids[1]},relabel,11,")
    assert load(m40clean.build(source, manifests=edits).folder).labels == [11, 11, 0]


def test_a_network_has_a_logit_for_each_number():
    trained = m40clean.train(m40clean.Arrays(CLOUDS, NUMBERS), "pointnet", **TINY)
    assert trained.card.classes == list(map(str, range(12)))


def test_codes_and_negative_labels_keep_their_numbers():
    numbers = [4379243, -1, 2691156, 1]
    assert load(m40clean.Arrays(CLOUDS, numbers)).labels == numbers


def test_pandas_objects_are_taken_by_position():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"cloud": list(CLOUDS), "label": [1, None, 2, 3], "id": list("abcd")})
    frame["split"] = pandas.array(["train", None, "test", "val"], "string")
    frame = frame.iloc[[2, 0, 3, 1]]
    source = m40clean.Arrays(frame["cloud"], frame["label"], frame["split"], frame["id"])
    assert source.items == [
        ("c", "2", "test"),
        ("a", "1", "train"),
        ("d", "3", "val"),
        ("b", "", ""),
    ]
    np.testing.assert_array_equal(source.read(0).points, CLOUDS[2])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["a", None, float("nan"), b"b"], ["a", "", "", "b"]),
        (np.array([b"a", b"b", b"a", "é".encode()]), ["a", "b", "a", "é"]),
        (np.float32([[1], [np.nan], [0], [2]]), ["1", "", "0", "2"]),
        (torch.tensor([1, 0, 1, 2]), ["1", "0", "1", "2"]),
        (list(torch.tensor([1, 0, 1, 2])), ["1", "0", "1", "2"]),
    ],
)
def test_labels_of_any_type_become_text(labels, expected):
    assert [item.label for item in m40clean.Arrays(CLOUDS, labels).items] == expected


@pytest.mark.parametrize(
    "shapes",
    [CLOUDS.mT, torch.tensor(CLOUDS, requires_grad=True).mT, (cloud for cloud in CLOUDS)],
    ids=["channels first", "tensor", "generator"],
)
def test_batches_in_any_form(shapes):
    np.testing.assert_array_equal(m40clean.Arrays(shapes).read(1).points, CLOUDS[1])


@pytest.mark.parametrize("is_legacy", [True, False])
def test_open3d_meshes_keep_their_faces(is_legacy):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    mesh = open3d.geometry.TriangleMesh.create_box()
    cloud = open3d.geometry.PointCloud(mesh.vertices)
    if not is_legacy:
        mesh = open3d.t.geometry.TriangleMesh.from_legacy(mesh)
        cloud = open3d.t.geometry.PointCloud.from_legacy(cloud)
    source = m40clean.Arrays([mesh, cloud])
    assert source.read(0).faces.shape == (12, 3)
    assert source.read(1).points.shape == (8, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((CLOUDS[0],), "put a single shape in a list"),
        (({"a": CLOUDS[0]},), "got dict"),
        ((3,), "got int"),
        (([CLOUDS[0], "b.off"],), r"shapes\[1\].*str"),
        (([None],), r"shapes\[0\].*NoneType"),
        (([[[1, 2, 3], [4, 5]]],), r"shapes\[0\]"),
        ((CLOUDS, "abcd"), "labels must be a sequence"),
        ((CLOUDS, np.eye(4)), "16 labels for 4 shapes"),
        ((CLOUDS, None, None, ["a", None, "b", "c"]), r"ids\[1\] is missing"),
    ],
)
def test_arrays_refuses_what_it_cannot_take(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        m40clean.Arrays(*arguments)


def test_an_audit_without_a_usable_shape_is_bad_input():
    with pytest.raises(BadInput, match="none of its 4 shapes is usable; '0'"):
        m40clean.audit(CLOUDS[..., :2])


@given(seed=st.integers(0, 999), count=st.sampled_from([128, 512, 1024]))
def test_a_prefix_is_taken_only_of_a_random_or_farthest_point_order(seed, count):
    random_order = np.ascontiguousarray(in_unit_sphere(scan(SHAPES[seed % 4], 2048, seed)).T)
    farthest_order = random_order[select_points(random_order, 2047, 2048, False)]
    scan_order = random_order[random_order[:, seed % 3].argsort()]
    prefixes = [
        np.array_equal(select_points(points, count, count, True), np.arange(count))
        for points in (random_order, farthest_order, scan_order)
    ]
    assert prefixes == [True, True, False]


@pytest.mark.parametrize("normalize", [False, True])
def test_load_gives_whole_objects(normalize):
    points = scan(SHAPES[0], 5000, 0)
    with h5py.File("clouds.h5", "w") as file:
        file["data"] = [points[points[:, 1].argsort()]]
    sample, whole = (load("clouds.h5", points=n, normalize=normalize)[0][0] for n in (256, None))
    assert sample.shape == (256, 3)
    np.testing.assert_allclose(
        np.ptp(sample.numpy(), axis=0), np.ptp(whole.numpy(), axis=0), rtol=0.05
    )


def test_load_loses_no_detail_of_map_coordinates():
    points = CLOUDS[0].astype(float) / 100 + [500_000, 5_400_000, 300]
    np.testing.assert_array_equal(load([points, CLOUDS[1]])[0][0], points)
    assert load(CLOUDS.astype(float))[0][0].dtype == torch.float32


def test_normalize_gives_the_input_of_score():
    inputs = []

    class Recorder(torch.nn.Module):
        def forward(self, points):
            inputs.append(points[:4])
            return points[:, 0, :2]

    source = write_tree("shapes", {f"{'ab'[n % 2]}/test/{n}.off": s for n, s in enumerate(SHAPES)})
    m40clean.score(source, Recorder(), points=256)
    loaded = load(source, points=256, normalize=True)
    assert torch.equal(torch.stack([cloud for cloud, _ in loaded]), inputs[0])
