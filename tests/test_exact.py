"""Automatic drops: every kind of copy that is exact, and every kind of difference that is not."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh
from helpers import as_trimesh, audit_tables, meshes, moved, rows, scan, similarity, write_tree
from hypothesis import given
from hypothesis import strategies as st

import m40clean
from m40clean.geometry.congruence import find_congruences
from m40clean.geometry.coverage import build_triangle_index, find_uncovered_point
from m40clean.geometry.rounding import estimate_rounding
from m40clean.settings import CHECKS
from m40clean.shapes import Shape
from m40clean.synthetic import from_boxes, joined

CHAIR, DESK = meshes(2)
SEEDS = st.integers(0, 10_000)
MESH_SUFFIXES = ("stl", "ply", "obj", "off", "glb")
SOLIDS = {
    "chair": as_trimesh(CHAIR),
    "cube": trimesh.creation.box(),
    "bar": trimesh.creation.box([6000, 20.5, 3]),
    "cylinder": trimesh.creation.cylinder(1, 1.73),
    "sphere": trimesh.creation.icosphere(2),
    "sheet": trimesh.Trimesh([[0, 0, 0], [2, 0, 0], [2, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]]),
}


def audit(source, **settings):
    settings = {"checks": "duplicates,leakage", "embedder": "none"} | settings
    return m40clean.audit(source, "run", **settings)


def list_drops(result):
    return [(edit.id, edit.value) for edit in result.edits]


def shuffle_mesh(mesh, seed):
    random = np.random.default_rng(seed)
    order = random.permutation(len(mesh.vertices))
    faces = np.argsort(order)[np.roll(random.permutation(mesh.faces), 1, axis=1)]
    return trimesh.Trimesh(mesh.vertices[order], faces, process=False)


def move_nearby(points, seed):
    matrix = similarity(seed)
    matrix[:3, 3] *= np.ptp(points) / 100
    return moved(points, matrix)


def copy_mesh(mesh, seed):
    shuffled = shuffle_mesh(mesh, seed)
    return trimesh.Trimesh(move_nearby(shuffled.vertices, seed), shuffled.faces, process=False)


def write_meshes(files):
    for name, mesh in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        mesh.export(Path("data", name))
    return "data"


def are_congruent(first, second):
    return next(find_congruences(first, second), None) is not None


def store_as(points, precision):
    if isinstance(precision, str):
        return np.char.mod(precision, points).astype(float)
    return points.astype(precision)


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
@pytest.mark.parametrize("name", SOLIDS)
def test_a_moved_retriangulated_and_resaved_mesh_is_dropped(name, suffix):
    copy = copy_mesh(SOLIDS[name].subdivide(), 1)
    result = audit(write_meshes({"a.stl": SOLIDS[name], f"b.{suffix}": copy}))
    assert list_drops(result) == [("a.stl", f"b.{suffix}")]
    assert rows("run/pairs.csv")[0]["exact"] == "true"


@pytest.mark.parametrize("precision", [np.float64, np.float32, "%.6f", "%.6g", "%.4f"])
@given(seed=SEEDS, is_cloud=st.booleans(), is_subdivided=st.booleans())
def test_rounding_is_explained_and_no_larger_local_change_is(
    precision, seed, is_cloud, is_subdivided
):
    random, mesh = np.random.default_rng(seed), as_trimesh(meshes(4, seed)[seed % 4])
    mesh.apply_scale(0.03)
    if is_cloud:
        original = Shape(scan(Shape(mesh.vertices, mesh.faces), 300, seed))
        points, faces = move_nearby(random.permutation(original.points), seed), None
    else:
        original = Shape(np.array(mesh.vertices), np.array(mesh.faces))
        copy = copy_mesh(mesh.subdivide() if is_subdivided else mesh, seed)
        points, faces = np.array(copy.vertices), np.array(copy.faces)
    stored = store_as(points, precision)
    assert are_congruent(original, Shape(stored, faces))
    # A vertex of the convex hull that moves outward leaves the surface.
    direction = similarity(seed + 1)[0, :3]
    step = max(np.abs(stored - points).max(), 1e-11)
    points[(points @ direction).argmax()] += 100 * step * direction
    assert not are_congruent(original, Shape(store_as(points, precision), faces))


@pytest.mark.parametrize("precision", [np.float64, np.float32, "%.6f"])
@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((3000, 40, 20), (3001, 40, 20)),
        ((6000, 20.5, 3), (6000, 20.6, 3)),
        ((100, 60, 6), (100, 60, 5)),
        ((10, 6, 8), (10.003, 6.0018, 8.0024)),
    ],
)
def test_catalog_sizes_are_not_congruent(first, second, is_moved, precision):
    a, b = (from_boxes([(0, 0, 0, *size)]) for size in (first, second))
    points = move_nearby(b.points, 0) if is_moved else b.points
    assert not are_congruent(
        Shape(store_as(a.points, precision), a.faces), Shape(store_as(points, precision), b.faces)
    )


def test_one_step_on_a_shared_grid_is_a_difference():
    voxels = np.unique(np.random.default_rng(0).integers(0, 2000, (500, 3)), axis=0)
    changed = voxels.copy()
    changed[0, 0] += 1
    assert are_congruent(Shape(voxels), Shape(voxels[::-1] + 7))
    assert not are_congruent(Shape(voxels), Shape(changed))


@pytest.mark.parametrize(
    ("precision", "step"), [("%.4f", 1e-4), ("%.6f", 1e-6), ("%.5g", 1e-4), (np.float16, 2**-8)]
)
def test_rounding_is_read_from_the_values(precision, step):
    points = store_as(np.random.default_rng(0).uniform(-5, 5, (200, 3)), precision)
    assert estimate_rounding(points, 2.0).error == pytest.approx(
        step * 3**0.5 / 2, rel=0.01, abs=2e-6
    )


@given(seed=SEEDS)
def test_coverage_finds_a_missing_triangle_that_has_no_vertex_of_its_own(seed):
    mesh = trimesh.creation.icosphere(1)
    fine = mesh.subdivide().subdivide().triangles
    missing_index = seed % len(fine)
    assert find_uncovered_point(build_triangle_index(fine), mesh.triangles, 1e-12) is None
    index = build_triangle_index(np.delete(fine, missing_index, axis=0))
    witness = find_uncovered_point(index, mesh.triangles, 1e-12)
    closest = trimesh.triangles.closest_point(fine[[missing_index]], [witness])[0]
    np.testing.assert_allclose(closest, witness, atol=1e-9)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (trimesh.creation.box([400, 300, 1]), trimesh.creation.box([400, 300, 3])),
        (trimesh.creation.cylinder(5, 1000), trimesh.creation.box([10, 10, 1000])),
        (SOLIDS["chair"], as_trimesh(joined(CHAIR, from_boxes([(0, 0, 0, 0.1, 0.1, 0.1)])))),
        (SOLIDS["chair"], as_trimesh(Shape(CHAIR.points * [-1, 1, 1], CHAIR.faces))),
        (SOLIDS["chair"], as_trimesh(Shape(np.vstack([CHAIR.points, [9, 9, 9]]), CHAIR.faces))),
    ],
    ids=["sheet thickness", "bar section", "tiny part", "mirror", "loose vertex"],
)
def test_a_different_part_is_not_dropped(first, second):
    source = m40clean.Arrays([first, second])
    result = audit(source)
    assert [pair.match.exact for pair in result.pairs] == [False]
    assert not result.edits


def test_two_objects_on_one_ground_plane_are_not_the_same():
    ground = from_boxes([(-2000, -2000, -1, 4000, 4000, 1)])
    lamp = from_boxes([(0, 0, 0, 5, 5, 190)])
    (pair,) = audit([joined(ground, CHAIR), joined(ground, lamp)]).pairs
    assert pair.match.relation == "near"
    assert pair.match.distance < 0.01 < 0.05 < pair.match.max_distance


def test_a_small_part_decides_the_pose_of_a_symmetric_shape():
    plate = from_boxes([(0, 0, 0, 400, 300, 20), (30, 40, 20, 3, 3, 30)])
    random = np.random.default_rng(0)
    copies = [Shape(plate.points + random.normal(0, 0.05, (16, 3)), plate.faces) for _ in range(6)]
    result = audit([moved(shape, similarity(seed)) for seed, shape in enumerate(copies)])
    assert [pair.match.relation for pair in result.pairs] == ["same"] * 15


@pytest.mark.parametrize(("has_crate", "relation"), [(True, "near"), (False, "same")])
def test_dense_scans_are_decided_at_their_full_density(has_crate, relation):
    room = from_boxes([(0, 0, 0, 600, 500, 280)])
    other = joined(room, from_boxes([(100, 100, 0, 30, 30, 30)])) if has_crate else room
    result = audit([scan(room, 100_000, 0), moved(scan(other, 100_000, 1), similarity(0))])
    assert [pair.match.relation for pair in result.pairs] == [relation]
    assert not result.edits


@pytest.mark.parametrize("count", [50, 1024, 20_000])
def test_a_cloud_is_exact_only_with_the_same_points(count):
    first, second = (
        scan(Shape(SOLIDS["cylinder"].vertices, SOLIDS["cylinder"].faces), count, s) for s in (0, 1)
    )
    copy = np.float32(move_nearby(first[::-1], 0))
    assert list_drops(audit([first, copy, second, first[1:]])) == [("1", "0")]


def test_the_keeper_is_the_richest_member_of_the_latest_split():
    shapes = [scan(CHAIR, 1024, 0), scan(CHAIR, 2000, 1), CHAIR, scan(DESK, 1024, 0), DESK]
    result = audit(m40clean.Arrays(shapes, splits=["train"] * 3 + ["val", "train"]))
    assert [[item.id for item in group] for group in result.groups] == [["2", "1", "0"], ["3", "4"]]
    assert not result.edits


def paint(mesh, colors):
    painted = mesh.copy()
    painted.visual.vertex_colors = np.uint8(colors)
    return painted


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb"])
def test_colors_follow_their_vertices_through_any_symmetry(suffix):
    cube, colors = SOLIDS["cube"], np.random.default_rng(0).integers(0, 255, (8, 3))
    order = np.random.default_rng(1).permutation(8)
    reordered = trimesh.Trimesh(cube.vertices[order], np.argsort(order)[cube.faces], process=False)
    files = {
        "a.ply": paint(cube, colors),
        f"b.{suffix}": paint(reordered.apply_transform(similarity(0)), colors[order]),
        f"c.{suffix}": paint(cube, colors[[1, 0, 2, 3, 4, 5, 6, 7]]),
        f"d.{suffix}": cube,
    }
    result = audit(write_meshes(files))
    assert list_drops(result) == [(f"b.{suffix}", "a.ply")]
    assert all("colors" in f.message for f in result.findings if f.id[0] in "cd")


def test_normals_that_an_exporter_computed_are_no_difference():
    mesh = trimesh.creation.icosphere(1).apply_scale([1, 2, 3])
    custom = trimesh.Trimesh(
        mesh.vertices, mesh.faces, vertex_normals=np.roll(mesh.vertex_normals, 1, axis=1)
    )
    write_meshes({"a.stl": mesh})
    mesh.export("data/b.obj", include_normals=True)
    custom.export("data/c.obj", include_normals=True)
    result = audit("data")
    assert list_drops(result) == [("b.obj", "a.stl")]
    assert {pair.match.difference for pair in result.pairs} == {"", "normals"}


def write_can(name, texture, mesh=SOLIDS["chair"], extra=None):
    write_tree("data", {"desk/train/desk.off": DESK})
    faces = "".join("f {0}/{0} {1}/{1} {2}/{2}\n".format(*face) for face in mesh.faces + 1)
    vertices = "".join(
        f"v {x:.6f} {y:.6f} {z:.6f}\nvt {i / 99} 0\n" for i, (x, y, z) in enumerate(mesh.vertices)
    )
    files = {"model.obj": f"mtllib m.mtl\nusemtl a\n{vertices}{faces}", "t.png": texture}
    write_tree(
        f"data/can/train/{name}",
        files | {"m.mtl": "newmtl a\nmap_Kd -s 1 1 1 t.png\n"} | (extra or {}),
    )


def test_textures_and_side_files_count():
    write_can("a", "red")
    write_can("b", "red", as_trimesh(moved(CHAIR, similarity(0))))
    write_can("c", "green")
    write_can("d", "red", extra={"renders/0.png": "front"})
    write_can("e", "red", extra={"renders/0.png": "front"})
    write_can("f", "red", extra={"renders/0.png": "back"})
    result = audit("data")
    assert [(a.split("/")[2], b.split("/")[2]) for a, b in list_drops(result)] == [
        ("b", "a"),
        ("e", "d"),
    ]
    messages = {finding.id.split("/")[2]: finding.message for finding in result.findings}
    assert "materials or textures" in messages["c"]
    assert "side files" in messages["f"]


def test_build_refuses_a_drop_whose_texture_has_changed():
    write_can("a", "red")
    write_can("b", "red")
    audit("data")
    write_can("b", "green")
    with pytest.raises(m40clean.BadInput, match=r"no longer an exact copy.*textures"):
        m40clean.build("data", manifests="run/manifest.csv", out="clean")


def test_a_side_file_ties_a_cloud_to_its_order():
    points = scan(CHAIR, 500, 0)
    write_tree("data", {"a.seg": "1\n2\n", "b.seg": "1\n2\n", "c.seg": "1\n2\n"})
    for name, cloud in (("a", points), ("b", points), ("c", points[::-1])):
        np.save(f"data/{name}.npy", cloud)
    assert list_drops(audit("data")) == [("b.npy", "a.npy")]


def test_uninterpreted_content_needs_equal_bytes():
    document = json.loads(
        SOLIDS["chair"].scene().export(file_type="gltf", embed_buffers=True)["model.gltf"]
    )
    animated = json.dumps(document | {"animations": [{"name": "walk"}]})
    write_tree(
        "data",
        {
            "a.gltf": json.dumps(document),
            "b.gltf": animated,
            "c.gltf": animated,
            "d.gltf": animated + " ",
        },
    )
    assert list_drops(audit("data")) == [("c.gltf", "b.gltf")]


def test_per_point_arrays_follow_their_points():
    points, parts = np.float32(scan(CHAIR, 500, 0)), np.arange(500) % 7
    with h5py.File("train0.h5", "w") as file:
        file["data"] = [points, points[::-1], points, points[::-1]]
        file["pid"] = [parts, parts[::-1], parts + 1, parts]
        file["ids"] = [b"a", b"b", b"c", b"d"]
    result = audit("train0.h5")
    assert list_drops(result) == [("train0.h5:1", "train0.h5:0")]
    assert {pair.match.difference for pair in result.pairs} == {"", "pid"}


@pytest.mark.parametrize("suffix", ["npy", "xyz"])
def test_extra_columns_count_and_normals_rotate(suffix):
    points, faces = trimesh.sample.sample_surface(SOLIDS["chair"], 400, seed=0)
    normals, matrix, intensity = SOLIDS["chair"].face_normals[faces], similarity(0), np.arange(400)
    table = np.column_stack([points, normals, intensity])
    copy = np.column_stack([moved(points, matrix), normals @ matrix[:3, :3].T, intensity])[::-1]
    flipped, brighter = table.copy(), table.copy()
    flipped[0, 3:6] *= -1
    brighter[0, 6] += 1
    Path("data").mkdir()
    for name, values in zip("abcd", (table, copy, flipped, brighter), strict=True):
        (np.save if suffix == "npy" else np.savetxt)(f"data/{name}.{suffix}", values)
    assert list_drops(audit("data")) == [(f"b.{suffix}", f"a.{suffix}")]


def test_other_columns_of_a_table_count_but_ids_do_not():
    write_tree("data", dict.fromkeys(["a.off", "b.off", "c.off"], CHAIR))
    Path("data/all.csv").write_text("id,path,caption\n1,a.off,oak\n2,b.off,oak\n3,c.off,steel\n")
    result = audit("data/all.csv")
    assert list_drops(result) == [("b.off", "a.off")]
    assert result.pairs[1].match.difference == "the column caption"


@pytest.mark.parametrize("group_size", [4, 60])
def test_exact_copies_are_resolved_inside_a_larger_group(group_size):
    sizes = [from_boxes([(0, 0, 0, 10, 6, 8 + 1e-4 * index)]) for index in range(group_size)]
    shapes = [moved(shape, similarity(seed)) for seed, shape in enumerate(sizes * 3)]
    result = audit(m40clean.Arrays(shapes, ids=[f"{index:03}" for index in range(len(shapes))]))
    assert len(result.groups) == 1
    assert list_drops(result) == [
        (f"{index:03}", f"{index % group_size:03}") for index in range(group_size, len(shapes))
    ]


def test_no_held_out_object_is_dropped_automatically():
    splits = ["train", "val", "val", "test", "test"]
    assert list_drops(audit(m40clean.Arrays([CHAIR] * 5, splits=splits))) == [("0", "3")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.off,chair,train\nb.off,chair,test", "split of 'b.off' has changed"),
        ("a.off,chair,train\nb.off,stool,train", "label of 'b.off' has changed"),
        ("a.off,stool,train\nb.off,chair,train", "label of 'a.off' has changed"),
    ],
)
def test_build_refuses_a_drop_whose_split_or_label_has_changed(row, cause):
    table = "path,label,split\na.off,chair,train\nb.off,chair,train\n"
    write_tree("data", {"a.off": CHAIR, "b.off": CHAIR, "all.csv": table})
    audit("data/all.csv")
    Path("data/all.csv").write_text(f"path,label,split\n{row}\n")
    with pytest.raises(m40clean.BadInput, match=cause):
        m40clean.build("data/all.csv", manifests="run/manifest.csv", out="clean")


def test_a_label_audit_writes_no_drops():
    source = m40clean.Arrays([CHAIR, CHAIR], ["chair"] * 2, ["train", "test"])
    assert not audit(source, checks="labels").edits


def test_leakage_flags_and_counts_same_and_near():
    box, thicker = (from_boxes([(0, 0, 0, 10, depth, 8)]) for depth in (6, 6.3))
    result = audit(m40clean.Arrays([CHAIR, CHAIR, box, thicker], splits=["train", "test"] * 2))
    assert [finding.id for finding in result.found("leakage")] == ["1", "3"]
    assert result.record["leaks"] == {"same": 1, "near": 1}


def test_the_format_is_part_of_the_cache_key():
    write_tree("data", {"good.off": CHAIR, "bad.ply": CHAIR, "other.off": DESK})
    audit("data")
    first_tables = audit_tables("run")
    assert [finding.id for finding in audit("data").findings] == ["bad.ply"]
    assert audit_tables("run") == first_tables


def test_the_layout_of_an_array_is_part_of_the_cache_key():
    values = np.float32(scan(CHAIR, 600, 0))
    Path("data").mkdir()
    for name, width in (("train0.h5", 3), ("train1.h5", 6)):
        with h5py.File(f"data/{name}", "w") as file:
            file["data"] = values.reshape(1, -1, width)
    assert not audit("data").edits


def test_a_second_audit_compares_nothing_again():
    stages = set()
    source = [CHAIR, moved(CHAIR, similarity(0))]
    audit(source)
    assert len(audit(source, progress=lambda stage, *_: stages.add(stage)).edits) == 1
    assert "Proving copies" not in stages


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return m40clean.demo(tmp_path_factory.mktemp("demo") / "run")


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_does_not_depend_on_the_others(demo, check):
    shutil.copytree(demo.audit.folder, "run")
    result = m40clean.audit(demo.data, "run", checks=check)
    assert result.scores[check] == demo.audit.scores[check]
    assert result.found(check) == demo.audit.found(check)
