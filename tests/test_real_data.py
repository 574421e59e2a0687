"""The headline results, on real ModelNet data. Skipped where that is not at hand."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, ROOT, read_release, rows

import m40clean
from m40clean.geometry.heading import quarter_turns
from m40clean.shapes import rotation
from m40clean.tables import write_table

TRUTH = DATA / "surface_pairs.csv"
UP = np.array([0.0, 1.0, 0.0])


@pytest.fixture(scope="module")
def release(real):
    return real / "modelnet40_ply_hdf5_2048"


@pytest.fixture(scope="module")
def whole(release, tmp_path_factory):
    return m40clean.audit(release, tmp_path_factory.mktemp("whole") / "run")


def duplicates(file, truth=None):
    return m40clean.evaluate(file, truth)["scores"]["duplicates"]


def test_the_manifests_are_the_released_labels(real):
    ours = [row for version in ("v2", "v3") for row in rows(ROOT / f"manifests/{version}.csv")]
    theirs = rows(DATA / "released/relabel_vfinal.csv")
    assert {row["id"]: row["value"] or "discard" for row in ours} == {
        row["obj_id"]: row["new_label"] for row in theirs
    }
    assert {row["id"] for row in rows(ROOT / "manifests/v1.csv")} == {
        row["obj_id"] for row in rows(DATA / "released/duplicates_vfinal.csv")
    }


def test_v4_is_frozen(release):
    """A failure here means that v4 has changed, which it must never do."""
    built = m40clean.build(release, "v4")
    turned = json.loads((built.folder / "m40clean_build.json").read_text())["turned"]
    assert turned == {
        "tv_stand_0280": "y:270",
        "tv_stand_0282": "y:270",
        "tv_stand_0289": "y:90",
        "tv_stand_0290": "y:90",
        "tv_stand_0292": "y:270",
        "tv_stand_0303": "y:270",
        "tv_stand_0308": "y:270",
        "tv_stand_0318": "y:270",
        "tv_stand_0320": "y:90",
        "tv_stand_0321": "y:270",
        "tv_stand_0335": "y:90",
        "tv_stand_0341": "y:270",
        "tv_stand_0346": "y:90",
        "tv_stand_0359": "y:90",
    }
    assert (
        built.content["all"]["sha256"]
        == "446f376863c12f44b7fbad723827f517a9bdca2e63419afca93e6e0db0790646"
    )


def test_v4_undoes_planted_quarter_turns(release):
    def aligned(cloud):
        """The long side along x, and the heavier long side at the back."""
        width, _, depth = np.ptp(cloud, axis=0)
        cloud = cloud @ rotation(UP, 90 * (depth > width)).T
        return (
            cloud
            @ rotation(UP, 180 * (2 * cloud[:, 2].mean() > cloud[:, 2].max() + cloud[:, 2].min())).T
        )

    train, test = (
        [aligned(c) for i, c in zip(t["id"], t["data"], strict=True) if i.startswith("tv_stand")]
        for t in (read_release(release, split) for split in ("train", "test"))
    )
    assert np.count_nonzero(quarter_turns(test, train)) <= 0.02 * len(test)
    oblong = [cloud for cloud in test if np.ptp(cloud[:, 0]) > 1.15 * np.ptp(cloud[:, 2])]
    for degrees in (90, 270):
        turns = quarter_turns([cloud @ rotation(UP, degrees).T for cloud in oblong], train)
        assert turns.count(360 - degrees) >= 0.9 * len(oblong)


@pytest.mark.whole_copy
def test_duplicates_of_the_whole_copy(whole):
    released = duplicates(whole.folder)
    assert released["recall"] >= 0.9 and released["claims"] <= 1500
    assert duplicates(whole.folder, TRUTH)["f1"] >= 0.95


@pytest.mark.whole_copy
def test_the_manifest_takes_no_groups_last_member(release, whole):
    before, after = (
        set(m40clean.load(release, "v4", None, extra).ids)
        for extra in ([], [m40clean.export(whole.folder, drop="same").file])
    )
    groups = [{item.id for item in group} for group in whole.groups]
    assert len(after) < len(before) and all(after & group for group in groups if before & group)


@pytest.mark.whole_copy
def test_the_released_faults_are_found(whole):
    flat = {finding.id for finding in whole.found("flat") if finding.split == "test"}
    assert {
        row["id"] for row in rows(ROOT / "manifests/v2.csv") if row["kind"] == "flat"
    } <= flat and len(flat) <= 16
    for column, target, least in (
        ("oddness", "scene, corrupt or no class", 8),
        ("labels", "label errors", 16),
    ):
        ranked = m40clean.evaluate(whole.folder / "scores.csv", column=column)
        assert ranked["scores"][target]["in_top_100"] >= least
    assert (whole.folder / "report.html").stat().st_size < 15e6


def test_meshes(real):
    m40clean.audit(real / "ModelNet10", "run", checks="duplicates", embedder="none")
    pairs = [
        (row["a"], row["b"], row["relation"] if float(row["max_distance"] or 0) < 0.05 else "near")
        for row in rows(TRUTH)
    ]
    write_table(Path("truth.csv"), ["a", "b", "relation"], pairs)
    scores = m40clean.evaluate("run", "truth.csv")["scores"]["duplicates"]
    assert scores["precision"] >= 0.99
    assert scores["recall"] >= 0.99


def test_no_catalog_part_is_dropped_for_another(real):
    with tarfile.open(DATA / "archives/cad_parts.tar.xz") as archive:
        archive.extractall(filter="data")
    result = m40clean.audit("cad_parts", "run", checks="duplicates", embedder="none")
    assert [edit.checksum == edit.keeper_checksum for edit in result.edits] == [True] * 4
