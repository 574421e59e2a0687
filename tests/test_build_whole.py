"""A build carries everything that belongs to an object or to the dataset."""

import base64
import json
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh
from helpers import cli, manifest, meshes, rows, scan, snapshot, write_release, write_tree
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import m40clean
from m40clean import BadInput, formats
from m40clean.datasets import open_path
from m40clean.shapes import Motion, rotation
from m40clean.synthetic import off_text

CHAIR, DESK, SHELF = meshes(3)
TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 2 0\nf 1 2 3\n"
QUARTER_TURN = Motion(rotation(np.array([0.0, 0.0, 1.0]), 90), np.zeros(3))
DOCUMENTS = ["LICENSE", "README.md", "meta.json", "CITATION.cff"]
EXTRA_FILES = [".gitattributes", "docs/a b.pdf", "lists/all.json", "chair/cover.png", "x/.hidden"]


def read_build(directory):
    return {name: data for name, data in snapshot(directory).items() if "m40clean_" not in name}


def build(source, *edits, **options):
    return m40clean.build(source, manifests=manifest(*edits), out="clean", **options)


def write_layout(root, layout, random):
    """Write a small dataset, and return what to pass as the source."""
    objects = [
        (f"{label}_{index:04}", label, split, shape)
        for index, shape in enumerate(meshes(6, int(random.integers(99))), start=1)
        for label, split in [(("chair", "desk")[index % 2], ("train", "test")[index % 3 == 0])]
    ]
    if layout == "hdf5":
        shards = {
            f"{s}0": [(i, c, scan(m, 16, 0)) for i, c, t, m in objects if t == s]
            for s in ("train", "test")
        }
        write_release(root, shards, ["chair", "desk"])
        shutil.copyfile(root / "ply_data_train0.h5", root / "ply_data_val0.h5")
    elif layout == "resampled":
        files = {f"{c}/{i}.txt": "1,2,3,0,0,1\n4,5,6,0,1,0\n" for i, c, *_ in objects}
        files |= {
            f"modelnet10_{s}.txt": "\r\n".join(o[0] for o in objects if o[2] == s)
            for s in ("train", "test")
        }
        write_tree(
            root, files | {"modelnet10_shape_names.txt": "chair\ndesk", "desk/desk_0001.seg": "1"}
        )
    elif layout == "table":
        separator = random.choice([",", ";", "\t"])
        table = [["Path", "Class", "energy", "seg"]] + [
            [f"m/{i}.off", c, "-1.5e-05", f"seg/{i}.seg"] for i, c, *_ in objects
        ]
        files = {f"m/{i}.off": m for i, _, _, m in objects} | {
            f"seg/{o[0]}.seg": "1" for o in objects
        }
        text = "\ufeffMy parts\r\n\r\n" + "".join(separator.join(row) + "\r\n" for row in table)
        write_tree(root, files | {"all.tsv": text, "m/desk_0001.png": "a render"})
        return root / "all.tsv"
    else:
        write_tree(root, {layout.format(id=i, label=c, split=s): m for i, c, s, m in objects})
    return root


@pytest.mark.parametrize(
    "layout",
    [
        "{label}/{split}/{id}.off",
        "{split}/{label}/{id}/model.off",
        "{id}.off",
        "hdf5",
        "resampled",
        "table",
    ],
)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 999), is_zipped=st.booleans())
def test_a_build_without_edits_equals_its_source(layout, seed, is_zipped):
    random, directory = np.random.default_rng(seed), Path(tempfile.mkdtemp(dir="."))
    source = write_layout(directory / "source", layout, random)
    names = DOCUMENTS if layout == "table" else DOCUMENTS + EXTRA_FILES
    write_tree(
        directory / "source", {name: str(random.random()) for name in random.choice(names, 4)}
    )
    if is_zipped:
        source = shutil.make_archive(str(directory / "archive"), "zip", directory, "source")
    built = m40clean.build(source, out=directory / "clean")
    assert read_build(built.folder) == snapshot(directory / "source")
    assert not built.notes


def test_a_table_brings_its_own_files_and_not_its_whole_directory():
    table = 'path,label,energy,front,seg\n-a.off,x,-1.5e-05,-z,\n"b.off", y ,"=1",+y,seg/b.seg\nc.off,x,1,,seg/c.seg\n'
    files = {
        "-a.off": CHAIR,
        "b.off": DESK,
        "c.off": SHELF,
        "unlisted.off": CHAIR,
        "unlisted.png": "",
    }
    files |= {
        "seg/b.seg": "1",
        "seg/c.seg": "2",
        "seg/other.seg": "3",
        "c.png": "",
        "LICENSE": "mine",
    }
    write_tree("source", files | {"labels.csv": table})
    after = read_build(build("source/labels.csv", "-a.off,relabel,y,", "c.off,drop,,").folder)
    assert sorted(after) == ["-a.off", "LICENSE", "b.off", "labels.csv", "seg/b.seg"]
    assert (
        after["labels.csv"].decode()
        == table.replace(".off,x,-", ".off, y ,-").partition("c.off")[0]
    )


def test_side_files_go_with_their_object_and_shared_ones_stay():
    files = {f"chair/{name}.obj": f"mtllib shared.mtl {name}.mtl\n{TRIANGLE}" for name in "abc"}
    files |= {f"chair/{name}.mtl": f"map_Bump -bm 2 maps\\{name} 1.PNG\n" for name in "abc"}
    files |= {f"chair/maps/{name} 1.png": name for name in "abc"}
    files |= {f"chair/{name}_top.jpg": name for name in "abc"}
    files |= {f"renders/chair/{name}.png": name for name in "abc"}
    write_tree("source", files | {"chair/shared.mtl": "Kd 1 1 1\n", "desk/d.obj": TRIANGLE})
    after = read_build(build("source", "chair/a.obj,drop,,", "chair/b.obj,relabel,desk,").folder)
    own_files = ["{}/{}.obj", "{}/{}.mtl", "{}/maps/{} 1.png", "{}/{}_top.jpg", "renders/{}/{}.png"]
    expected = [
        name.format(*pair) for pair in (("desk", "b"), ("chair", "c")) for name in own_files
    ]
    assert sorted(after) == sorted([*expected, "chair/shared.mtl", "desk/shared.mtl", "desk/d.obj"])


def test_an_object_directory_moves_whole_and_merges_with_no_other():
    names = ["chair/1/model.off", "chair/1/views/0.png", "chair/2/model.off", "chair/2/notes.json"]
    write_tree(
        "source", {n: CHAIR if n.endswith("off") else n for n in [*names, "desk/1/mesh.off"]}
    )
    built = build("source", "chair/1/model.off,relabel,desk,", "chair/2/model.off,drop,,")
    assert sorted(read_build(built.folder)) == [
        "desk/1/mesh.off",
        "desk/from_chair/1/model.off",
        "desk/from_chair/1/views/0.png",
    ]


def test_what_is_not_carried_or_is_out_of_date_is_listed():
    files = {
        "x/a.obj": f"mtllib ../../outside.mtl\n{TRIANGLE}",
        "x/b.off": DESK,
        ".git/HEAD": "main",
    }
    write_tree("source", files | {"train.txt": "x/a\nx/b\n"})
    Path("outside.mtl").write_text("Kd 1 1 1\n")
    process = cli("build", "source", "--manifest", manifest("x/b.off,drop,,"), "--out", "clean")
    notes = json.loads(Path("clean/m40clean_build.json").read_text())["notes"]
    names = {Path(note["file"]).name: note["copied"] for note in notes}
    assert names == {"outside.mtl": False, ".git": False, "train.txt": True}
    assert all(name in process.stdout for name in names)


def test_hdf5_rows_follow_their_objects_and_other_arrays_stay_whole():
    Path("source").mkdir()
    for name in ("train0.h5", "val_subset_of_something.hdf5.bak", "extra/train0.h5"):
        Path("source", name).parent.mkdir(exist_ok=True)
        with h5py.File(f"source/{name}", "w") as file:
            file["data"] = np.float32([scan(CHAIR, 20, seed) for seed in range(6)])
            file["label"], file["class_names"] = np.arange(6), [b"a", b"b", b"c", b"d", b"e", b"f"]
            file["meta/vertex_normals"] = np.tile([[1.0, 0, 0], [np.nan] * 3], (6, 10, 1))
            file["names"], file["alias"] = [f"row {n}" for n in range(6)], h5py.SoftLink("/label")
            file.attrs["sources"], file["meta"].attrs["unit"] = np.arange(6, dtype="u1"), "mm"
            file["table"], file["data"].attrs["origin"] = np.eye(4), np.float32([1, 2, 3])
    built = build("source", "train0.h5:0,drop,,", "train0.h5:1,rotate,z:90,")
    with h5py.File(built.folder / "train0.h5") as file:
        assert file["alias"][:].tolist() == file.attrs["sources"].tolist() == [1, 2, 3, 4, 5]
        assert file["names"].asstr()[0] == "row 1"
        assert (len(file["class_names"]), file["table"].shape) == (6, (4, 4))
        assert (file["meta"].attrs["unit"], file["data"].attrs["origin"].dtype) == ("mm", "f4")
        np.testing.assert_array_equal(file["meta/vertex_normals"][0, :2], [[0, 1, 0], [np.nan] * 3])
    assert [(note.file, note.copied) for note in built.notes] == [("extra/train0.h5", False)]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.obj", "v 1 0 0\nvn nan nan nan\nvn 1 0 0\n", "v 0 1 0\nvn nan nan nan\nvn 0 1 0\n"),
        ("a.off", "NOFF\n1 0 0\n1 0 0 nan nan nan\n", "NOFF\n1 0 0\n0 1 0 nan nan nan\n"),
        (
            "a.xyz",
            "1 0 0 9 9 9 -1 0 0\n3 0 0 9 9 9 nan nan nan\n",
            "0 1 0 9 9 9 0 -1 0\n0 3 0 9 9 9 nan nan nan\n",
        ),
        (
            "a.csv",
            "NormalX,NormalY,NormalZ,x,y,z\n2,0,0,1,0,0\n",
            "NormalX,NormalY,NormalZ,x,y,z\n0,2,0,0,1,0\n",
        ),
        (
            "a.xyz",
            "".join(f"{n} 0 0 1 0 0\n" for n in range(0, 10, 2)),
            "".join(f"0 {n} 0 1 0 0\n" for n in range(0, 10, 2)),
        ),
    ],
)
def test_a_rotation_turns_every_normal_and_nothing_else(name, before, after):
    assert formats.moved_bytes(Path(name), before.encode(), QUARTER_TURN).decode() == after


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_rotation_turns_the_face_normals_of_a_ply(encoding):
    header = f"ply\nformat {encoding} 1.0\nelement vertex 4\n"
    header += "".join(
        f"property float {name}\n" for name in ("x", "y", "z", "normal_x", "normal_y", "normal_z")
    )
    header += "element face 2\nproperty list uchar int vertex_indices\n"
    header += "".join(f"property float n{axis}\n" for axis in "xyz") + "end_header\n"

    def encode(x, y):
        vertices = [
            (0, 0, 0, x, y, 0),
            (0, 0, 1, x, y, 0),
            (-y, x, 1, x, y, 0),
            (-y, x, 0, x, y, 0),
        ]
        faces = [(4, 0, 1, 2, 3, x, y, 0), (3, 0, 1, 2, x, y, 0)]
        if encoding == "ascii":
            return (
                header + "".join(" ".join(map(str, r)) + "\n" for r in vertices + faces)
            ).encode()
        order = ">" if "big" in encoding else "<"
        body = [struct.pack(f"{order}6f", *v) for v in vertices]
        return b"".join(
            [header.encode(), *body, *(struct.pack(f"{order}B{f[0]}i3f", *f) for f in faces)]
        )

    assert formats.moved_bytes(Path("a.ply"), encode(1, 0), QUARTER_TURN) == encode(0, 1)


def test_a_rotation_turns_every_normal_array_of_an_npz():
    Path("source").mkdir()
    normals = np.tile(np.float32([1, 0, 0]), (len(CHAIR.faces), 1))
    np.savez(
        "source/a.npz", vertices=CHAIR.points, faces=CHAIR.faces, face_normals=normals, rgb=normals
    )
    with np.load(build("source", "a.npz,rotate,z:90,").folder / "a.npz") as arrays:
        assert arrays["face_normals"][0].tolist() == [0, 1, 0]
        assert arrays["rgb"][0].tolist() == [1, 0, 0]


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_a_rotated_pcd_keeps_its_fields_grid_and_viewpoint(encoding):
    header = (
        "VERSION 0.7\nFIELDS x y z _ rgba histogram normal_x normal_y normal_z\nSIZE 4 4 4 1 4 4 4 4 4\n"
        "TYPE F F F U U F F F F\nCOUNT 1 1 1 2 1 2 1 1 1\nWIDTH 1\nHEIGHT 3\nVIEWPOINT 5 6 7 1 0 0 0\n"
        f"POINTS 3\nDATA {encoding}\n"
    )

    def encode(x, y):
        points = [(x, y, 0), (np.nan,) * 3, (0, 0, 3)]
        records = [(*point, 0, 0, 2148540464, 11, 22, x, y, 0) for point in points]
        if encoding == "ascii":
            return (header + "".join(" ".join(map(str, r)) + "\n" for r in records)).encode()
        return header.encode() + b"".join(struct.pack("<3f2BI5f", *record) for record in records)

    assert formats.moved_bytes(Path("a.pcd"), encode(1, 0), QUARTER_TURN) == encode(0, 1)
    assert formats.read_shape(Path("a.pcd"), encode(1, 0)).points.tolist() == [[1, 0, 0], [0, 0, 3]]


def test_a_rotated_gltf_keeps_every_scene_valid():
    buffer = base64.b64encode(np.float32([[0, 0, 0], [1, 0, 0], [0, 2, 0]]).tobytes()).decode()
    document = {
        "buffers": [{"uri": f"data:;base64,{buffer}"}],
        "bufferViews": [{"buffer": 0}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 3}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "nodes": [{"mesh": 0}, {"mesh": 0}],
        "scenes": [{"nodes": [0]}, {"nodes": [0, 1]}],
    }
    built = build(write_tree("source", {"a.gltf": json.dumps(document)}), "a.gltf,rotate,z:90,")
    after = json.loads((built.folder / "a.gltf").read_text())
    assert [scene["nodes"] for scene in after["scenes"]] == [[2], [2, 3]]
    assert [node.get("children") for node in after["nodes"]] == [None, None, [0], [1]]


def test_an_edit_that_does_not_read_back_stops_the_build():
    Path("source").mkdir()
    np.save("source/a.npy", np.float16(scan(CHAIR, 50, 0)))
    with pytest.raises(BadInput, match=r"'a\.npy'.*non-finite"):
        build("source", "a.npy,scale,10000,")
    assert not Path("clean").exists()


def test_arrays_keep_their_colors():
    mesh = trimesh.creation.box()
    mesh.visual.vertex_colors = [255, 0, 0, 255]
    with np.load(build(m40clean.Arrays([mesh])).folder / "shapes/0000000.npz") as arrays:
        assert arrays["colors"].tolist() == [[255, 0, 0, 255]] * 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: Path("clean/LICENSE").write_text("MINE"), "LICENSE was edited"),
        (lambda: Path("clean/a.off").unlink(), r"a\.off was edited"),
        (lambda: Path("clean/notes.txt").write_text(""), "did not write"),
    ],
)
def test_an_edited_build_is_replaced_only_by_force(change, cause):
    build(write_tree("source", {"a.off": CHAIR, "LICENSE": "mine"}))
    change()
    before = snapshot("clean")
    with pytest.raises(BadInput, match=cause):
        build("source")
    assert snapshot("clean") == before
    assert read_build(build("source", force=True).folder) == snapshot("source")


def test_a_build_of_another_source_is_replaced_only_by_force():
    m40clean.build(write_tree("first/shapes", {"a.off": CHAIR}))
    m40clean.build(write_tree("first/shapes", {"b.off": SHELF}))
    second = write_tree("second/shapes", {"a.off": DESK})
    with pytest.raises(BadInput, match="build of another source"):
        m40clean.build(second)
    assert cli("build", second, "--force").returncode == 0
    assert Path("data/shapes_clean/a.off").read_text() == off_text(DESK)


def test_force_never_replaces_a_directory_that_is_no_build():
    write_tree("clean", {"thesis.tex": "mine"})
    with pytest.raises(BadInput, match="did not write"):
        build(write_tree("source", {"a.off": CHAIR}), force=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs any bytes in a file name")
@pytest.mark.parametrize(
    "name", [" b", "b ", os.fsdecode(b"b\xff"), "b\nc", "b\rc", "=b", "'b", '"b', "\tb"]
)
def test_build_accepts_every_id_that_an_audit_writes(name):
    files = {
        f"{name}/{name}.off": CHAIR,
        f"{name}/{name}2.off": CHAIR,
        "b/b.off": DESK,
        "b/b2.off": SHELF,
    }
    m40clean.audit(write_tree("source", files), "run", checks="duplicates", embedder="none")
    label = next(row["label"] for row in rows("run/objects.csv") if row["label"] != "b")
    relabel = manifest('b/b.off,relabel,"{}",'.format(label.replace('"', '""')))
    built = m40clean.build("source", manifests=[m40clean.export("run").file, relabel], out="clean")
    assert sorted(read_build(built.folder)) == sorted(
        [f"{name}/{name}.off", f"{name}/b.off", "b/b2.off"]
    )
    assert len(open_path(built.folder).classes) == 2
