import plain
import pytest
import torch
from devices import KERNEL_DEVICE, dense_slots
from hypothesis import given, settings
from hypothesis import strategies as st

from m40clean.ops import dense_operators, slot_passes
from m40clean.ops.slot_groups import Groups
from m40clean.ops.slots import (
    Slots,
    extreme_products,
    extreme_rows,
    groups_of,
    moments,
    products,
    projected,
)

KINDS = ["moments", "rows", "scaled rows", "products", "extreme products"]
SOURCES = ["gathered", "stored", "projected"]
SIZES = st.tuples(*(st.integers(1, most) for most in (5, 6, 45, 40, 40)))


@pytest.fixture(params=["chunked", "dense"])
def passes(request):
    """Tensors are made where those passes run."""
    if request.param == "chunked":
        yield
    else:
        with dense_slots(wide=True), torch.device(KERNEL_DEVICE):
            yield


def row_numbers(groups, indices):
    """The row that stands for each slot, and how many rows there are."""
    if isinstance(groups, Groups):
        numbers = torch.zeros_like(indices).flatten()
        numbers[groups.kept] = torch.arange(len(groups.kept))
        numbers, own = numbers.view_as(indices), indices != indices[..., :1]
        return numbers.where(own, numbers[..., :1]), len(groups.kept)
    numbers = torch.arange(indices.numel()).view_as(indices)
    own = (indices != indices[..., :1]).flip(2).cumsum(2).flip(2) > 0
    return numbers.where(own, numbers[..., :1]), indices.numel()


def both_ways(source, kind, activated, sizes, dtype=torch.float64, precision=None, padded=False):
    """Our result, mean and variance with the gradients of a mixture of them; then the oracle's."""
    batch, count, slots, channels, width = sizes
    inputs = []

    def noise(shape, dtype=dtype):
        # The same numbers on every device.
        return torch.randn(shape, dtype=dtype, device="cpu").to(torch.get_default_device())

    def drawn(*shape):
        inputs.append(noise(shape).requires_grad_())
        return inputs[-1]

    # So few points make many slots repeat the first of their group.
    indices = torch.randint(7, (batch, count, slots), device="cpu").to(torch.get_default_device())
    if padded:
        filled = torch.randint(slots, (batch, count, 1))
        indices = indices.where(torch.arange(slots) <= filled, indices[..., :1])
    groups = groups_of(indices)
    numbers, row_count = row_numbers(groups, indices)

    def drawn_rows(width):
        """Rows, and the slots that they stand for."""
        rows = drawn(row_count, width)
        return rows, rows[numbers]

    known = None
    if source == "gathered":
        values, offsets = drawn(batch, 7, channels), drawn(batch, count, channels)
        ours = Slots.gathered(values, indices, offsets)
        rows = plain.gather(values, indices) + offsets[:, :, None]
    elif source == "stored":
        values, rows = drawn_rows(channels)
        ours = Slots.stored(groups, values)
    else:
        (values, narrow), weight, bias = drawn_rows(3), drawn(channels, 3), drawn(channels)
        ours, known = projected(groups, values, weight, bias, precision)
        rows = narrow @ weight.T + bias
    if activated and kind != "moments":
        gain, bias = drawn(channels), drawn(channels)
        ours, rows = ours.activated(gain, bias), (rows * gain + bias).relu()
    if "products" in kind:
        weight, bias = drawn(width, channels), drawn(width)
        rows = rows @ weight.T + bias
    elif kind == "scaled rows":
        factors, by_slot = drawn_rows(channels)
        rows = rows * by_slot
    signs = noise(rows.shape[3]).sign()
    result, found = {
        "moments": lambda: (groups.rows_of(rows), known or moments(ours)),
        "rows": lambda: extreme_rows(ours, signs),
        "scaled rows": lambda: extreme_rows(ours, signs, factors),
        "products": lambda: products(ours, weight, bias, precision),
        "extreme products": lambda: extreme_products(ours, signs, weight, bias, precision),
    }[kind]()
    assert found.rows == batch * count * slots
    if kind in ("moments", "products"):
        result, expected = result[numbers.unique()], groups.rows_of(rows)[numbers.unique()]
    else:
        expected = (rows * signs).amax(2) * signs
    flat = rows.flatten(0, 2)
    sides = [result, *found[:2]], [expected, flat.mean(0), flat.var(0, correction=0)]
    shares = [noise(part.shape) for part in sides[1]]
    return [[*side, *torch.autograd.grad(side, inputs, shares, True)] for side in sides]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", SOURCES)
@given(
    activated=st.booleans(),
    sizes=SIZES,
    threads=st.integers(1, 4),
    chunk_rows=st.integers(1, 300),
    seed=st.integers(0, 99),
)
def test_chunked_passes_match_plain_rows(source, kind, activated, sizes, threads, chunk_rows, seed):
    before = torch.get_num_threads()
    torch.manual_seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slot_passes, "_CHUNK_VALUES", 1)
        patch.setattr(slot_passes, "_LEAST_ROWS", chunk_rows)
        torch.set_num_threads(threads)
        try:
            torch.testing.assert_close(*both_ways(source, kind, activated, sizes))
            assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=4)
@given(
    activated=st.booleans(),
    sizes=SIZES,
    channel_block=st.sampled_from([16, 64]),
    seed=st.integers(0, 99),
)
def test_dense_passes_match_plain_rows(source, kind, activated, sizes, channel_block, seed):
    torch.manual_seed(seed)
    with dense_slots(), torch.device(KERNEL_DEVICE), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_operators, "_CHANNELS", channel_block)
        torch.testing.assert_close(*both_ways(source, kind, activated, sizes, padded=True))


@pytest.mark.usefixtures("passes")
@pytest.mark.parametrize("kind", ["products", "extreme products"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("source", "sizes", "bfloat16_error"),
    [
        ("gathered", (4, 50, 32, 32, 64), 0.1),
        # Among many distinct rows, rounding changes more winners, and so moves their gradients.
        ("stored", (4, 50, 40, 35, 67), 0.2),
        ("projected", (4, 50, 40, 35, 67), 0.2),
    ],
)
def test_products_in_lower_precision(source, sizes, bfloat16_error, kind, precision):
    torch.manual_seed(0)
    sides = both_ways(source, kind, True, sizes, torch.float32, precision)
    error = bfloat16_error if precision == torch.bfloat16 else 1e-4
    assert sides[0][0].dtype == (precision if kind == "products" else torch.float32)
    assert all(part.dtype == torch.float32 for part in sides[0][1:])
    for ours, expected in zip(*sides, strict=True):
        assert (ours - expected).norm() < error * expected.norm()


@pytest.mark.usefixtures("passes")
@pytest.mark.parametrize("narrow", [False, True])
def test_a_small_spread_survives_a_large_mean(narrow):
    torch.manual_seed(0)
    rows = torch.randn(4, 100, 32, 8) + 3000
    slots, same = Slots.full(rows), (torch.eye(8), torch.zeros(8), None)
    found = projected(slots.groups, slots.values, *same)[1] if narrow else moments(slots)
    expected = rows.double().flatten(0, 2).var(0, correction=0)
    torch.testing.assert_close(found.variance.double(), expected, rtol=1e-3, atol=0)


@pytest.mark.usefixtures("passes")
def test_a_broken_value_shows_in_the_moments_and_stays_in_range():
    """That is how a training step comes to be skipped."""
    rows = torch.randn(2, 3, 5, 16)
    rows[1, 2, 3, 4] = torch.nan
    weight = torch.randn(8, 16, requires_grad=True)
    best, found = extreme_products(Slots.full(rows), torch.ones(8), weight, None, None)
    (best.sum() + found.variance.sum()).backward()
    assert found.mean.isnan().all() and not weight.grad.isfinite().all()
    assert moments(Slots.full(rows)).mean.isnan().tolist() == [c == 4 for c in range(16)]
