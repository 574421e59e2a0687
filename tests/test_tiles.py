"""SimpleView's convolutions on a CPU, against PyTorch's."""

import numpy as np
import pytest
import torch
from helpers import meshes, scan, unit_sphere
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from m40clean.models.card import Images
from m40clean.models.registry import new_network
from m40clean.ops.cpu_products import ROWS, multiply
from m40clean.ops.threads import thread_count_kept
from m40clean.ops.tiles import Filters, Tiles
from m40clean.ops.tiling import Tiling


@given(
    sizes=st.tuples(st.integers(ROWS, 20), st.integers(1, 9), st.integers(1, 70)),
    transposed=st.booleans(),
    add=st.booleans(),
)
def test_small_products_match_numpy(sizes, transposed, add):
    (rows, inner, columns), random = sizes, np.random.default_rng(sizes)
    left = random.normal(size=(inner, rows)).T if transposed else random.normal(size=(rows, inner))
    right, result = random.normal(size=(inner, columns)), random.normal(size=(rows + 1, columns))
    expected = result.copy()
    expected[:-1] = left @ right + add * result[:-1]
    multiply(left, right, result[:-1], add)
    np.testing.assert_allclose(result, expected, atol=1e-12)


def normed(mean, variance, norm):
    gain = norm[0] * (variance + 0.1).rsqrt()
    return torch.stack([gain, norm[1] - mean * gain])


def plain_layer(x, weight, stride, norm, shortcut):
    x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
    gain, shift = normed(x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0), norm)[..., None, None]
    x = x * gain + shift + (0 if shortcut is None else shortcut)
    return x.relu() if weight.shape[-1] > 1 else x


def tiled_layer(x, weight, stride, norm, shortcut):
    x, found = x.convolved(Filters.of(weight, stride))
    return x.normed(normed(found.mean, found.variance, norm), shortcut, weight.shape[-1] > 1)


@given(
    size=st.integers(1, 45),
    batch=st.tuples(st.integers(1, 4), st.integers(1, 3)),
    widths=st.tuples(st.integers(ROWS, 20), st.integers(ROWS, 36)),
    marks=st.sampled_from([0, 1, 3, 30, 3000]),
    threads=st.integers(1, 3),
)
def test_tiles_match_dense_layers_in_output_and_gradient(size, batch, widths, marks, threads):
    torch.manual_seed(size + marks)
    marked = (torch.rand(*batch, size, size) * size**2 < marks).float()
    # Emptiness is not zero, so that it differs from the padding.
    images = (marked * torch.randn_like(marked) - 0.5).double().view(-1, 1, size, size)
    narrow, wide = widths
    shapes = [
        (narrow, 1, 3),
        (narrow, narrow, 3),
        (wide, narrow, 3),
        (wide, narrow, 1),
        (wide, wide, 3),
    ]
    weights = [torch.randn(d, c, k, k).double().requires_grad_() for d, c, k in shapes]
    norms = [torch.randn(2, d).double().requires_grad_() for d, *_ in shapes]

    def network(layer, x):
        x = layer(x, weights[0], 1, norms[0], None)
        x = layer(x, weights[1], 1, norms[1], x)
        main, shortcut = (layer(x, weights[n], 2, norms[n], None) for n in (2, 3))
        return layer(main, weights[4], 1, norms[4], shortcut)

    def with_gradients(result):
        return result, torch.autograd.grad((result * mixture).sum(), weights + norms)

    expected = network(plain_layer, images).movedim(1, 3)
    mixture = torch.randn_like(expected)
    with thread_count_kept():
        torch.set_num_threads(threads)
        tiling = Tiling(marked, reaches=(2, 5))
        last = network(tiled_layer, Tiles(tiling, tiling.rows_of(images.movedim(1, 3))))
        found = with_gradients(last.tiling.images_of(last.rows))
    torch.testing.assert_close(found, with_gradients(expected))


def test_empty_tiles_are_computed_once_for_each_way_of_seeing_the_border():
    marked = torch.zeros(2, 6, 128, 128)
    marked[1, 0, 65, 65] = 1
    tiling = Tiling(marked, reaches=(2,))
    assert [tiling.tiles(range(n, n + 1)) for n in (0, 1)] == [slice(0, 9), slice(9, 9 + 9 + 4)]
    assert tiling.weights.sum() == tiling.pixels == marked.numel()


def simpleview(images):
    torch.manual_seed(0)
    network = new_network("simpleview-3-views", 5, images)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Even the farthest pixel then leaves its mark.
            module.weight.data.fill_(1)
            module.bias.data.fill_(1)
    return network


def embeddings_and_gradients(network, clouds):
    torch.manual_seed(1)
    embeddings = network.embed(clouds)
    mixed = (embeddings * torch.randn(embeddings.shape)).sum()
    weights = [*network.stem.parameters(), *network.blocks.parameters()]
    return embeddings, torch.autograd.grad(mixed, weights)


def test_simpleview_skips_only_what_no_point_reaches():
    # One of these lone points lies at the very end of each stage's reach.
    pixels = torch.arange(16).double()
    clouds = torch.stack([pixels, pixels, 0 * pixels], 1)[:, None] * 1.4 / 64
    network = simpleview(Images()).double().eval().requires_grad_(False)
    found = network.frozen(torch.float64).embed(clouds)
    torch.testing.assert_close(found, network.embed(clouds), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("images", [Images(), Images(75, 0.04, 0.05, crop=0.35)], ids=str)
def test_simpleview_trains_on_tiles_as_on_whole_images(images):
    """The last cloud is out of sight."""
    torch.manual_seed(0)
    clouds = (torch.rand(3, 1, 3).double() - 0.5) * torch.tensor([1, 2, 99])[:, None, None]
    network = simpleview(images).double()
    expected = embeddings_and_gradients(network, clouds)
    found = embeddings_and_gradients(network.stream(), clouds)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_simpleviews_gradients_lose_little_to_rounding(dtype):
    clouds = torch.from_numpy(np.stack([unit_sphere(scan(m, 1024, 0)) for m in meshes(2)]))
    exact = embeddings_and_gradients(simpleview(Images()).double(), clouds.double())
    found = embeddings_and_gradients(simpleview(Images()).multiply_in(dtype).stream(), clouds)
    for ours, expected in zip([found[0], *found[1]], [exact[0], *exact[1]], strict=True):
        assert ours.dtype == torch.float32
        assert (ours - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_simpleview_embeds_an_object_alike_alone_and_in_a_batch(dtype):
    clouds = torch.from_numpy(np.stack([unit_sphere(scan(m, 1024, 0)) for m in meshes(3)]))
    network = simpleview(Images()).eval()
    frozen, expected = network.frozen(dtype), network.embed(clouds)
    together = frozen.embed(clouds)
    assert torch.equal(frozen.embed(clouds[1:2]), together[1:2])
    assert (together - expected).norm() < 2 * max(torch.finfo(dtype).eps, 1e-5) * expected.norm()
