import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from classifying import TINY, write_furniture, write_scans
from helpers import ROOT, cli, snapshot

import m40clean
from m40clean.models.registry import bundled
from m40clean.training.experiments import EXPERIMENTS
from m40clean.training.training import Training

SMALL = TINY | {"epochs": 1, "seeds": 1, "per_class": 2, "evaluations": 1}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder for all experiments, as a user would have it."""
    return tmp_path_factory.mktemp("reproduce")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs(modelnet, out, name):
    # The other networks take the same way through the code, and are tested on their own.
    networks = ["rscnn"] if name in ("table2", "table3", "table4", "table5", "data-size") else []
    networks = ["simpleview"] if name == "table6" else networks
    settings = SMALL | {"per_class": 5} if name == "data-size" else SMALL
    scans = write_scans("h5_files")
    table = m40clean.reproduce(
        name, modelnet, out, scanobjectnn=scans, networks=networks, **settings
    )
    cells = [c for c in EXPERIMENTS[name].cells if not networks or c.network in networks]
    assert [cell["paper"] for cell in table["cells"]] == [cell.paper for cell in cells]
    assert table == json.loads((out / f"{name}.json").read_text())
    for cell, planned in zip(table["cells"], cells, strict=True):
        assert 0 <= cell["mean"] <= 100 or (planned.measure == "milliseconds" and cell["mean"] > 0)
        assert cell["uses_test_labels"] == (planned.protocol.selection == "best-test")


def test_tables_share_their_trainings_and_state_the_time_first(modelnet):
    events = []

    def run(name, network, **changes):
        def progress(stage, done, total):
            events.extend([stage] * (stage in ("Training", "Choosing the epoch")))

        events.clear()
        settings = SMALL | {"networks": [network], "announce": events.append} | changes
        return m40clean.reproduce(name, modelnet, progress=progress, **settings)

    assert not run("table3", "simpleview", seeds=4, dry_run=True)["cells"]
    assert events[0][:2] == (16, 0) and events[0].seconds > 0 and not Path("runs").exists()
    table = run("table5", "simpleview", seeds=2)
    assert (
        events[0][:2] == (2, 0) and "Training" in events and len(table["cells"][0]["values"]) == 2
    )
    before = snapshot("runs/reproduce/m40clean-trainings")
    run("table7", "simpleview", seeds=2)
    assert events == [(2, 2, 0, "cpu")]
    assert run("table5", "simpleview", seeds=2)["cells"][:2] == table["cells"][:2]
    assert len(events) == 1 and snapshot("runs/reproduce/m40clean-trainings") == before


def test_the_probe_turns_only_the_mispredicted_tv_stands(modelnet, monkeypatch):
    stand, asked = m40clean.load(modelnet, "v0").classes.index("tv_stand"), []

    def predict(self, clouds):
        asked.append(clouds)
        return np.full((1, len(clouds)), stand if len(asked) == 3 else 0)

    monkeypatch.setattr(Training, "predict", predict)
    cells = m40clean.reproduce("probe", modelnet, **SMALL)["cells"]
    assert [cell["mean"] for cell in cells] == [2.5, 5.0] and len(asked[2]) == 2
    unturned = asked[2][0][:, [2, 1, 0]] * [-1, 1, 1]
    assert any(np.allclose(cloud, unturned) for cloud in asked[1])


def test_the_command_line_sets_our_figures_beside_the_papers(modelnet):
    done = cli("reproduce", "rotation", modelnet, "--epochs", 1, "--points", 32, "--per-class", 1)
    assert "Expected time on" in done.stderr and "91.4*" in done.stdout, done.stderr
    assert "Unlike the paper: epochs 1, points 32, per class 1." in done.stdout


def test_bad_requests_are_refused(modelnet):
    Path("mine").mkdir()
    Path("mine/ladder.json").write_text("mine")
    for name, source, changes, cause in [
        ("table9", modelnet, {}, "not one of ladder"),
        ("table6", modelnet, {}, "--scanobjectnn"),
        ("ladder", modelnet, {"networks": ["dgcnn"]}, "only pointnext-s"),
        ("ladder", modelnet, {"seeds": 0}, "at least 1"),
        ("ladder", modelnet, {"out": "mine"}, "did not write"),
        ("ladder", modelnet, {"out": modelnet / "runs"}, "inside the source"),
        ("ladder", write_furniture("data"), {}, "needs the original ModelNet40"),
    ]:
        with pytest.raises(m40clean.BadInput, match=cause):
            m40clean.reproduce(name, source, **SMALL | changes)


def test_the_bundled_classifiers_follow_their_plan_and_reach_their_aim(real):
    plan = runpy.run_path(str(ROOT / "scripts" / "bundle_weights.py"))["PLAN"]
    names = [name for name in bundled() if name in plan]
    assert sum(path.stat().st_size for path in bundled().values()) < 30e6
    board = m40clean.score(real / "modelnet40_ply_hdf5_2048", names, precision="auto")
    assert [model["name"] for model in board["models"]] == names and len(names) >= 4
    for name, model in zip(names, board["models"], strict=True):
        (epochs, published), card = plan[name], m40clean.load_model(name)[1]
        assert (card.epoch, card.data["version"], card.protocol["turns"]) == (
            epochs,
            "v1",
            "quarter",
        )
        assert 100 * model["versions"]["v0"]["accuracy"]["mean"] >= published - 4


def test_only_weights_that_reach_their_aim_are_bundled(modelnet, monkeypatch, tmp_path):
    train = m40clean.train
    monkeypatch.setattr(m40clean, "train", lambda *a, **k: train(*a, **k, per_class=1, points=32))
    bundle = runpy.run_path(str(ROOT / "scripts" / "bundle_weights.py"))["main"]
    assert bundle(modelnet, ["rscnn"], 1, True, 4, tmp_path) == 1
    assert not list(tmp_path.glob("*.safetensors"))
    assert bundle(modelnet, ["rscnn"], 1, True, 100, tmp_path / "new") == 0
    card = m40clean.load_model(tmp_path / "new" / "rscnn.safetensors")[1]
    assert (card.data["version"], card.protocol["turns"]) == ("v1", "quarter")
