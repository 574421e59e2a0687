"""What earlier releases stored. Each folder in `released` was written by the version it names."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, audit_tables, rows, snapshot

import m40clean
from m40clean.reviewing.workspace import open_workspace

RELEASES = ROOT / "tests/released"


def read_edits(path):
    """Return the rows without their reasons, and without drops that are not exact."""
    columns = ("id", "action", "value", "checksum", "keeper_checksum")
    return [[row[c] for c in columns] for row in rows(path) if "wider" not in row["id"]]


@pytest.mark.parametrize("stored", sorted(RELEASES.iterdir()), ids=lambda p: p.name)
def test_a_run_opens_whole_and_is_audited_again(stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    exported, before = read_edits("run/reviewed.csv"), audit_tables("run")
    for _ in range(2):
        (lookup,) = m40clean.query("run", "shapes/chair/test/b.off")
        assert {item.id for item, _ in lookup.twins} == {"chair/test/b.off", "chair/train/a.off"}
        nearest = open_workspace("run", "").neighbours("chair/test/b.off", 1)
        assert nearest[0][0] == "chair/train/a.off"
        assert read_edits(m40clean.export("run").file) == exported
        m40clean.audit("shapes", "run", embedder="none", checks="duplicates,leakage,flat")
    assert audit_tables("run")["groups.csv"] == before["groups.csv"]
    assert len(list(Path("run/m40clean-cache").glob("v*"))) == 1


def test_an_earlier_run_exports_only_drops_that_are_proved_exact():
    shutil.copytree(RELEASES / "0.5.0", ".", dirs_exist_ok=True)
    assert "desk/train/wider.off" in [row["id"] for row in rows("run/manifest.csv")]
    ids = [edit.id for edit in m40clean.export("run").preview.edits]
    assert ids == ["sofa/train/d.off", "chair/train/a.off"]
    assert len(m40clean.export("run", drop="same").preview.edits) == 3
    shutil.rmtree("shapes")
    assert [edit.id for edit in m40clean.export("run").preview.edits] == ["sofa/train/d.off"]


def test_an_earlier_manifest_builds_over_an_earlier_build():
    shutil.copytree(RELEASES / "0.5.0", ".", dirs_exist_ok=True)
    expected = snapshot("clean")
    # A checkout does not keep the order in which the files were written.
    Path("clean/m40clean_build.json").touch()
    m40clean.build("shapes", manifests="run/reviewed.csv", out="clean")
    actual = snapshot("clean")
    del actual["m40clean_build.json"], expected["m40clean_build.json"]
    assert actual == expected
