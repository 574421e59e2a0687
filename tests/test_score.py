import json
from pathlib import Path

import numpy as np
import pytest
import torch
from classifying import CLASSES, TINY, furniture_objects, write_furniture, write_scans
from helpers import DATA, TURNED, cli, manifest, read_release, rows, write_release

import m40clean
from m40clean.datasets.modelnet import class_names
from m40clean.models.registry import MAIN_NETWORKS, bundled
from m40clean.shapes import y_up
from m40clean.training.classes import comparable
from m40clean.training.metrics import accuracies, confusion, paired_difference

SIZES = {"v0": 2468, "v1": 2433, "v2": 2419, "v3": 2413, "v4": 2413}


class Constant(torch.nn.Module):
    def __init__(self, number, classes=40):
        super().__init__()
        self.number, self.classes, self.seen = number, classes, []

    def forward(self, points):
        assert not self.training and not torch.is_grad_enabled()
        self.seen += [cloud.numpy().tobytes() for cloud in points.unique(dim=0)]
        return torch.eye(self.classes)[self.number].expand(len(points), -1)


class Broken(Constant):
    def forward(self, points):
        return super().forward(points) / 0


class Nearest(torch.nn.Module):
    """Names the training object with the closest spread along each axis, so frames matter."""

    def __init__(self):
        super().__init__()
        known = np.stack([cloud for *_, cloud in furniture_objects(80, 1)])
        self.register_buffer("spreads", torch.from_numpy(known).std(1))

    def forward(self, points):
        return -50 * torch.cdist(points.std(1), self.spreads).view(len(points), -1, 4).amin(1)


def write_predictions(name, pairs):
    Path(name).write_text("id,class\n" + "".join(f"{i},{label}\n" for i, label in pairs))
    return name


def test_a_module_is_scored_on_every_version_and_sees_each_object_once(modelnet):
    module = Constant(sorted(class_names()).index("tv_stand"))
    board = m40clean.score(modelnet, module, points=32)
    assert board["versions"] == SIZES and module.training
    for version, figures in board["models"][0]["versions"].items():
        test = m40clean.load(modelnet, version)
        assert figures["correct"] == [test.labels.count(module.number)]
        assert figures["class_accuracy"]["mean"] == pytest.approx(1 / 40)
    # The frame check shows it 160 training objects in eight frames.
    assert len(module.seen) == 160 * 8 + 2468 + len(TURNED)
    steps = [(d["from"]["version"], d["to"]["version"]) for d in board["differences"]]
    assert steps == [("v0", "v1"), ("v1", "v2"), ("v2", "v3"), ("v3", "v4"), ("v0", "v4")]


def test_predictions_of_the_original_labels_lose_the_relabelled_objects(modelnet):
    test = read_release(modelnet, "test")
    write_predictions("old.csv", zip(test["id"], test["label"][:, 0], strict=True))
    clean = m40clean.load(modelnet, "v3")
    write_predictions("new.csv", zip(clean.ids, np.array(clean.classes)[clean.labels], strict=True))
    done = cli(
        "score",
        modelnet,
        "--predictions",
        "old.csv",
        "--predictions",
        "new.csv",
        "--json",
        "--confusion",
        "c.csv",
    )
    board = json.loads(done.stdout)
    old, new = (model["versions"] for model in board["models"])
    assert [old[version]["correct"][0] for version in SIZES] == [2468, 2433, 2419, 2383, 2383]
    assert list(new) == ["v3", "v4"] and "new.csv: lacks objects of v0, v1, v2." in board["notes"]
    gap = board["differences"][-1]
    assert gap["difference"] == pytest.approx(30 / 2413) and 0 < gap["low"] < gap["high"] < 0.02
    confused = [r for r in rows("c.csv") if r["version"] == "v4" and r["class"] != r["predicted"]]
    assert sum(int(row["count"]) for row in confused) == 30


def test_seeds_share_a_row_and_a_manifest_adds_a_column():
    source = write_furniture("data")
    runs = [m40clean.train(source, "rscnn", seed=seed, batch=8, **TINY) for seed in range(3)]
    other = m40clean.train(source, "rscnn", loss="ce", **TINY)
    models = [run.weights for run in [*runs, other]] + [runs[0].folder]
    board = m40clean.score(source, models, manifests=manifest("chair_2000,drop,,"), force=True)
    assert board["versions"] == {"test": 12, "cleaned": 11}
    assert [len(model["seeds"]) for model in board["models"]] == [3, 1]
    values = [run.test["accuracy"] for run in runs]
    expected = {"mean": np.mean(values), "deviation": np.std(values, ddof=1)}
    assert board["models"][0]["versions"]["test"]["accuracy"] == pytest.approx(expected)
    assert len(board["differences"]) == 4


def test_trainings_of_one_seed_do_not_pass_for_two_seeds():
    source = write_furniture("data")
    runs = [m40clean.train(source, "rscnn", up=up, batch=8, **TINY).weights for up in "yz"]
    file = write_predictions("p.csv", ((i, "chair") for i, *_ in furniture_objects(12, 2)))
    board = m40clean.score(source, runs, predictions=[file, file], force=True)
    assert [model["seeds"] for model in board["models"]] == [[file], *([str(r)] for r in runs)]


@pytest.mark.parametrize("points", [0, -1])
def test_load_refuses_a_number_of_points_that_would_cut_clouds(points):
    with pytest.raises(m40clean.BadInput, match="at least 1"):
        m40clean.load(write_furniture("data", 4, 4), None, points=points)


def test_an_audit_splits_leaked_from_unleaked_objects():
    train, test = furniture_objects(8, 1, 1024), furniture_objects(4, 2, 1024)
    test.append(("chair_9000", "chair", train[0][2]))
    source = write_release(Path("data"), {"train0": train, "test0": test}, CLASSES)
    m40clean.audit(source, "run", embedder="none")
    figures = m40clean.score(source, Constant(0, 4), audit="run")["models"][0]["versions"]["test"]
    assert (figures["leaked"]["objects"], figures["leaked"]["accuracy"]["mean"]) == (1, 1)
    assert (figures["unleaked"]["objects"], figures["unleaked"]["accuracy"]["mean"]) == (4, 0.25)
    file = write_predictions("p.csv", ((i, "chair") for i, *_ in test))
    assert "25.00 of 4" in cli("score", source, "--predictions", file, "--audit", "run").stdout
    with pytest.raises(m40clean.BadInput, match="audit of other data"):
        m40clean.score(write_furniture("other"), Constant(0, 4), audit="run")
    m40clean.audit(source, "flat", checks="flat")
    with pytest.raises(m40clean.BadInput, match="did not check for leakage"):
        m40clean.score(source, Constant(0, 4), audit="flat")


def quarter_turn(cloud):
    return cloud[:, [2, 1, 0]] * np.float32([-1, 1, 1])


@pytest.mark.parametrize(
    ("move", "cause"),
    [
        (lambda label, cloud: y_up(cloud, "z"), "wrong up axis.*--up z"),
        (lambda label, cloud: quarter_turn(cloud), "other headings"),
        (
            lambda label, cloud: quarter_turn(cloud) if label in ("desk", "sofa") else cloud,
            "other headings",
        ),
    ],
)
def test_another_frame_is_named_in_place_of_a_score(move, cause):
    source = write_furniture("data", 80, move=move)
    with pytest.raises(m40clean.BadInput, match=f"Nearest: is not scored: {cause}"):
        m40clean.score(source, Nearest(), points=96)
    board = m40clean.score(source, [Nearest(), Constant(0, 4)], points=96)
    assert list(board["not_scored"]) == ["Nearest"] and board["models"][0]["name"] == "Constant"
    assert m40clean.score(source, Nearest(), points=96, force=True)["models"][0]["misfit"]
    if "up" in cause:
        assert not m40clean.score(source, Nearest(), points=96, up="z")["not_scored"]


def test_a_model_that_guesses_is_not_blamed_on_the_frame():
    class Guess(torch.nn.Module):
        def forward(self, points):
            return torch.randn(len(points), 4)

    source = write_furniture("data", 80)
    torch.manual_seed(0)
    assert len(m40clean.score(source, [Guess() for _ in range(20)])["models"]) == 20


def test_real_weights_score_as_the_reference_and_notice_other_frames(real):
    source, weights = real / "modelnet40_ply_hdf5_2048", DATA / "pointnext-s.safetensors"
    versions = m40clean.score(source, weights)["models"][0]["versions"]
    assert [versions[f"v{n}"]["correct"][0] for n in range(4)] == [2261, 2226, 2219, 2231]
    with pytest.raises(m40clean.BadInput, match=r"wrong up axis.*--up y"):
        m40clean.score(source, weights, up="z", precision="auto")


def test_the_bundled_weights_are_the_default_and_missing_ones_are_named():
    done = cli("score", write_furniture("data", 4, 4), "--force")
    lacking = [name for name in MAIN_NETWORKS if name not in bundled()]
    assert "cannot be right on shelf" in done.stdout, done.stderr
    assert (f"No weights are bundled yet for {', '.join(lacking)}" in done.stdout) == bool(lacking)
    assert "3,471,473" in cli("models").stdout


def test_scanobjectnn_is_scored_on_the_shared_classes():
    scans = write_scans("h5_files") / "main_split"
    board = m40clean.score(scans, "pointnext-s", force=True, precision="auto")
    assert board["models"][0]["versions"]["test"]["objects"] == 22
    ours = sorted(class_names())
    own, theirs = comparable(ours, m40clean.load(scans, None).classes)
    assert [own[ours.index(n)] for n in ("stool", "wardrobe", "xbox")] == ["chair", "cabinet", ""]
    assert set(own) == set(theirs) and (own != "").sum() == 14 and (theirs != "").sum() == 11


def test_bad_requests_are_refused():
    source = write_furniture("data")
    clouds = [cloud for *_, cloud in furniture_objects(4, 0)]
    strangers = m40clean.Arrays(clouds, labels=list("aabb"), splits=["train", "test"] * 2)
    Path("mine.csv").write_text("mine")
    for given, arguments, cause in [
        (source, {"models": "nothing"}, "not a weights file"),
        (source, {"models": "simpleview-pooling"}, "no bundled weights yet"),
        (source, {"models": Constant(0, 3)}, r"gives \(8, 3\)"),
        (source, {"models": Broken(0, 4)}, "non-finite logits"),
        (source, {"confusion": "mine.csv"}, "exists"),
        (source, {"confusion": "data/c.csv"}, "inside the source"),
        (
            source,
            {"predictions": write_predictions("a.csv", [("x", "chair")])},
            "line 2: .* no id 'x'",
        ),
        (
            source,
            {"predictions": write_predictions("b.csv", [("chair_2000", "x")])},
            "no class 'x'",
        ),
        (source, {"predictions": write_predictions("c.csv", [("chair_2000", 0)])}, "lacks 11"),
        (
            source,
            {"predictions": write_predictions("d.csv", [("chair_2000", n) for n in (0, 1)])},
            "two different",
        ),
        (clouds, {}, "no labelled objects in a test split"),
        (strangers, {}, "knows none"),
    ]:
        with pytest.raises(m40clean.BadInput, match=cause):
            m40clean.score(given, **arguments)


def test_class_accuracy_weighs_classes_alike():
    figures = accuracies(np.array(list("aaaac")), np.array(list("aaabb")))
    assert figures == {"accuracy": 0.6, "class_accuracy": 0.5}


def test_confusions_are_summed_over_seeds_and_sorted():
    counts = confusion(np.array([list("bba"), list("cba")]), np.array(list("bba")))
    assert json.dumps(counts) == json.dumps({"a": {"a": 2}, "b": {"b": 3, "c": 1}})


def test_the_paired_interval_is_the_bootstraps():
    random = np.random.default_rng(0)
    before = (random.random(2000) < 0.9).astype(float)
    after = np.where(random.random(2000) < 0.05, 1 - before, before)
    after[:200] = np.nan
    draws = random.integers(2000, size=(3000, 2000))
    resampled = np.nanmean(after[draws], 1) - before[draws].mean(1)
    interval = paired_difference(before, after)
    assert [interval["low"], interval["high"]] == pytest.approx(
        np.quantile(resampled, [0.025, 0.975]), abs=0.001
    )
