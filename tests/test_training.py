import math
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from classifying import CLASSES, TINY, furniture_objects, write_furniture
from devices import KERNEL_DEVICE, dense_slots
from helpers import cli, manifest, meshes, read_release, rows, snapshot, write_tree
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import m40clean
from m40clean.datasets import open_source
from m40clean.datasets.modelnet import census
from m40clean.datasets.preprocessing import Preparation
from m40clean.models.registry import MAIN_NETWORKS, NETWORKS, new_network
from m40clean.ops import dense_operators
from m40clean.training import splits
from m40clean.training.augment import augmented
from m40clean.training.examples import Examples, read_examples
from m40clean.training.hardware import Hardware
from m40clean.training.ladder import version_rows
from m40clean.training.predict import predict
from m40clean.training.protocols import PROTOCOLS, Protocol
from m40clean.training.step import Step, classification_loss
from m40clean.work import no_progress


@pytest.fixture(scope="module")
def furniture(tmp_path_factory):
    return write_furniture(tmp_path_factory.mktemp("data") / "furniture")


def train(source, network="rscnn", *arguments, **changes):
    return m40clean.train(source, network, *arguments, **TINY | {"batch": 8} | changes)


def same_weights(first, second):
    a, b = load_file(first), load_file(second)
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("network", NETWORKS)
def test_every_network_trains_and_is_scored(furniture, network):
    result = train(furniture, network, epochs=1, per_class=3)
    assert (result.card.network, result.card.classes) == (network, CLASSES)
    assert not result.test["uses_test_labels"] and result.test["objects"] == 12
    board = m40clean.score(furniture, result.folder, force=True, device="cpu")
    assert board["models"][0]["versions"]["test"]["accuracy"]["mean"] == result.test["accuracy"]


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_protocol_runs_and_says_if_it_used_the_test_set(furniture, name):
    before = snapshot(furniture)
    result = train(furniture, "simpleview-1-view", name, epochs=3, evaluations=2)
    log, selection = rows(result.folder / "epochs.csv"), PROTOCOLS[name].selection
    peeks = name in ("dgcnn-smooth", "dgcnn-ce", "rscnn", "rscnn-vote", "pointnext")
    assert result.test["uses_test_labels"] == result.card.selected_on_test == peeks
    assert ("test_accuracy" in log[0]) == peeks and snapshot(furniture) == before
    assert not list(result.folder.glob("*.checkpoint"))
    if selection == "last":
        assert result.card.epoch == len(log) == 3
    elif selection == "final":
        tuning = [float(row["val_accuracy"]) for row in rows(result.folder / "tuning.csv")]
        assert len(tuning) == 3 and result.card.epoch == len(log) == np.argmax(tuning) + 1
    else:
        accuracies = [float(row["test_accuracy"]) for row in log]
        assert result.card.epoch == np.argmax(accuracies) + 1
        if PROTOCOLS[name].vote == "none":
            assert result.test["accuracy"] == pytest.approx(max(accuracies), abs=1e-5)


@pytest.mark.parametrize("network", MAIN_NETWORKS)
def test_every_network_learns_real_classes(real, network):
    data, names = {}, ["airplane", "chair", "bottle", "table"]
    for split, count in (("train", 24), ("test", 15)):
        release = read_release(real / "modelnet40_ply_hdf5_2048", split)
        for name in names:
            places = [n for n, entry in enumerate(release["entry"]) if entry.startswith(f"{name}/")]
            data |= {(split, name, n): release["data"][n] for n in places[:count]}
    source = m40clean.Arrays(
        list(data.values()), labels=[key[1] for key in data], splits=[key[0] for key in data]
    )
    # These two start from neighbours' offsets alone, and a sparse cloud has few neighbours.
    points = {"rscnn": 192, "pointnet2": 96}.get(network, 48)
    trained = train(source, network, points=points, epochs=8, augmentation="none")
    assert trained.test["accuracy"] >= 0.7


def test_a_seed_fixes_the_weights_and_leaves_the_callers_generator_alone(furniture):
    state = torch.get_rng_state()
    first, second, other = (train(furniture, out=f"run{n}", seed=n // 2) for n in range(3))
    assert same_weights(first.weights, second.weights)
    assert not same_weights(first.weights, other.weights)
    assert torch.equal(state, torch.get_rng_state())


KILLED = """
import os, signal, m40clean
def progress(stage, done, total):
    if stage == "Training" and done == 12:
        os.kill(os.getpid(), signal.SIGKILL)
m40clean.train({source!r}, "rscnn", out="killed", progress=progress, **{settings})
"""


def test_a_killed_training_resumes_to_the_same_weights(furniture):
    settings = TINY | {"batch": 8, "epochs": 4, "selection": "best-test"}
    script = KILLED.format(source=str(furniture), settings=settings)
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(rows("killed/epochs.csv")) == 2 and not Path("killed/weights.safetensors").exists()
    steps = []

    def progress(stage, done, total):
        steps.extend([done] * (stage == "Training"))

    resumed = train(furniture, out="killed", progress=progress, **settings)
    whole = train(furniture, out="whole", **settings)
    assert steps[0] in (6, 11) and same_weights(resumed.weights, whole.weights)
    losses = [[row["loss"] for row in rows(f"{run}/epochs.csv")] for run in ("killed", "whole")]
    assert losses[0] == losses[1]
    steps.clear()
    assert train(furniture, out="killed", progress=progress, **settings).test == whole.test
    assert not steps


def test_a_damaged_checkpoint_is_named(furniture):
    def stop(stage, done, total):
        if stage == "Training" and done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(furniture, out="run", progress=stop)
    Path("run/epochs.checkpoint").write_bytes(b"broken")
    with pytest.raises(m40clean.BadInput, match=r"epochs\.checkpoint: cannot be resumed"):
        train(furniture, out="run")


def test_weights_carry_the_checksum_of_the_cleaned_training_set(furniture):
    edits = manifest("chair_1000,drop,,", "desk_1001,relabel,sofa,")
    card = train(furniture, manifests=edits, turns="quarter", epochs=1).card
    built = m40clean.build(furniture, manifests=edits).content["train"]
    assert built["objects"] == 39 and built.items() <= card.data.items()
    assert card.points == 32 and "random quarter turns" in card.history


def test_meshes_without_splits_train_and_a_given_validation_split_is_used():
    shapes = meshes(16)
    result = train(
        write_tree("flat", {f"{CLASSES[n % 4]}/{n}.off": s for n, s in enumerate(shapes)})
    )
    assert result.test is None and result.card.data["objects"] == 16
    names = [f"{CLASSES[n % 4]}/{'val' if n < 3 else 'train'}/{n}.off" for n in range(16)]
    result = train(write_tree("split", dict(zip(names, shapes, strict=True))), selection="final")
    thirds = [3 * float(row["val_accuracy"]) for row in rows(result.folder / "tuning.csv")]
    assert thirds == pytest.approx(np.round(thirds), abs=1e-4) and result.card.data["objects"] == 16
    assert train("split").card.data["objects"] == 13


@pytest.mark.parametrize("last", ["train", "val"])
def test_a_subset_is_its_percentage_of_the_training_split(last):
    _, labels, clouds = zip(*furniture_objects(64 + 4 * (last == "val"), 0, 32), strict=True)
    parts = ["train"] * 64 + [last] * (len(clouds) - 64)
    source = m40clean.Arrays(list(clouds), labels=list(labels), splits=parts)
    # Goyal et al. round down twice: to 12 of each class's 16, and to five eighths of those.
    assert train(source, subset=50, epochs=1).card.data["objects"] == (32 if last == "val" else 28)


@pytest.mark.parametrize("normalised", [1, 3])
def test_most_clouds_decide_whether_all_are_used_as_stored(normalised):
    whole = [cloud for *_, cloud in furniture_objects(4, 0, 32)]
    clouds = [c * np.float32(0.98 if n < normalised else 0.5) for n, c in enumerate(whole)]
    with open_source(m40clean.Arrays([*clouds], labels=CLASSES)) as dataset:
        how = Preparation(32, True, False, "y")
        read = read_examples(dataset, version_rows(dataset, None), how, "", no_progress)
    np.testing.assert_allclose(read.clouds, clouds if normalised == 3 else whole, atol=1e-6)


def test_bad_requests_are_refused(furniture):
    train(furniture, out="run", epochs=1)
    write_tree("mine", {"notes.txt": "mine"})
    clouds = [cloud for _, _, cloud in furniture_objects(4, 0)]
    dots = m40clean.Arrays([*clouds, np.zeros((9, 3))], labels=list("aabba"))
    for source, changes, cause in [
        (furniture, {"out": "run"}, "other settings or data"),
        (furniture, {"out": "mine"}, "did not write"),
        (furniture, {"out": furniture / "run"}, "inside the source"),
        (furniture, {"network": "resnet"}, "not one of pointnet"),
        (furniture, {"loss": "hinge"}, "not one of smooth, ce"),
        (furniture, {"epochs": 0}, "at least 1"),
        (furniture, {"epoch": 3}, "no setting 'epoch'"),
        (furniture, {"seed": -1}, "seed"),
        (furniture, {"version": "v1"}, "needs the original ModelNet40"),
        (furniture, {"per_class": 1, "selection": "final"}, "too few objects"),
        (clouds, {}, "two classes"),
        (
            m40clean.Arrays(clouds, labels=list("aabb")),
            {"selection": "best-test"},
            "no labelled test",
        ),
        (dots, {}, "all its points in one place"),
    ]:
        with pytest.raises(m40clean.BadInput, match=cause):
            train(source, **changes)
    assert not Path("runs").exists()


def test_the_command_line_marks_a_score_chosen_on_the_test_set(furniture):
    done = cli(
        "train", furniture, "--protocol", "pointnext", "--points", 32, "--epochs", 1, "--out", "run"
    )
    assert "%*" in done.stdout and "* Chosen with the test set's labels" in done.stdout, done.stderr
    done = cli("score", furniture, "--model", "run", "--force")
    assert "* Chosen with the test set's labels" in done.stdout, done.stderr
    done = cli("train", furniture, "--protocol", "best")
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_the_validation_split_and_the_subsets_have_the_papers_sizes():
    items, absent = census()
    names = [
        item.label for item in sorted(items) if item.split == "train" and item.id not in absent
    ]
    labels = np.unique(names, return_inverse=True)[1]
    tuning, validation = splits.validation_split(labels)
    half, quarter = (set(splits.subset(labels[tuning], percent)) for percent in (50, 25))
    assert [len(part) for part in (tuning, validation, half, quarter)] == [7861, 1979, 4897, 2436]
    assert len({*tuning, *validation}) == 9840 and not quarter <= half
    assert tuning[:500].tolist() == np.random.RandomState(123).permutation(625)[:500].tolist()


def test_schedules_follow_pytorchs():
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.001)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, min_lr=1e-5)
    losses = (
        1 + np.exp(-np.arange(300) / 20) + np.random.default_rng(0).normal(0, 0.01, 300)
    ).tolist()
    for epoch, loss in enumerate(losses):
        assert (
            PROTOCOLS["simpleview"].learning_rate(losses[:epoch], 0)
            == optimiser.param_groups[0]["lr"]
        )
        plateau.step(loss)
    assert optimiser.param_groups[0]["lr"] == 1e-5
    cosine = [PROTOCOLS["pointnext"].learning_rate([0] * n, 0) for n in (0, 300, 600)]
    assert cosine == pytest.approx([0.001, 0.0005005, 1e-6])
    steps = [PROTOCOLS["scanobjectnn"].learning_rate([], n) for n in (19_999, 40_000)]
    assert steps == pytest.approx([0.001, 0.00049])


def test_values_that_depend_on_the_network():
    settled = [PROTOCOLS["pointnet2-vote"].settled(n) for n in ("simpleview", "dgcnn", "rscnn")]
    expected = [(18, 0, 1), (32, 1e-4, 1), (32, 0, 10)]
    assert [(p.batch, p.weight_decay, p.evaluations) for p in settled] == expected
    assert PROTOCOLS["simpleview"].changed(loss="ce").name == "modified simpleview"
    assert Protocol(vote="scaling").uses_test_labels and not Protocol().uses_test_labels


def test_the_smooth_loss_aims_at_four_fifths():
    logits, labels = torch.randn(6, 40), torch.arange(6)
    aim = torch.full((6, 40), 0.2 / 39).scatter(1, labels[:, None], 0.8)
    expected = -(aim * logits.log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(classification_loss(logits, labels, "smooth"), expected)


def test_augmentations_stay_within_their_ranges():
    torch.manual_seed(0)
    corners = torch.tensor([[1.0, 1, 1], [-1, -1, -1]]).repeat(500, 16, 1)
    moved = augmented(corners, Protocol(points=32))
    scales, shifts = (moved.amax(1) - moved.amin(1)) / 2, moved.mean(1)
    assert 0.666 < scales.min() < 0.68 and 1.48 < scales.max() < 1.501
    assert 0.19 < shifts.abs().max() < 0.201 and (scales[:, 0] != scales[:, 1]).all()
    arm = torch.tensor([1.0, 2, 0]).repeat(500, 32, 1)
    quarters = augmented(arm, Protocol(points=32, augmentation="none", turns="quarter"))[:, 0]
    assert len(quarters.round(decimals=4).add(0).unique(dim=0)) == 4 and (quarters[:, 1] == 2).all()
    moved = augmented(arm, Protocol(points=32, augmentation="pointnet2"))
    assert 1.3 < moved[..., 1].min() < 1.6 and 2.5 < moved[..., 1].max() < 2.95
    assert moved[..., 0].min() < -1 and moved.std(1).mean() == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize("sampling", ["fixed", "resampled", "random"])
def test_sampling_takes_distinct_points_of_the_cloud(sampling):
    clouds = torch.arange(128.0)[None, :, None].repeat(50, 1, 3)
    drawn = augmented(clouds, Protocol(points=64, sampling=sampling, augmentation="none"))[..., 0]
    assert all(len(row.unique()) == 64 for row in drawn)
    assert len(drawn.unique()) == (64 if sampling == "fixed" else 128)


def four_examples(points=32):
    objects = furniture_objects(4, 0, points)
    items = [m40clean.datasets.base.Item(i, label) for i, label, _ in objects]
    return Examples(items, [""] * 4, CLASSES, np.stack([cloud for *_, cloud in objects]))


@pytest.mark.parametrize("name", ["standard", "dgcnn-ce"])
def test_a_step_is_pytorchs_and_a_broken_one_is_skipped(name):
    examples = four_examples()
    protocol = PROTOCOLS[name].changed(points=32, augmentation="none", weight_decay=0.5).settled("")
    ours, theirs = (new_network("pointnext-s", 4) for _ in range(2))
    # Adam turns rounding in a gradient of 0 into a full step, so both must round alike.
    theirs.stream().load_state_dict(ours.state_dict())
    step, parameters = Step(ours, protocol, examples, Hardware()), list(theirs.parameters())
    step.rate.fill_(0.001)
    optimiser = torch.optim.Adam(parameters, weight_decay=0.5)
    if name == "standard":
        groups = [{"params": [p], "weight_decay": 0.5 * (p.dim() > 1)} for p in parameters]
        optimiser = torch.optim.AdamW(groups)
    torch.manual_seed(0)
    step(torch.arange(4))
    torch.manual_seed(0)
    logits = theirs(torch.from_numpy(examples.clouds))
    classification_loss(logits, torch.arange(4), protocol.loss).backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1 if name == "standard" else math.inf)
    optimiser.step()
    ours.head.out.bias.register_hook(lambda gradient: gradient * torch.inf)
    step(torch.arange(4))
    assert step.totals[2] == 1
    torch.testing.assert_close(list(ours.parameters()), parameters, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", MAIN_NETWORKS)
def test_a_skipped_step_leaves_the_statistics_as_they_were(name):
    protocol = Protocol().changed(points=32, image_size=16).settled(name)
    network = new_network(name, 4, protocol.images)
    step = Step(network, protocol, four_examples(), Hardware())
    step(torch.arange(4))
    expected = {key: b.clone() for key, b in network.named_buffers() if "running" in key}
    with torch.no_grad():
        next(network.parameters()).fill_(torch.nan)
    step(torch.arange(4))
    assert step.totals[2] == 1
    torch.testing.assert_close({key: network.get_buffer(key) for key in expected}, expected)


class Operations(TorchDispatchMode):
    """Every operation, with the shapes of its tensors and its other arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.namespace != "profiler":
            shapes = tree_map_only(torch.Tensor, torch.Tensor.size, (arguments, keywords))
            self.seen.append((operation.overloadpacket.__name__, shapes))
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("network", "name"),
    [
        ("pointnet", "dgcnn-smooth"),
        ("pointnet2", "pointnet2"),
        ("dgcnn", "simpleview"),
        ("rscnn", "rscnn"),
        ("simpleview", "scanobjectnn"),
        ("pointnext-s", "standard"),
    ],
)
def test_a_step_keeps_the_rules_of_a_cuda_graph(network, name, monkeypatch):
    """A replay repeats one step's operations, and none of them may involve the host."""
    monkeypatch.setattr(dense_operators._Launch, "run", dense_operators._DryLaunch.run)
    protocol = PROTOCOLS[name].changed(points=32, image_size=16, turns="quarter").settled(network)
    made, hardware = new_network(network, 4, protocol.images), Hardware(KERNEL_DEVICE)
    step = Step(made, protocol, four_examples(64), hardware)
    steps = []
    for rate in (0.001, 0.002, 0.003):
        step.rate.fill_(rate)
        numbers = torch.randperm(4)
        with dense_slots(), Operations() as operations:
            step(numbers)
        steps.append(operations.seen)
    assert steps[1] == steps[2]
    with_the_host = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}
    assert not with_the_host & {operation for operation, _ in steps[1]}


def test_warm_up_and_capture_share_a_stream_and_only_the_capture_is_declared(monkeypatch):
    """PyTorch warns of a capturable optimiser outside a capture, and refuses any other inside."""
    events = []

    def watched(event):
        @contextmanager
        def context(*arguments, stream=None):
            yield
            events.append(
                (event, stream or arguments[0], step.optimiser.param_groups[-1]["capturable"])
            )

        return context

    stand_ins = {"Stream": Mock, "current_stream": Mock, "CUDAGraph": Mock()}
    for name, value in (stand_ins | {n: watched(n) for n in ("stream", "graph")}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    protocol = Protocol(points=32).settled("")
    step = Step(new_network("rscnn", 4), protocol, four_examples(), Hardware(compiled=True))
    for _ in range(6):
        step(torch.arange(4))
    side = events[0][1]
    assert events == [("stream", side, False)] * 3 + [("graph", side, True)]
    assert torch.cuda.CUDAGraph().replay.call_count == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("network", MAIN_NETWORKS)
def test_the_compiled_step_learns_on_cuda(furniture, network):
    log = rows(
        train(furniture, network, device="cuda", precision="auto", epochs=20).folder / "epochs.csv"
    )
    assert float(log[-1]["loss"]) < float(log[0]["loss"])
    assert {row["skipped_steps"] for row in log} == {"0"}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, points):
        self.seen.append(points[0])
        return points.mean(1)


def test_votes_show_the_network_what_the_papers_do():
    cloud = np.float32([[[1, 2, 0]] * 64])
    rotation, scaling = Recorder(), Recorder()
    summed = predict(rotation, cloud, Protocol(points=32, vote="rotation"), "cpu")
    angles = sorted(round(math.degrees(math.atan2(p[0, 2], p[0, 0]))) % 360 for p in rotation.seen)
    assert angles == list(range(0, 360, 30)) and summed[0, 0] == pytest.approx([0, 24, 0], abs=1e-4)
    averaged = predict(scaling, cloud, Protocol(points=32, vote="scaling", evaluations=2), "cpu")
    assert [len(points) for points in scaling.seen] == [64] + [32] * 18
    expected = torch.stack([points[0].softmax(0) for points in scaling.seen[:10]]).mean(0)
    assert averaged[0, 0] == pytest.approx(expected.numpy(), abs=1e-5)
    assert all(2 / 3 <= points[0, 0] <= 1.5 and points[0, 2] == 0 for points in scaling.seen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MAIN_NETWORKS)
def test_a_prediction_does_not_depend_on_its_batch(name, dtype):
    clouds = np.stack([cloud for *_, cloud in furniture_objects(11, 0)])
    protocol = Protocol().changed(points=64, image_size=16)
    network = new_network(name, 4, protocol.images).frozen(dtype)
    voting = [replace(protocol, vote="scaling"), replace(protocol, sampling="random")]
    for chosen in [protocol, *voting * (name == "rscnn")]:
        together = predict(network, clouds, chosen, "cpu")
        assert np.array_equal(
            predict(network, clouds[[9, 2, 7]], chosen, "cpu"), together[[9, 2, 7]]
        )
