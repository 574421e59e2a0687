import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, meshes, moved, rows, similarity, stretched, write_tree

import m40clean
from m40clean import BadInput
from m40clean.reviewing import queues
from m40clean.reviewing.consensus import nominal_alpha
from m40clean.reviewing.decisions import Decision, Log
from m40clean.reviewing.desk import Desk
from m40clean.reviewing.workspace import open_workspace

SHAPES = meshes(4)
KEEPER, COPY, SECOND, NEAR = "a/test/0.off", "a/train/1.off", "a/train/2.off", "b/train/near.off"


@pytest.fixture
def run():
    shapes = {
        KEEPER: SHAPES[0],
        COPY: moved(SHAPES[0], similarity(0)),
        SECOND: moved(SHAPES[0], similarity(1)),
    }
    write_tree(
        "tree",
        shapes
        | {"b/train/3.off": SHAPES[1], NEAR: stretched(SHAPES[1], 1.04), "b/test/bad.off": "x"},
    )
    return m40clean.audit("tree", "run", embedder="none").folder.resolve()


def desk(run, name="ann"):
    return Desk(open_workspace(str(run), ""), name)


def answer(person, screen, word, value="", **more):
    person.handle({"token": screen["token"], "answer": word, "value": value, **more})


def exported(run):
    return sorted(edit[:3] for edit in m40clean.export(run).preview.edits)


SAFE = [(COPY, "drop", KEEPER), (SECOND, "drop", KEEPER)]


def test_a_decision_overrides_the_safe_edits_and_undo_restores_them(run):
    ann = desk(run)
    assert exported(run) == SAFE and queues.most_useful(ann.space.run, "ann") == "duplicates"
    answer(ann, ann.queue("duplicates"), "different")
    for reply, expected in [
        ({"word": "different"}, []),
        ({"word": "unsure"}, []),
        ({"word": "same", "value": KEEPER, "apart": [SECOND]}, SAFE[:1]),
        ({"word": "same", "value": COPY}, [(KEEPER, "drop", COPY), (SECOND, "drop", COPY)]),
    ]:
        answer(ann, ann.queue("duplicates"), **reply)
        assert exported(run) == expected
        answer(ann, ann.queue("duplicates"), "undo")
        assert exported(run) == SAFE


def test_a_relabelled_twin_is_no_longer_dropped_unreviewed(run):
    ann = desk(run)
    answer(ann, ann.browse(search="1.OFF"), "flag", "labels", id=COPY)
    answer(ann, ann.queue("labels"), "relabel", "b")
    assert exported(run) == [(COPY, "relabel", "b"), SAFE[1]]


def test_a_key_counts_once_and_only_on_its_own_screen(run):
    ann = desk(run)
    first = ann.queue("duplicates")
    for _ in range(2):
        answer(ann, first, "different")
        answer(ann, first, "different")
        ann.queue("duplicates")
    assert len(ann.space.run.log.steps()) == 1


def test_conflicts_change_nothing_until_settled(run):
    ann, bob, cat = (desk(run, name) for name in ("ann", "bob", "cat"))
    for person, word in ((ann, "drop"), (bob, "keep"), (cat, "unsure")):
        screen = person.queue("corrupt")
        assert (
            screen["count"] == "1 of 1" and not screen["said"] and "ann:" not in json.dumps(screen)
        )
        answer(person, screen, word)
    answer(cat, cat.queue("corrupt"), "undo")
    assert (
        exported(run) == SAFE and "conflicts, which change nothing: 1" in cli("export", run).stdout
    )
    screen = cat.conflict()
    assert "ann: drop; bob: keep" in screen["text"]
    answer(cat, screen, "drop")
    assert ("b/test/bad.off", "drop", "") in exported(run) and "no conflicts" in cat.conflict()[
        "text"
    ]
    assert cat.space.run.consensus().agreement() == {"corrupt": (1, 0)}


def test_alpha_matches_krippendorffs_worked_example():
    """Example C of "Computing Krippendorff's Alpha-Reliability" (2011), for nominal data."""
    units = ["111", "2232", "3333", "3333", "2222", "1234", "4444", "1121", "2222", "555", "11"]
    assert nominal_alpha(list(map(list, units))) == pytest.approx(0.743, abs=5e-4)
    assert nominal_alpha([["a", "a"]]) is None


def test_decisions_survive_a_new_audit_but_not_a_changed_shape(run):
    ann = desk(run)
    answer(ann, ann.queue("duplicates"), "same", NEAR)
    answer(ann, ann.queue("corrupt"), "drop")
    write_tree("tree", {"b/test/bad.off": SHAPES[2], "a/train/new.off": SHAPES[3]})
    m40clean.audit("tree", run, embedder="none")
    result = m40clean.export(run)
    assert result.preview.outdated == 1 and exported(run) == [
        *SAFE,
        ("b/train/3.off", "drop", NEAR),
    ]
    assert desk(run).queue("duplicates")["count"] == "2 of 2"
    assert m40clean.build("tree", manifests=result.file).content["all"]["objects"] == 4


def test_accepting_many_takes_only_plain_twins_and_is_one_undo(run):
    ann = desk(run)
    answer(ann, ann.bulk(0.5), "same")
    assert [row["reason"] for row in rows(m40clean.export(run).file)] == [
        "duplicates: decided by ann"
    ] * 2
    assert "No waiting group" in ann.bulk(0.0)["text"]
    answer(ann, ann.bulk(0.0), "undo")
    assert not ann.space.run.log.steps()


def test_the_overlay_is_hot_only_where_shapes_differ(run):
    space = desk(run).space
    same, near = (
        np.frombuffer(base64.b64decode(space.overlay(*pair)["heat"]), np.uint8)
        for pair in ((KEEPER, COPY), (NEAR, "b/train/3.off"))
    )
    assert same.max() == 0 and near.max() > 100 and np.mean(near < 60) > 0.3


def test_a_cut_off_line_loses_nothing_else_and_a_damaged_one_is_named(tmp_path):
    log, decision = Log(tmp_path), Decision("flat", ("a",), ("c",), "keep")
    log.add("ann", [decision])
    with log.path.open("ab") as file:
        file.write(b'{"format": 1, "id": "cut')
    assert len(log.steps()) == 1
    log.add("bob", [decision])
    assert (
        [step.annotator for step in Log(tmp_path).steps()]
        == [s.annotator for s in log.steps()]
        == ["ann", "bob"]
    )
    log.path.write_bytes(log.path.read_bytes().replace(b'"bob"', b"bob"))
    with pytest.raises(BadInput, match=r"decisions\.jsonl, line 3: is damaged"):
        Log(tmp_path).steps()


def test_writers_that_are_killed_together_lose_nothing_that_they_confirmed(tmp_path):
    script = """
import itertools, pathlib, sys
from m40clean.reviewing.decisions import Decision, Log
for number in itertools.count():
    Log(pathlib.Path()).add(sys.argv[1], [Decision("flat", (str(number),), ("c" * 9000,), "keep")])
    print(number, flush=True)
"""
    writers = {
        name: subprocess.Popen([sys.executable, "-c", script, name], stdout=subprocess.PIPE)
        for name in "ab"
    }
    confirmed = {
        (name, int(writer.stdout.readline()))
        for _ in range(100)
        for name, writer in writers.items()
    }
    for name, writer in writers.items():
        writer.kill()
        confirmed |= {(name, int(line)) for line in writer.communicate()[0].split()}
    assert confirmed <= {
        (step.annotator, int(step.decisions[0].ids[0])) for step in Log(tmp_path).steps()
    }


def test_export_replaces_only_an_export(run):
    Path("mine.csv").write_text("keep")
    for out in ("mine.csv", "tree/edits.csv", run / "manifest.csv", run / "pairs.csv"):
        with pytest.raises(BadInput, match="choose another"):
            m40clean.export(run, out)
    assert m40clean.export(run, "new/edits.csv") == m40clean.export(run, "new/edits.csv")


def test_a_wrong_folder_or_a_moved_source_says_what_to_do(run):
    Path("tree").rename("moved")
    write_tree("other", {"z.off": SHAPES[0]})
    for arguments, message in [
        (["moved"], "not the folder of a finished audit"),
        ([run], "say where the data is with --source"),
        ([run, "--source", "other"], "none of the objects"),
    ]:
        done = cli("review", *arguments)
        assert done.returncode == 2 and message in done.stderr
    assert "faces" in open_workspace(str(run), "moved").layer(KEEPER)
