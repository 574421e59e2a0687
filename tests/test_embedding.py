from functools import partial

import numpy as np
import plain
import pytest
import torch
from devices import DEVICES
from helpers import DATA, meshes, read_release, scan
from safetensors.torch import load_file, save_file

import m40clean
from m40clean.models.embedder import embed, load_network, spread
from m40clean.pipeline.embeddings import BUNDLED
from m40clean.pipeline.features import network_input
from m40clean.work import Workers

WEIGHTS = BUNDLED["pointnext-s"]


@pytest.fixture(scope="module")
def clouds():
    return np.stack([network_input(scan(m, 1024, 0), "z") for m in meshes(10)])


@pytest.mark.parametrize("device", DEVICES)
def test_network_matches_the_plain_one(clouds, device):
    embeddings, logits = plain.pointnext(load_file(WEIGHTS), torch.from_numpy(clouds))
    network = load_network(WEIGHTS, device, torch.float32)
    ours = network.embed(torch.from_numpy(clouds).to(device))
    assert (ours.cpu() - embeddings).abs().max() < 1e-3
    assert (network.classify(ours).cpu() - logits).abs().max() < 1e-3
    halved = load_network(WEIGHTS, device, torch.bfloat16).embed(
        torch.from_numpy(clouds).to(device)
    )
    assert torch.cosine_similarity(halved.cpu(), embeddings).min() > 0.9995


@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_the_reference(real, device):
    test = read_release(real / "modelnet40_ply_hdf5_2048", "test")
    reference = np.load(DATA / "pointnext-s.logits.npz")
    points = test["data"][[test["id"].index(i) for i in reference["ids"]]]
    network = load_network(DATA / "pointnext-s.safetensors", device, torch.float32)
    parts = spread(partial(embed, network, device), np.array_split(points, 20), device, Workers())
    embeddings = torch.from_numpy(np.concatenate(list(parts)))
    logits = network.classify(embeddings.to(device)).cpu().numpy()
    assert np.abs(logits - reference["logits"]).max() < 0.02


def test_embedding_leaves_torchs_threads_alone(clouds):
    before = torch.get_num_threads()
    assert m40clean.audit(clouds, "run").record["computed"]["embeddings"] == len(clouds)
    assert torch.get_num_threads() == before


def test_input_is_the_prefix_of_a_farthest_point_cloud():
    dense = torch.from_numpy(scan(meshes(1)[0], 4000, 0))[None]
    ordered = dense[0, plain.farthest_points(dense, 2048)[0]].numpy()
    ordered -= ordered.mean(axis=0)
    expected = ordered[:1024] / np.linalg.norm(ordered, axis=1).max()
    np.testing.assert_allclose(network_input(ordered, "y"), expected, atol=1e-6)


def test_wrong_weights_are_refused(clouds, tmp_path):
    save_file({"other": torch.zeros(1)}, "other.safetensors")
    (tmp_path / "text.pt").write_text("not weights")
    for name in ("other.safetensors", "text.pt", "unknown"):
        with pytest.raises(m40clean.BadInput, match=name):
            m40clean.audit(clouds, "run", embedder=name)
    assert not (tmp_path / "run").exists()
