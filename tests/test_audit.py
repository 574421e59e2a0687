import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    audit_tables,
    cli,
    meshes,
    moved,
    rows,
    scan,
    similarity,
    snapshot,
    stretched,
    unit_sphere,
    write_release,
    write_tree,
)

import m40clean
from m40clean import BadInput
from m40clean.shapes import Shape

SHAPES = meshes(12)


@pytest.fixture
def tree():
    shapes = {f"c{n % 2}/train/{n}.off": shape for n, shape in enumerate(SHAPES)}
    shapes["c0/test/leak.off"] = moved(SHAPES[0], similarity(0))
    shapes["c1/train/copy.off"] = moved(SHAPES[1], similarity(1))
    shapes["c1/train/near.off"] = stretched(SHAPES[3], 1.03)
    shapes["c1/test/flat.off"] = moved(
        Shape(SHAPES[5].points * [1, 1e-3, 1], SHAPES[5].faces), similarity(2)
    )
    shapes["c1/test/broken.off"] = "OFF\n8 6 0\n0 0 0\n"
    return write_tree("tree", shapes)


def audit(source="tree", out="run", **settings):
    return m40clean.audit(source, out, **{"embedder": "none"} | settings)


def test_the_run_folder(tree):
    before = snapshot(tree)
    done = cli("audit", tree, "--checks", "duplicates,leakage,flat")
    assert done.returncode == 0 and "17 objects" in done.stdout and "z up" in done.stdout
    assert "Embedding" in done.stderr and snapshot(tree) == before
    run = Path("runs/tree")
    assert [
        (row["check"], row["id"])
        for row in rows(run / "findings.csv")
        if row["check"] != "duplicates"
    ] == [
        ("leakage", "c0/test/leak.off"),
        ("flat", "c1/test/flat.off"),
        ("corrupt", "c1/test/broken.off"),
    ]
    pairs = rows(run / "pairs.csv")
    assert [(row["b"], row["relation"]) for row in pairs] == [
        ("c0/train/0.off", "same"),
        ("c1/train/copy.off", "same"),
        ("c1/train/near.off", "near"),
    ]
    np.testing.assert_allclose(json.loads(pairs[1]["transform"]), similarity(1), atol=1e-4)
    assert all(0 <= float(row["cosine"]) < 1 for row in pairs)
    scores = rows(run / "scores.csv")
    assert len(scores) == 17 and list(scores[0]) == [
        "id",
        "duplicates",
        "leakage",
        "flat",
        "corrupt",
    ]
    assert json.loads((run / "run.json").read_text())["format"] == 1

    clean = m40clean.build(tree, manifests=run / "manifest.csv").folder
    assert set(before) - set(snapshot(clean)) == {"c0/train/0.off", "c1/train/copy.off"}
    assert not audit(clean).found("duplicates,leakage")


def test_edits_are_refused_for_a_shape_or_keeper_that_has_changed(tree):
    audit()
    for name in ("c0/train/0.off", "c0/test/leak.off"):
        changed = write_tree(shutil.copytree(tree, f"changed-{Path(name).stem}"), {name: SHAPES[7]})
        with pytest.raises(BadInput, match=f"'{name}' is not the one"):
            m40clean.build(changed, manifests="run/manifest.csv")


def test_a_second_run_and_a_new_threshold_compute_nothing(tree):
    assert audit(embedder="pointnext-s").record["computed"]["embeddings"] == 16
    first, nothing = audit_tables("run"), {"features": 0, "embeddings": 0, "registrations": 0}
    assert (
        audit(embedder="pointnext-s").record["computed"] == nothing and audit_tables("run") == first
    )
    looser = audit(same_distance=0.04)
    assert looser.record["computed"] == nothing and len(looser.groups) == 3
    assert len(audit(near_distance=0.011, mirror=False, scale=False).pairs) == 2


def test_only_arrivals_are_worked_on_and_the_result_is_that_of_a_fresh_run(tree):
    first = audit().record["computed"]
    write_tree(
        tree,
        {"c0/test/new.off": moved(SHAPES[2], similarity(5)), "c0/train/0.off": meshes(1, 7)[0]},
    )
    (tree / "c1/train/copy.off").rename(tree / "c1/train/renamed.off")
    computed = audit().record["computed"]
    assert computed["features"] == 2 and 0 < computed["registrations"] < first["registrations"]
    audit(out="fresh", workers=1)
    assert audit_tables("run") == audit_tables("fresh")


def test_results_do_not_depend_on_order_or_workers():
    clouds = {
        f"{n}-{seed}": scan(s, 700, 9 * n + seed) for n, s in enumerate(SHAPES) for seed in (0, 1)
    }
    for out, step, workers in (("a", 1, 1), ("b", -1, 5)):
        source = m40clean.Arrays(list(clouds.values())[::step], ids=list(clouds)[::step])
        assert len(audit(source, out, workers=workers, embedder="pointnext-s").groups) > 9
    assert audit_tables("a") == audit_tables("b")


def test_a_damaged_cache_is_computed_again(tree):
    audit()
    first = audit_tables("run")
    for part in Path("run").rglob("*.npz"):
        part.write_bytes(part.read_bytes()[:100])
    audit()
    assert audit_tables("run") == first


def test_checks_that_the_data_cannot_support_are_skipped_with_a_reason():
    write_tree("flat", {"a.off": SHAPES[0], "b.off": ""})
    done = cli("audit", "flat", "--embedder", "none", "--checks", "leakage,duplicates", "--up", "y")
    assert done.returncode == 0 and "fewer than two splits" in done.stdout and "y up" in done.stdout
    assert [row["message"] for row in rows("runs/flat/findings.csv")] == [
        "Unusable: is an empty file."
    ]


def test_a_non_finite_row_of_a_shard_is_a_finding():
    clouds = [unit_sphere(scan(shape, 300, 0)) for shape in SHAPES[:3]]
    clouds[1][7] = np.nan
    release = write_release(
        Path("release"), {"test0": [(f"x_{n}", "x", c) for n, c in enumerate(clouds)]}, ["x"]
    )
    assert [(f.id, f.check) for f in audit(release).findings] == [("x_1", "corrupt")]


def test_flat_is_relative_to_the_class_and_sees_tilted_sheets():
    random = np.random.default_rng(0)
    sheets = [random.uniform(-1, 1, (300, 3)) * [1, 0.5, 0.002] for _ in range(7)]
    tilted, rod = (
        moved(sheets.pop(), similarity(3)),
        random.uniform(-1, 1, (300, 3)) * [1, 0.01, 0.01],
    )
    clouds = [tilted, rod, *sheets, *(scan(shape, 300, 0) for shape in SHAPES)]
    source = m40clean.Arrays(clouds, ["solid"] * 2 + ["door"] * 6 + ["solid"] * 12)
    assert [finding.id for finding in audit(source, checks="flat").findings] == ["0"]
    by_box = audit(source, checks="flat", method="paper").findings
    assert sorted(finding.id for finding in by_box) == list("1234567")


def test_the_papers_rule_takes_close_embeddings_and_drops_nothing():
    cloud = scan(SHAPES[0], 1024, 0)
    source = m40clean.Arrays([cloud * (1 + n) for n in range(40)] + [scan(SHAPES[1], 1024, 0)])
    result = audit(source, method="paper", embedder="pointnext-s")
    assert len(result.pairs) == 40 * 39 // 2 and {pair.match.evidence for pair in result.pairs} == {
        "embedding"
    }
    assert not result.edits and result.record["computed"]["registrations"] == 0


def test_exit_status(tree):
    quick = ["audit", tree, "--embedder", "none"]
    assert cli(*quick, "--checks", "flat", "--fail-on", "leakage").returncode == 1
    (tree / "c0/test/leak.off").unlink()
    assert cli(*quick, "--fail-on", "leakage").returncode == 0
    for wrong, cause in [
        (["--fail-on", "leaks"], "'leaks' is not one of"),
        (["--method", "paper"], "needs an embedder"),
        (["--same-distance", "nan"], "above 0"),
        (["--out", tree / "run"], "inside the source"),
        (["--out", write_tree("mine", {"pairs.csv": "keep"})], "did not write"),
    ]:
        done = cli(*quick, *wrong)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_the_ray_engine_names_its_extra(tree, monkeypatch):
    monkeypatch.setattr("m40clean.pipeline.engines.find_spec", lambda name: None)
    with pytest.raises(BadInput, match=r"pip install '\.\[ray\]'"):
        audit(engine="ray")


def test_names_stay_text():
    write_tree("tree", {"=cmd()\x1b[2J[bold].off": SHAPES[0], "-a, b.off": SHAPES[0]})
    assert cli("audit", "tree", "--embedder", "none", "--out", "run").returncode == 0
    done = cli("query", "run", "tree/-a, b.off")
    assert "\x1b" not in done.stdout and "[bold]" in done.stdout
    assert rows("run/manifest.csv")[0]["id"].startswith("'=")
    assert m40clean.build("tree", manifests="run/manifest.csv").content["all"]["objects"] == 1


def test_query(tree):
    audit()
    before = snapshot("run")
    write_tree(
        "new",
        {
            "twin.off": moved(SHAPES[1], similarity(9, 2.0)),
            "other.off": meshes(1, 7)[0],
            "bad.off": "x",
        },
    )
    np.save("scan.npy", scan(SHAPES[2], 3000, 0))
    done = cli(
        "query", "run", "new", "scan.npy", tree / "c0/train/4.off", "--json", "--neighbours", "3"
    )
    bad, other, twin, cloud, known = json.loads(done.stdout)
    assert bad["error"] and not other["twins"] and len(other["neighbours"]) == 3
    assert sorted(t["id"] for t in twin["twins"]) == ["c1/train/1.off", "c1/train/copy.off"]
    assert twin["twins"][0]["scale"] == pytest.approx(0.5)
    assert [t["id"] for t in cloud["twins"]] == [cloud["neighbours"][0]["id"]] == ["c0/train/2.off"]
    assert [t["evidence"] for t in known["twins"]] == ["identical"] and snapshot("run") == before
    assert "same  c1/train/copy.off" in cli("query", "run", "new/twin.off").stdout

    tree.rename("moved")
    with pytest.raises(BadInput, match="--source"):
        m40clean.query("run", "scan.npy")
    assert m40clean.query("run", "scan.npy", source="moved")[0].twins
    write_tree("moved", {"c0/train/2.off": SHAPES[0]})
    with pytest.raises(BadInput, match="has changed"):
        m40clean.query("run", "scan.npy", source="moved")
    with pytest.raises(BadInput, match="not the folder of a finished audit"):
        m40clean.query("new", "scan.npy")


def test_query_finds_every_member_of_a_large_group():
    source = m40clean.Arrays([moved(SHAPES[0], similarity(n)) for n in range(70)] + SHAPES[1:])
    audit(source)
    (lookup,) = m40clean.query("run", m40clean.Arrays(SHAPES[:1]), source=source)
    assert len(lookup.twins) == 70


def test_demo_flags_what_it_planted_and_nothing_else():
    result = m40clean.demo()
    for planted in result.planted:
        flagged = result.flagged_by(planted.id)
        assert planted.check in flagged if planted.check else not flagged
    ids = {planted.id for planted in result.planted}
    assert all(finding.id in ids or finding.partner in ids for finding in result.audit.findings)
    (result.data / "mine.txt").write_text("keep")
    with pytest.raises(BadInput, match=r"mine\.txt"):
        m40clean.demo()
