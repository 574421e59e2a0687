import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import manifest, meshes, rows, scan, snapshot, write_tree

import m40clean
from m40clean import BadInput
from m40clean.datasets import open_path, open_source

A, B, C = meshes(3)
CLUTTER = {".DS_Store": "x", "__MACOSX/chair/._a.off": "x", "README.txt": "1 2 3"}


@pytest.mark.parametrize(
    ("layout", "items"),
    [
        (
            "class/split/file",
            [("chair/Train/a.off", "chair", "train"), ("desk/test/b.OFF", "desk", "test")],
        ),
        ("class/split/file", [("chair/train/a.off", "chair", "train")]),
        (
            "class/split/file",
            [("wrap/chair/train/a.off", "chair", "train"), ("wrap/desk/val/b.off", "desk", "val")],
        ),
        (
            "split/class/file",
            [("training/chair/a.off", "chair", "train"), ("validation/desk/b.off", "desk", "val")],
        ),
        (
            "split/class/file",
            [
                ("wrap/test/chair/a.off", "chair", "test"),
                ("wrap/train/desk/b.off", "desk", "train"),
            ],
        ),
        (
            "class/file",
            [("chair/a.off", "chair", ""), ("night_stand/1/model.off", "night_stand", "")],
        ),
        ("class/file", [("wrap/chair/a.off", "chair", ""), ("wrap/desk/a.off", "desk", "")]),
        ("split/file", [("test/a.off", "", "test"), ("train/a.off", "", "train")]),
        ("file", [("a.off", "", ""), ("chair_0001.off", "", "")]),
    ],
)
def test_trees_and_their_zips(layout, items):
    root = write_tree("tree", {item[0]: A for item in items} | CLUTTER)
    for source in (root, shutil.make_archive("zipped", "zip", ".", "tree")):
        with open_source(source) as dataset:
            assert (dataset.layout, dataset.items, dataset.up) == (layout, items, "z")


def test_modelnet_files_keep_the_releases_ids():
    write_tree(
        "tree", {"night_stand/train/night_stand_0001.off": A, "night_stand/train/mine.off": B}
    )
    assert list(open_path(Path("tree")).positions) == [
        "night_stand/train/mine.off",
        "night_stand_0001",
    ]


def test_notes_are_not_clouds_but_a_garbled_cloud_is():
    write_tree("meshes", {"chair/a.off": A, "chair/sources.txt": "from a shop\n"})
    write_tree("clouds", {"chair/a.txt": "1,2,3\n4,5,6\n", "chair/b.txt": "", "list.txt": "a\nb\n"})
    assert list(open_path(Path("meshes")).positions) == ["chair/a.off"]
    clouds = open_path(Path("clouds"))
    assert list(clouds.positions) == ["chair/a.txt", "chair/b.txt"] and clouds.up == "y"


@pytest.mark.parametrize("pattern", ["{}/train/{}", "train/{}/{}", "{}/{}"])
def test_a_tree_builds_back_in_its_own_form(pattern):
    name = pattern.format
    shapes = {name("chair", "a.off"): A, name("chair", "b.off"): B, name("chair", "c.off"): C}
    shapes |= {name("chair", "d.off"): A, name("desk", "a.off"): C, "LICENSE": "mine"}
    before = snapshot(write_tree("tree", shapes))
    edits = [
        f"{name('chair', file)},{edit},"
        for file, edit in (
            ("a.off", "relabel,desk"),
            ("b.off", "relabel,desk"),
            ("c.off", "drop,"),
            ("d.off", "scale,2"),
        )
    ]
    folder = m40clean.build("tree", manifests=manifest(*edits)).folder
    after, copy = snapshot(folder), open_path(folder)
    assert folder == Path("data/tree_clean") and snapshot("tree") == before
    assert [item.label for item in copy.items] == ["chair", "desk", "desk", "desk"]
    for old, new in [
        ("desk/a.off", "desk/a.off"),
        ("chair/b.off", "desk/b.off"),
        ("chair/a.off", "desk/from_chair/a.off"),
    ]:
        assert after[name(*new.split("/", 1))] == before[name(*old.split("/"))]
    assert after["LICENSE"] == b"mine"
    assert rows(folder / "m40clean_edits.csv")[1]["new_id"] == name("desk", "b.off")
    centre = (A.points.min(axis=0) + A.points.max(axis=0)) / 2
    np.testing.assert_allclose(copy.read(0).points, 2 * A.points - centre, atol=1e-5)


def test_materials_follow_a_relabelled_mesh_and_overwrite_nothing():
    triangle = "mtllib look.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"
    files = {
        "chair/a.obj": triangle,
        "chair/look.mtl": "map_Kd wood.png\n",
        "chair/wood.png": "oak",
    }
    write_tree("tree", files | {"desk/b.obj": triangle, "desk/look.mtl": "Kd 1 1 1\n"})
    after = snapshot(m40clean.build("tree", manifests=manifest("chair/a.obj,relabel,desk,")).folder)
    assert after["desk/from_chair/wood.png"] == b"oak" and after["desk/look.mtl"] == b"Kd 1 1 1\n"


def test_a_csv_of_paths():
    write_tree("set", {"m/a.off": A, "m/b.off": B, "m/c.off": C})
    text = "File;Class;Split;note\nm\\a.off;chair;Train;x\n./m/b.off;desk;test;y\nm/c.off;Desk;;\nm/lost.off;desk;test;\n"
    Path("set/list.csv").write_text(text)
    result = m40clean.audit("set/list.csv", embedder="none")
    assert result.record["source"]["classes"] == 2
    assert [(f.id, f.check) for f in result.findings] == [("m/lost.off", "corrupt")]
    with pytest.raises(BadInput, match=r"'m/lost\.off' is missing"):
        m40clean.build("set/list.csv", manifests=manifest())
    edits = manifest("m/a.off,relabel,desk,", "m/c.off,drop,,", "m/lost.off,drop,,")
    for source in ("set/list.csv", shutil.make_archive("zipped", "zip", "set")):
        folder = m40clean.build(source, manifests=edits).folder
        assert open_path(folder).items == [
            ("m/a.off", "desk", "train"),
            ("m/b.off", "desk", "test"),
        ]
        assert (folder / "list.csv").read_text() == (
            "File;Class;Split;note\nm\\a.off;desk;Train;x\n./m/b.off;desk;test;y\n"
        )
    with pytest.raises(BadInput, match="inside the source"):
        m40clean.build("set/list.csv", manifests=edits, out="set/m/clean")


def test_paths_that_leave_a_csvs_folder_stay_inside_the_copy():
    write_tree("far", {"a.off": A, "b/a.off": B})
    write_tree("lists", {"all.csv": f"path\n../far/a.off\n{Path('far/b/a.off').resolve()}\n"})
    before = snapshot("far")
    folder = m40clean.build(
        "lists/all.csv", manifests=manifest("../far/a.off,scale,2,"), out="clean"
    ).folder
    assert list(open_path(folder).positions) == ["a.off", "b/a.off"] and snapshot("far") == before


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,split\na.off,dev\n", "line 2: the split 'dev'"),
        ("path\na.off\n./a.off\n", "line 3: lists 'a.off' again"),
        ("path\nelsewhere.off\n", "none of its files exist"),
        ("name,label\na.off,x\n", "no header"),
        ("path\n", "holds no shapes"),
    ],
)
def test_a_bad_csv_of_paths(text, cause):
    write_tree(".", {"a.off": A, "list.csv": text})
    with pytest.raises(BadInput, match=cause):
        open_path(Path("list.csv"))


def test_scanobjectnn():
    Path("h5_files/main_split").mkdir(parents=True)
    for name in ("training_objectdataset", "test_objectdataset", "test_objectdataset_augmentedrot"):
        with h5py.File(f"h5_files/main_split/{name}.h5", "w") as file:
            file["data"] = np.float32([scan(shape, 50, 0) for shape in (A, B, C)])
            file["label"], file["mask"] = np.int32([0, 4, 14]), np.arange(150.0).reshape(3, 50)
            file["meta/scale"], file.attrs["by"] = 2.5, "someone"
    with pytest.raises(BadInput, match="2 variants of ScanObjectNN"):
        open_path(Path("h5_files"))
    edits = manifest("test_objectdataset.h5:0,drop,,", "test_objectdataset.h5:2,relabel,sink,")
    folder = m40clean.build("h5_files/main_split/training_objectdataset.h5", manifests=edits).folder
    assert open_path(folder).items[2:] == [
        ("training_objectdataset.h5:2", "toilet", "train"),
        ("test_objectdataset.h5:1", "chair", "test"),
        ("test_objectdataset.h5:2", "sink", "test"),
    ]
    with h5py.File(folder / "test_objectdataset.h5") as file:
        assert file["label"][:].tolist() == [4, 12] and file["label"].dtype == np.int32
        assert (file["mask"][0, 0], file["meta/scale"][()], file.attrs["by"]) == (
            50,
            2.5,
            "someone",
        )


def test_arrays_build_into_a_listed_folder():
    source = m40clean.Arrays(
        [(A.points, A.faces), scan(B, 50, 0), C], [1, 2, 2], ["train", "test", "test"]
    )
    copy = open_path(m40clean.build(source, manifests=manifest("1,relabel,1,", "2,drop,,")).folder)
    assert [item[1:] for item in copy.items] == [("1", "train"), ("1", "test")]
    np.testing.assert_array_equal(copy.read(0).faces, A.faces)
    assert m40clean.load(source, None, None, points=40)[2][0].shape == (40, 3)
    with pytest.raises(BadInput, match="1 labels for 3 shapes"):
        m40clean.Arrays([A, B, C], ["chair"])


def test_bad_sources():
    Path("empty").mkdir()
    write_tree(".", {"cut.zip": "PK", "one.off": A, "text.h5": "hello"})
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr("set/train0.h5", "hello")
    for source, cause in [
        ("nowhere", "nowhere: no such file"),
        ("empty", "empty: holds no HDF5 shards"),
        ("cut.zip", "cut.zip: is truncated"),
        ("one.off", "a source is a folder"),
        ("text.h5", "text.h5: is truncated, damaged or not HDF5"),
        ("bad.zip", "^bad.zip/set/train0.h5: is truncated"),
    ]:
        with pytest.raises(BadInput, match=cause):
            m40clean.audit(source)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_hdf5_that_the_caller_has_open(mode):
    with h5py.File("clouds.h5", "w") as file:
        file["data"] = np.array([scan(shape, 50, 0) for shape in (A, B)])
    with h5py.File("clouds.h5", mode):
        built = m40clean.build("clouds.h5", manifests=manifest("clouds.h5:0,drop,,"))
    assert built.content["all"]["objects"] == 1
