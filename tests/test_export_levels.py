"""`export --drop`, the commands that an audit prints, and what no command replaces."""

import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import cli, meshes, moved, rows, similarity, write_tree

import m40clean
from m40clean import BadInput
from m40clean.reviewing.decisions import Decision
from m40clean.reviewing.run import Run
from m40clean.synthetic import from_boxes

CHAIR, DESK, SHELF = meshes(3)
QUICK = {"checks": "duplicates,leakage", "embedder": "none"}
QUICK_OPTIONS = ("--checks", "duplicates", "--embedder", "none")
SHAPES = {
    "chair/test/a.off": CHAIR,
    "chair/train/exact.off": CHAIR,
    "chair/train/larger.off": moved(CHAIR, similarity(0, 2.0)),
    "box/test/a.off": from_boxes([(0, 0, 0, 10, 6, 8)]),
    "box/train/thicker.off": from_boxes([(0, 0, 0, 10, 6.3, 8)]),
}


@pytest.fixture
def result():
    return m40clean.audit(write_tree("my shapes", SHAPES), "run", **QUICK)


def list_dropped_names(level):
    edits = m40clean.export("run", drop=level).preview.edits
    return sorted(Path(edit.id).stem for edit in edits if edit.action == "drop")


def decide(queue, ids, answer, value=""):
    run = Run(Path("run"))
    run.log.add("ann", [Decision(queue, ids, tuple(map(run.checksums.get, ids)), answer, value)])


@pytest.mark.parametrize(
    ("level", "expected"),
    [("exact", ["exact"]), ("same", ["exact", "larger"]), ("near", ["exact", "larger", "thicker"])],
)
def test_each_level_drops_what_the_audit_announced(result, level, expected):
    assert list_dropped_names(level) == expected
    assert result.record["drops"][level] == len(expected)


@pytest.mark.parametrize(
    "decision",
    [
        ("duplicates", ("chair/test/a.off", "chair/train/larger.off"), "different"),
        ("scale", ("chair/train/larger.off",), "keep"),
        ("scale", ("chair/train/larger.off",), "scale", "0.5"),
    ],
)
def test_a_level_never_overrides_a_decision(result, decision):
    decide(*decision)
    assert list_dropped_names("same") == ["exact"]


def test_a_keeper_that_a_person_drops_is_replaced(result):
    decide("outliers", ("chair/test/a.off",), "drop")
    assert list_dropped_names("same") == ["a", "larger"]


def test_an_unknown_level_is_refused(result):
    with pytest.raises(BadInput, match="exact, same, near, got 'all'"):
        m40clean.export("run", drop="all")


def test_the_printed_commands_can_be_pasted():
    output = cli("audit", write_tree("my shapes", SHAPES), *QUICK_OPTIONS).stdout
    (line,) = (line for line in output.splitlines() if "--drop near" in line)
    for command in line.split("&&"):
        assert cli(*shlex.split(command)[1:]).returncode == 0
    assert Counter(path.parent.name for path in Path("data").rglob("*.off")) == {"test": 2}


@pytest.mark.parametrize("has_ledger", [True, False])
def test_export_keeps_rows_that_were_added_by_hand(result, has_ledger):
    file = m40clean.export("run").file
    if not has_ledger:
        Path("run/exports.json").unlink()
    file.write_text(file.read_text() + "box/test/a.off,drop,,by hand\n")
    with pytest.raises(BadInput, match=r"was edited.*--force"):
        m40clean.export("run")
    assert len(rows(file)) == 2
    assert len(rows(m40clean.export("run", force=True).file)) == 1


def test_two_sources_of_one_name_do_not_share_a_run():
    m40clean.audit(write_tree("first/shapes", {"a.off": CHAIR, "b.off": DESK}), **QUICK)
    second = write_tree("second/shapes", {"a.off": SHELF, "b.off": DESK})
    with pytest.raises(BadInput, match="audit of another source"):
        m40clean.audit(second, **QUICK)
    assert m40clean.audit(second, force=True, **QUICK).folder == Path("runs/shapes")


def test_a_source_that_has_moved_keeps_its_run():
    m40clean.audit(write_tree("first/shapes", {"a.off": CHAIR, "b.off": DESK}), **QUICK)
    shutil.move("first", "second")
    assert m40clean.audit("second/shapes", **QUICK).record["computed"]["features"] == 0


def test_fail_on_a_check_that_cannot_run_exits_with_2():
    source = write_tree("shapes", {"a.off": CHAIR, "b.off": CHAIR})
    process = cli("audit", source, *QUICK_OPTIONS, "--fail-on", "leakage")
    assert process.returncode == 2
    assert "'leakage' could not run" in process.stderr
