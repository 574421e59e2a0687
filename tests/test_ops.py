import os
import subprocess
import sys

import numpy as np
import plain
import pytest
import torch
from devices import GPU, KERNEL_DEVICE
from hypothesis import given
from hypothesis import strategies as st

from m40clean.ops import cpu, points
from m40clean.ops.linear import linear
from m40clean.ops.pooling import max_and_mean
from m40clean.ops.threads import thread_count_kept


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    """A set of kernels and its device. Without a GPU, Triton's interpreter runs them."""
    if request.param == "cpu":
        return points, "cpu"
    pytest.importorskip("triton")
    from m40clean.ops import cuda

    return cuda, KERNEL_DEVICE


def cloud(batch, size, seed=0):
    # A coarse grid makes ties, repeated points, and points exactly on a ball's surface.
    return torch.randint(-8, 9, (batch, size, 3), generator=torch.manual_seed(seed)) / 8


@pytest.mark.parametrize(("size", "count"), [(1, 1), (37, 37), (300, 40)])
def test_farthest_points(kernels, size, count):
    ops, device = kernels
    given_points = cloud(2, size)
    picks = ops.farthest_points(given_points.to(device), count)
    assert torch.equal(picks.cpu().long(), plain.farthest_points(given_points, count))


@pytest.mark.parametrize(("radius", "slots"), [(0.01, 4), (0.5, 32), (0.75, 48), (4.0, 5)])
def test_ball_query(kernels, radius, slots):
    ops, device = kernels
    given_points, centres = cloud(2, 203), cloud(2, 21, seed=1)
    groups = ops.ball_query(given_points.to(device), centres.to(device), radius, slots)
    assert torch.equal(groups.cpu().long(), plain.ball_query(given_points, centres, radius, slots))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("slots", "inputs", "hidden", "outputs"),
    [(32, 32, 0, 64), (5, 35, 0, 131), (48, 8, 0, 600), (128, 64, 96, 128), (16, 35, 7, 200)],
)
def test_grouped_max(kernels, dtype, slots, inputs, hidden, outputs):
    ops, device = kernels
    if ops is not points and dtype == torch.bfloat16 and not GPU:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    groups = plain.ball_query(cloud(2, 90), cloud(2, 11, seed=1), 0.8, slots).int()
    values, shifts = torch.randn(2, 90, inputs), torch.randn(2, 11, inputs)
    weight = torch.randn(outputs, hidden or inputs) / (hidden or inputs) ** 0.5
    middle = (torch.randn(hidden, inputs) / inputs**0.5, torch.randn(hidden)) if hidden else None
    arguments = (t.to(device) for t in (values, shifts, groups, weight.to(dtype)))
    maxima = (
        ops.grouped_max(*arguments, middle and [t.to(device, dtype) for t in middle]).float().cpu()
    )
    expected = plain.grouped_max(values, shifts, groups, weight, middle)
    assert (expected < 0).any()
    assert (maxima - expected).abs().max() < (1e-4 if dtype == torch.float32 else 0.06)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("slots", "hidden", "outputs", "floor"),
    [(48, 64, 16, 0.0), (64, 128, 131, -3e38), (5, 7, 3, -3e38), (200, 33, 70, -0.5)],
)
def test_related_max(kernels, dtype, slots, hidden, outputs, floor):
    ops, device = kernels
    if ops is not points and dtype == torch.bfloat16 and not GPU:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    places = cloud(2, 90), cloud(2, 11, seed=1)
    places += (plain.ball_query(*places, 0.8, slots).int(),)
    mix, weight = torch.randn(8, hidden) / 2, torch.randn(outputs, hidden) / hidden**0.5
    bias, features = torch.randn(outputs), [torch.randn(2, n, outputs) for n in (90, 11)]
    layers = mix.to(device), weight.to(device, dtype), bias.to(device)
    maxima = ops.related_max(
        *(t.to(device) for t in places), layers, *(t.to(device) for t in features), floor
    )
    expected = plain.related_max(*places, (mix, weight, bias), *features, floor)
    assert (expected < 0).any()
    assert (maxima.cpu() - expected).abs().max() < (1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize(("size", "k"), [(1, 1), (20, 20), (45, 7), (45, 40), (700, 20)])
def test_nearest_graph(kernels, size, k):
    ops, device = kernels
    if ops is not points and not GPU and size * k > 500:
        pytest.skip("too slow for Triton's interpreter")
    features = cloud(2, size)
    graph = ops.nearest_graph(features.to(device), k).cpu().long()
    distances = (features[:, :, None] - features[:, None]).square().sum(-1)
    assert torch.equal(graph, distances.argsort(stable=True)[..., :k])
    assert torch.equal(*(distances.gather(2, g) for g in (graph, plain.nearest_graph(features, k))))


@given(
    size=st.integers(1, 200),
    width=st.integers(1, 70),
    k=st.integers(1, 100),
    levels=st.sampled_from([1, 2, 50]),
    threads=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_nearest_graph_at_any_size_and_with_ties(size, width, k, levels, threads, seed):
    features = torch.randint(levels, (3, size, width), generator=torch.manual_seed(seed)).float()
    with thread_count_kept():
        torch.set_num_threads(threads)
        graph = points.nearest_graph(features, min(k, size))
        assert torch.get_num_threads() == threads
    distances = (features[:, :, None] - features[:, None]).square().sum(-1)
    assert torch.equal(graph.long(), distances.argsort(stable=True)[..., :k])


@given(sizes=st.tuples(*[st.integers(1, 70)] * 3), biased=st.booleans(), strided=st.booleans())
def test_linear_maps_of_any_size(sizes, biased, strided):
    rows, inputs, outputs = sizes
    torch.manual_seed(rows)
    x, weight = torch.randn(2, rows + strided, inputs)[:, :rows], torch.randn(outputs, inputs)
    bias = torch.randn(outputs) * biased
    expected = x.double() @ weight.double().T + bias
    found = linear(x, weight, bias if biased else None)
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("k", [5, 40, 50])
def test_nearest_graph_names_distinct_points_for_broken_features(broken, k):
    features = torch.randn(2, 50, 4, generator=torch.manual_seed(0))
    features[0, ::2], features[0, 1, 2], features[1] = broken, torch.inf, broken
    graph = points.nearest_graph(features, k)
    assert graph.min() >= 0 and graph.max() < 50
    assert graph.sort().values.diff().all()


@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 50), st.integers(1, 40)),
    slope=st.sampled_from([0.0, 0.2]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_max_and_mean_with_their_gradients(sizes, slope, dtype, seed):
    torch.manual_seed(seed)
    exact = torch.promote_types(dtype, torch.float32)
    rows = torch.randn(sizes).to(dtype).requires_grad_()
    gain, shift = (torch.randn(sizes[2], dtype=exact, requires_grad=True) for _ in range(2))
    activated = torch.nn.functional.leaky_relu(rows * gain + shift, slope)
    expected = torch.stack([activated.max(1).values, activated.mean(1)], 1)
    ours, shares = max_and_mean(rows, gain, shift, slope), torch.randn_like(expected)
    sides = (
        [out, *torch.autograd.grad(out, (rows, gain, shift), shares)] for out in (ours, expected)
    )
    torch.testing.assert_close(*sides)


@pytest.mark.parametrize("slots", [1, 2, 5, 20])
def test_gathered_max(kernels, slots):
    ops, device = kernels
    values, groups = torch.randn(2, 30, 70) - 2, torch.randint(30, (2, 19, slots))
    maxima = ops.gathered_max(values.to(device), groups.int().to(device))
    assert torch.equal(maxima.cpu(), plain.gather(values, groups).amax(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("size", "inputs", "outputs"), [(1, 9, 7), (700, 128, 1000), (70, 515, 130)]
)
def test_product_max(kernels, dtype, size, inputs, outputs):
    ops, device = kernels
    if ops is not points and dtype == torch.bfloat16 and not GPU:
        dtype = torch.float16  # Triton's interpreter cannot multiply bfloat16.
    values, weight = torch.randn(3, size, inputs), torch.randn(outputs, inputs) / inputs**0.5
    values, weight = values.to(dtype), weight.to(dtype)
    maxima = ops.product_max(values.to(device), weight.to(device)).cpu()
    torch.testing.assert_close(maxima, (values.float() @ weight.float().T).amax(1).to(dtype))


@given(st.integers(1, 300), st.integers(1, 20), st.integers(0, 99))
def test_nearest_neighbours(size, count, seed):
    random, count = np.random.default_rng(seed), min(count, size)
    known, asked = (random.normal(size=(3, n)).astype(np.float32) for n in (size, 7))
    indices, distances = cpu.nearest_neighbours(known, asked, count)
    exact = np.linalg.norm(asked.T[:, None] - known.T, axis=2)
    np.testing.assert_allclose(distances, np.sort(exact)[:, :count], rtol=3e-4)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, indices, 1), rtol=3e-4)
    assert all(len(set(row)) == count for row in indices.tolist())


COMPILE = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from m40clean.ops import cuda, cuda_slots, slots

class Compiler:
    def __init__(self, kernel):
        self.kernel = kernel
    def __getitem__(self, grid):
        return self.compile
    def compile(self, *arguments, **constants):
        options = {k: constants.pop(k) for k in list(constants) if k not in self.kernel.arg_names}
        kinds = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32"}
        kinds |= {int: "i32", float: "fp32", type(None): "constexpr"}
        types = [kinds[getattr(a, "dtype", type(a))] for a in arguments]
        signature = dict(zip(self.kernel.arg_names, types + ["constexpr"] * len(constants)))
        constants |= {name: None for name, a in zip(signature, arguments) if a is None}
        aligned = {(n,): [["tt.divisibility", 16]] for n, t in enumerate(types) if t[0] == "*"}
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
        assert compiled.asm["cubin"]
        print(compiled.metadata.shared)

def related(hidden, outputs, dtype):
    points, values = torch.zeros(1, 128, 3), torch.zeros(1, 128, outputs)
    layers = torch.zeros(8, hidden), torch.zeros(outputs, hidden, dtype=dtype), values[0, 0]
    cuda.related_max(points, points, torch.zeros(1, 128, 64, dtype=torch.int32), layers, values, values, 0.0)

for name in ("_farthest_points", "_ball_query", "_grouped_max", "_related_max", "_nearest_by_products", "_gathered_max", "_product_max"):
    setattr(cuda, name, Compiler(getattr(cuda, name)))
cuda_slots.forward, cuda_slots.backward = Compiler(cuda_slots.forward), Compiler(cuda_slots.backward)
"""
EVERY_KERNEL = """
points = torch.zeros(1, 1024, 3)
cuda.farthest_points(points, 512)
groups = cuda.ball_query(points, points[:, :64], 0.1, 32)
weight = torch.zeros(512, 256, dtype=torch.bfloat16)
cuda.grouped_max(torch.zeros(1, 128, 256), torch.zeros(1, 64, 256), groups, weight)
middle = weight[:96, :64], weight[0, :96]
cuda.grouped_max(torch.zeros(1, 128, 64), torch.zeros(1, 64, 64), groups, weight[:128, :96], middle)
cuda.gathered_max(torch.zeros(1, 1024, 64), cuda.nearest_graph(points, 20))
related(64, 16, torch.bfloat16)
related(128, 131, torch.bfloat16)
cuda.product_max(weight[None, :, :128], weight[:, :128])
slots.is_dense = lambda tensor: True
values, weight = torch.zeros(1, 128, 64, requires_grad=True), torch.zeros(64, 64, requires_grad=True)
rows = slots.Slots.gathered(values, groups, values[:, :64]).activated(weight[0], weight[1])
factors = slots.products(rows, weight, None, torch.bfloat16)[0]
slots.extreme_rows(rows, torch.ones(64), factors)[0].sum().backward()
"""
WIDEST_IN_FLOAT32 = """
values, groups = torch.zeros(1, 128, 256), torch.zeros(1, 128, 32, dtype=torch.int32)
weight = torch.zeros(512, 256)
cuda.grouped_max(values, values, groups, weight)
middle = weight[:128, :128], weight[0, :128]
cuda.grouped_max(values[..., :128], values[..., :128], groups, weight[:256, :128], middle)
related(128, 131, torch.float32)
"""
WIDEST_IN_BOTH = f"""{WIDEST_IN_FLOAT32}
values, weight, middle = values[..., :128], weight.bfloat16(), [m.bfloat16() for m in middle]
cuda.grouped_max(values, values, groups.repeat(1, 1, 4), weight[:256, :128], middle)
related(128, 131, torch.bfloat16)
cuda.product_max(values.bfloat16().repeat(1, 8, 1), weight[:, :128])
"""


@pytest.mark.parametrize(
    ("capability", "shared_kib", "calls", "count"),
    [(90, 227, EVERY_KERNEL, 15), (86, 99, WIDEST_IN_BOTH, 6), (75, 64, WIDEST_IN_FLOAT32, 3)],
    ids=["H100", "RTX 3090", "T4"],
)
def test_triton_kernels_compile_and_fit(tmp_path, capability, shared_kib, calls, count):
    """The interpreter accepts code that the compiler does not, and knows no shared memory."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE + calls, str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    needed = list(map(int, done.stdout.split()))
    assert len(needed) == count and max(needed) <= shared_kib << 10, done.stderr
