import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import TURNED, cli, manifest, modelnet_clouds, read_release, rows, snapshot, write_tree

import m40clean
from m40clean import BadInput
from m40clean.datasets import open_path
from m40clean.shapes import Shape

SIZES = {
    "v0": (9840, 2468),
    "v1": (9350, 2433),
    "v2": (9350, 2419),
    "v3": (9350, 2413),
    "v4": (9350, 2413),
}


@pytest.fixture
def copy(modelnet):
    return Path(shutil.copytree(modelnet, "source"))


@pytest.mark.parametrize("version", SIZES)
def test_versions_have_their_sizes_and_keep_untouched_rows(modelnet, version):
    built = m40clean.build(modelnet, version)
    assert built.folder == Path("data", f"modelnet40_{version}")
    edited = {edit.id: edit.action for edit, _ in built.outcomes}
    classes = (modelnet / "shape_names.txt").read_text().split()
    for split, size in zip(("train", "test"), SIZES[version], strict=True):
        before, after = read_release(modelnet, split), read_release(built.folder, split)
        assert after["id"] == [i for i in before["id"] if edited.get(i) != "drop"]
        assert len(after["id"]) == built.content[split]["objects"] == size
        assert [entry.split("/")[0] for entry in after["entry"]] == [
            classes[n] for n in after["label"][:, 0]
        ]
        for key in ("data", "label", "normal", "faceId"):
            old, new = (t[key][[i not in edited for i in t["id"]]] for t in (before, after))
            assert (old.dtype, old.shape, old.tobytes()) == (new.dtype, new.shape, new.tobytes())


def test_v4_turns_points_with_their_normals_and_says_which(modelnet):
    folder = m40clean.build(modelnet).folder
    record = json.loads((folder / "m40clean_build.json").read_text())
    assert record["turned"] == {i: f"y:{degrees}" for i, degrees in TURNED.items()}
    before, after = read_release(modelnet, "test"), read_release(folder, "test")
    old, new = (table["id"].index("tv_stand_0270") for table in (before, after))
    for key in ("data", "normal"):
        x, y, z = before[key][old].T
        np.testing.assert_array_equal(after[key][new], np.stack([z, y, -x], axis=1))
    np.testing.assert_array_equal(after["faceId"][new], before["faceId"][old])
    assert after["entry"][after["id"].index("chair_0907")] == "stool/chair_0907.ply"
    edits = rows(folder / "m40clean_edits.csv")
    assert len(edits) == 525 + 14 + 36 + 3 and all(edit["reason"] for edit in edits)


def test_list_files_lead_to_the_copy_and_never_to_the_original(modelnet):
    shutil.copytree(modelnet, "data/modelnet40_ply_hdf5_2048")
    assert cli("build", "data/modelnet40_ply_hdf5_2048", "--version", "v2").returncode == 0
    total = 0
    for line in Path("data/modelnet40_v2/test_files.txt").read_text().split():
        with h5py.File(line, "r") as file:
            total += len(file["data"])
    assert total == 2419


def test_a_zip_gives_the_same_checksums_and_an_edit_other_ones(modelnet):
    archive = shutil.make_archive("release", "zip", modelnet.parent, modelnet.name)
    content = m40clean.build(modelnet, "v3", out="a").content
    assert m40clean.build(archive, "v3", out="b").content == content
    turned = m40clean.build(modelnet, "v4", out="a").content
    assert turned["train"] == content["train"] and turned["test"] != content["test"]


def test_load_gives_what_build_writes(modelnet):
    built = read_release(m40clean.build(modelnet).folder, "test")
    loaded = m40clean.load(modelnet, version="v4", split="test")
    loaded[0][0].zero_()
    points, labels = next(iter(torch.utils.data.DataLoader(loaded, batch_size=9999)))
    assert loaded.ids == built["id"] and labels.tolist() == built["label"][:, 0].tolist()
    assert points.numpy().tobytes() == built["data"].tobytes()
    assert m40clean.load(modelnet, "v1", "train", points=64)[0][0].shape == (64, 3)
    padded = m40clean.load(modelnet, points=129)[0][0]
    assert torch.equal(padded, torch.cat([points[0], points[0, :1]]))


def test_v4_of_the_off_tree():
    shapes = {}
    for item, cloud in modelnet_clouds(96):
        cloud = cloud[: 96 if item.label == "tv_stand" else 3][:, [0, 2, 1]] * [-50, 50, 50]
        faces = np.arange(len(cloud)).reshape(-1, 3)
        shapes[f"{item.label}/{item.split}/{item.id}.off"] = Shape(cloud, faces)
    before = snapshot(write_tree("ModelNet40", shapes))
    built = m40clean.build("ModelNet40", "v4")
    after = snapshot(built.folder)
    assert [built.content[split]["objects"] for split in ("train", "test")] == [9353, 2413]
    assert after["stool/test/chair_0907.off"] == before["chair/test/chair_0907.off"]
    assert {
        Path(name).stem for name in before if after.get(name, before[name]) != before[name]
    } == set(TURNED)
    copy = open_path(built.folder)
    assert copy.items[copy.positions["chair_0907"]].label == "stool"
    width, depth, _ = np.ptp(copy.read(copy.positions["tv_stand_0270"]).points, axis=0)
    assert width > 2 * depth


def test_v4_of_normal_resampled():
    files, lists = {}, {"train": "", "test": ""}
    for item, cloud in modelnet_clouds(64):
        points = cloud[: 64 if item.label == "tv_stand" else 2].tolist()
        files[f"{item.label}/{item.id}.txt"] = "".join(
            f"{x:.6f},{y:.6f},{z:.6f},1,0,0\n" for x, y, z in points
        )
        lists[item.split] += f"{item.id}\n"
    names = "\n".join(sorted({name.split("/")[0] for name in files}))
    side = {f"modelnet40_{split}.txt": text for split, text in lists.items()}
    side |= {
        "modelnet40_shape_names.txt": names,
        "modelnet10_shape_names.txt": "desk\ntable\n",
        "filelist.txt": "",
    }
    folder = m40clean.build(write_tree("resampled", files | side), "v4").folder
    test = (folder / "modelnet40_test.txt").read_text().split()
    new_ids = {row["id"]: row["new_id"] for row in rows(folder / "m40clean_id_map.csv")}
    assert len(test) == 2413 and len(new_ids) == 30 and new_ids["chair_0907"] == "stool_0111"
    assert set(new_ids.values()) <= set(test) and not set(new_ids) & set(test)
    assert (folder / "stool/stool_0111.txt").read_text() == files["chair/chair_0907.txt"]
    assert new_ids["piano_0236"] in (folder / "modelnet10_test.txt").read_text().split()
    assert all((folder / name).is_file() for name in (folder / "filelist.txt").read_text().split())
    assert np.loadtxt(folder / "tv_stand/tv_stand_0270.txt", delimiter=",")[0, 3:].tolist() == [
        0,
        0,
        -1,
    ]


def change_entries(folder, change):
    path = folder / "ply_data_test_1_id2file.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "ply_data_train2.h5").unlink(), "ply_data_train2.h5: is missing"),
        (
            lambda f: (p := f / "ply_data_test0.h5").write_bytes(p.read_bytes()[:99_999]),
            "test0.h5: is truncated",
        ),
        (
            lambda f: change_entries(f, lambda e: e[1:]),
            "id2file.json: has 419 ids, but ply_data_test1.h5 has 420",
        ),
        (lambda f: change_entries(f, lambda e: e[::-1]), "id2file.json: entry 0"),
        (lambda f: (f / "ply_data_test_1_id2file.json").unlink(), "needs the original ModelNet40"),
        (
            lambda f: (f / "ply_data_test_1_id2file.json").write_text("["),
            "id2file.json: not valid JSON",
        ),
        (lambda f: (f / "shape_names.txt").write_text("airplane\n"), "names no class"),
        (lambda f: (f / "shape_names.txt").unlink(), "shape_names.txt: is missing"),
    ],
)
def test_a_damaged_release_exits_with_2_and_the_cause(copy, damage, message):
    damage(copy)
    done = cli("build", copy, "--version", "v4")
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chair_9999,drop,,", "edits.csv, line 2: the source has no id 'chair_9999'"),
        ("chair_0001,drop,nobody,", "no keeper 'nobody'"),
        ("chair_0001,relabel,chairs,", "no class 'chairs'; the closest is 'chair'"),
    ],
)
def test_unknown_names_in_a_manifest(modelnet, line, message):
    with pytest.raises(BadInput, match=message):
        m40clean.build(modelnet, manifests=manifest(line))


def test_a_cleaned_copy_takes_no_second_version(modelnet):
    with pytest.raises(BadInput, match="525 of its objects are missing"):
        m40clean.build(m40clean.build(modelnet, "v1").folder, "v4")


def test_outputs_never_touch_the_source_or_other_files(copy):
    write_tree("mine", {"notes.txt": "keep"})
    Path("link").symlink_to(copy, target_is_directory=True)
    (m40clean.build(copy, "v0", out="used").folder / "model.txt").write_text("keep")
    before = snapshot(".")
    for out, cause in [
        (copy, "inside the source"),
        ("link/clean", "inside the source"),
        (".", "holds the source"),
        ("mine", "did not write, such as notes.txt"),
        ("used", "did not write, such as model.txt"),
        ("mine/notes.txt", "is a file"),
    ]:
        with pytest.raises(BadInput, match=cause):
            m40clean.build(copy, "v1", out=out)
    assert snapshot(".") == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_build_leaves_the_old_one_and_nothing_that_looks_finished(modelnet):
    script = """
import os, sys, m40clean
def progress(stage, done, total):
    if stage == "Writing" and done > 5000:
        os.kill(os.getpid(), 9)
m40clean.build(sys.argv[1], "v4", out=sys.argv[2], progress=progress)
"""
    before = snapshot(m40clean.build(modelnet, "v0", out="out/old").folder)
    for out in ("out/old", "out/new"):
        assert (
            subprocess.run([sys.executable, "-c", script, modelnet, out]).returncode
            == -signal.SIGKILL
        )
    assert snapshot("out/old") == before and not Path("out/new").exists()
    for out in ("out/old", "out/new"):
        m40clean.build(modelnet, out=out)
    assert sorted(path.name for path in Path("out").iterdir()) == ["new", "old"]
