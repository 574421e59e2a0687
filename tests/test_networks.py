import json
from contextlib import nullcontext

import numpy as np
import plain
import pytest
import torch
from devices import DEVICES, KERNEL_DEVICE, dense_slots
from helpers import meshes, scan, unit_sphere
from safetensors.torch import load_file, save_file

import m40clean
from m40clean.models.card import Card, Images, read_card
from m40clean.models.depth import depth_images, random_windows
from m40clean.models.layers import Layers
from m40clean.models.registry import MAIN_NETWORKS, NETWORKS, bundled, new_network
from m40clean.models.weights import load_weights, save_weights

SIZE = 32
CLASSES = list("abcde")


@pytest.fixture(scope="module")
def clouds():
    # Small, so that some balls overflow and others need padding.
    return torch.from_numpy(np.stack([unit_sphere(scan(m, 96, 0)) for m in meshes(4)])) * 0.6


def disturbed(name, clouds):
    """A network without dropout whose norms have scales of both signs and real statistics."""
    torch.manual_seed(0)
    network = new_network(name, len(CLASSES), Images(SIZE))
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1).mul_(torch.randn_like(module.weight).sign())
            module.bias.data.normal_(0, 0.2)
            module.momentum = 0.95
    with torch.no_grad():
        network(clouds)
    return network


def oracle(name, weights, clouds, training=False):
    camera = {"size": SIZE} if name.startswith("simpleview") else {}
    return plain.NETWORKS[name](weights, clouds, training, **camera)


def test_parameter_counts_are_the_papers():
    assert {model.name: model.parameters for model in m40clean.list_models()} == {
        "pointnet": 3_471_473,
        "pointnet2": 1_742_856,
        "dgcnn": 1_809_576,
        "rscnn": 1_289_473,
        "simpleview": 803_992,
        "simpleview-1-view": 722_072,
        "simpleview-3-views": 754_840,
        "simpleview-orthographic": 803_992,
        "simpleview-pooling": 722_072,
        "simpleview-min-depth": 803_992,
        "pointnext-s": 1_373_512,
        "pointnext-s-64": 4_523_112,
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_inference_matches_the_plain_network(name, device, clouds):
    network = disturbed(name, clouds).eval()
    embeddings, logits, *_ = oracle(name, network.state_dict(), clouds)
    assert embeddings.shape == (4, NETWORKS[name].embedding) and logits.std(0).min() > 1e-3
    network, clouds = network.to(device), clouds.to(device)
    tolerance = {"rtol": 1e-3, "atol": 1e-3 if device == "cpu" else 2e-2}
    for ours in (network.frozen(), network):
        torch.testing.assert_close(ours.embed(clouds).cpu(), embeddings, **tolerance)
        torch.testing.assert_close(ours(clouds).cpu(), logits, **tolerance)
    halved = network.frozen(torch.bfloat16).embed(clouds).cpu()
    assert halved.dtype == torch.float32
    assert torch.cosine_similarity(halved, embeddings).min() > 0.98


def test_simpleviews_folded_convolutions_for_a_gpu_match_the_plain_network(clouds):
    network = disturbed("simpleview", clouds)
    with dense_slots():
        found = network.frozen()(clouds)
    expected = oracle("simpleview", network.state_dict(), clouds)[1]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("way", ["plain", "chunked", "dense"])
@pytest.mark.parametrize("name", NETWORKS)
def test_training_matches_the_plain_network_in_loss_gradient_and_statistics(name, way, clouds):
    network, clouds, labels = disturbed(name, clouds).double(), clouds.double(), torch.arange(4)
    network.stream(way != "plain")
    for module in network.modules():
        module.momentum = 0.1
    weights = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    for key, _ in network.named_parameters():
        weights[key].requires_grad_()
    _, logits, *penalty = oracle(name, weights, clouds, training=True)
    expected = torch.nn.functional.cross_entropy(logits, labels) + sum(penalty)
    expected.backward()
    device = KERNEL_DEVICE if way == "dense" else "cpu"
    with dense_slots(wide=True) if way == "dense" else nullcontext():
        logits, penalty = network.to(device).logits_and_penalty(clouds.to(device))
        loss = torch.nn.functional.cross_entropy(logits, labels.to(device)) + penalty
        loss.backward()
    torch.testing.assert_close(loss.cpu(), expected)
    network.cpu()
    for key, parameter in network.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[key].grad, rtol=1e-6, atol=1e-7)
    for key, statistic in network.named_buffers():
        if "running" in key:
            torch.testing.assert_close(statistic, weights[key])


@pytest.mark.parametrize("slope", [0.0, 0.2])
def test_streaming_keeps_the_activation_of_any_layers(slope, clouds):
    layers = Layers(3, 8, 16, slope=slope)
    expected, layers.streaming = layers.pooled(clouds), True
    torch.testing.assert_close(layers.pooled(clouds), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MAIN_NETWORKS)
def test_training_in_bfloat16_is_one_graph_for_the_compiler(name, clouds):
    network = disturbed(name, clouds).multiply_in(torch.bfloat16).to(KERNEL_DEVICE)
    clouds = clouds[:, :48].contiguous().to(KERNEL_DEVICE)
    compiled = torch.compile(network.logits_and_penalty, backend="aot_eager", fullgraph=True)
    with dense_slots(wide=True):
        expected = network.stream()(clouds)
        logits, _ = compiled(clouds)
        logits.square().sum().backward()
    assert logits.dtype == torch.float32
    assert torch.cosine_similarity(logits.flatten(), expected.flatten(), 0) > 0.99
    assert all(p.grad.isfinite().all() and p.dtype == torch.float32 for p in network.parameters())


def test_each_camera_sees_a_point_where_it_should():
    images = depth_images(torch.tensor([[[0.1, 0.2, 0.3]]]), (1, 2, 3, 4, 5, 6), 128, False, False)
    pixels = [[56, 68], [55, 51], [52, 58], [54, 79], [48, 69], [76, 68]]
    assert images.nonzero()[:, 2:].tolist() == pixels
    assert images.sum((1, 2, 3)).tolist() == pytest.approx([1.7, 1.5, 1.1, 1.3, 1.2, 1.6])


def test_a_pixel_joins_its_depths_and_unseen_points_leave_no_mark():
    points = torch.tensor([[[0, 0, -0.4], [0, 0, 0.6], [0, 0, -2], [5, 0, 0]]])
    for nearest, depth in [(False, 2 / (1 + 1 / 2)), (True, 1.0)]:
        image = depth_images(points, (1,), 128, False, nearest)
        assert image.count_nonzero() == 1 and image.sum() == pytest.approx(depth)


def test_random_windows_move_edges_within_their_reach():
    ramps = torch.arange(1.0, 101).expand(200, 1, 100, 100)
    assert torch.equal(random_windows(ramps, 0.0), ramps)
    left = random_windows(ramps, 0.35)[:, 0, 50, 0]
    assert 30 < left.max() <= 36 and 0.3 < (left == 0).float().mean() < 0.7


@pytest.mark.parametrize("name", MAIN_NETWORKS)
def test_any_networks_weights_round_trip_and_embed_for_an_audit(name, clouds, tmp_path):
    network, path = disturbed(name, clouds).eval(), tmp_path / "w.safetensors"
    card = Card(name, CLASSES, points=96, images=Images(SIZE), seed=3)
    save_weights(path, network.state_dict(), card)
    loaded, read = load_weights(path)
    assert read == card and torch.equal(loaded(clouds), network(clouds))
    size = path.stat().st_size
    save_weights(path, network.state_dict(), card, half=True)
    assert path.stat().st_size < 0.53 * size
    assert torch.cosine_similarity(load_weights(path)[0](clouds), network(clouds)).min() > 0.99
    shapes = [*clouds.numpy(), clouds[0].numpy() * 2]
    result = m40clean.audit(shapes, "run", embedder=path, method="paper", cosine=1e-5)
    assert result.record["computed"]["embeddings"] == 5
    assert [len(group) for group in result.groups] == [2]


def test_damaged_weights_are_refused(tmp_path):
    state, path = new_network("rscnn", 5).state_dict(), tmp_path / "w.safetensors"
    record = json.loads(Card("rscnn", CLASSES).metadata()["m40clean"])
    broken = state | {"head.out.bias": torch.full((5,), torch.nan)}
    for tensors, changed, cause in [
        (state, record | {"format": 99}, "upgrade"),
        (state, {"format": 1}, "damaged"),
        (state, record | {"card": record["card"] | {"network": "other"}}, "its network"),
        (state, record | {"card": record["card"] | {"network": "dgcnn"}}, "is not dgcnn"),
        (state, record | {"card": record["card"] | {"classes": ["a"]}}, "head.out"),
        (broken, record, "non-finite"),
    ]:
        save_file(tensors, path, {"m40clean": json.dumps(changed)})
        with pytest.raises(m40clean.BadInput, match=f"w.safetensors.*{cause}"):
            load_weights(path)


def test_bundled_weights_say_how_they_were_trained():
    for path in bundled().values():
        card = read_card(path)
        assert len(card.classes) == 40 and card.data["sha256"] and not card.selected_on_test
        assert card.protocol["turns"] != "none" and "head.out.bias" in load_file(path)
