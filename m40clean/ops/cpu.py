"""CPU kernels. A cloud is `(3, n)` float32, so that each inner loop runs on SIMD lanes.

Non-negative floats sort like their bits. The kernels compare distances as integers, because
the compiler vectorises an integer minimum but not an argmin.
"""

import numpy as np

from m40clean.ops.jit import Array, exact_kernel, f32, kernel

INDEX_BITS = 11
MAX_POINTS = 1 << INDEX_BITS
INDEX_MASK = MAX_POINTS - 1
FARTHEST_KEY = 0x7F000000


@kernel
def pack(squared_distance: np.float32, index: int) -> np.int32:
    """One sortable key: the distance to four digits, and the index in its lowest bits."""
    return np.int32((f32(squared_distance).view(np.int32) & ~INDEX_MASK) | index)


@kernel
def packed_distance(key: np.int32) -> np.float32:
    return np.sqrt(np.int32(key & ~INDEX_MASK).view(f32))


@exact_kernel
def farthest_points(cloud: Array, picks: Array) -> None:
    """Fill `picks` `(m,)` with farthest-point indices, from index 0; ties go to the lowest."""
    x, y, z = cloud[0], cloud[1], cloud[2]
    count = len(x)
    gaps = np.full(count, FARTHEST_KEY, np.int32)
    pick = np.int32(0)
    for step in range(len(picks)):
        picks[step] = pick
        px, py, pz = x[pick], y[pick], z[pick]
        widest = np.int32(0)
        for j in range(count):
            dx, dy, dz = x[j] - px, y[j] - py, z[j] - pz
            gap = min(gaps[j], f32(dx * dx + dy * dy + dz * dz).view(np.int32))
            gaps[j] = gap
            widest = max(widest, gap)
        pick = np.int32(count)
        for j in range(count):
            pick = min(pick, np.int32(j) if gaps[j] == widest else np.int32(count))


@kernel
def nearest_neighbours(cloud: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """Indices and distances `(m, k)`, nearest first, of `queries` `(3, m)` in `cloud`.

    The cloud has between `k` and `MAX_POINTS` points.
    """
    x, y, z = cloud[0], cloud[1], cloud[2]
    indices = np.empty((queries.shape[1], k), np.int16)
    distances = np.empty((queries.shape[1], k), f32)
    keys = np.full((len(x) + 63) // 64 * 64, FARTHEST_KEY, np.int32)
    for i in range(queries.shape[1]):
        qx, qy, qz = queries[0, i], queries[1, i], queries[2, i]
        nearest = np.int32(FARTHEST_KEY)
        for j in range(len(x)):
            dx, dy, dz = x[j] - qx, y[j] - qy, z[j] - qz
            keys[j] = pack(dx * dx + dy * dy + dz * dz, j)
            nearest = min(nearest, keys[j])
        for rank in range(k):
            if rank:
                # Keys that were taken wrap round to huge values, so no pass needs a branch.
                floor = np.uint32(nearest + 1)
                step = np.uint32(0xFFFFFFFF)
                for j in range(len(keys)):
                    step = min(step, np.uint32(np.uint32(keys[j]) - floor))
                nearest = np.int32(floor + step)
            indices[i, rank], distances[i, rank] = nearest & INDEX_MASK, packed_distance(nearest)
    return indices, distances


@exact_kernel
def ball_query(cloud: Array, centres: Array, squared_radius: np.float32, groups: Array) -> None:
    """Fill `groups` `(m, slots)` with the first points inside each ball, padded with the first."""
    x, y, z = cloud[0], cloud[1], cloud[2]
    slots = groups.shape[1]
    inside = np.zeros((len(x) + 7) // 8 * 8, np.uint8)
    words = inside.view(np.uint64)
    hits = np.empty(slots + 8, np.int32)
    for i in range(centres.shape[1]):
        cx, cy, cz = centres[0, i], centres[1, i], centres[2, i]
        for j in range(len(x)):
            dx, dy, dz = x[j] - cx, y[j] - cy, z[j] - cz
            inside[j] = dx * dx + dy * dy + dz * dz < squared_radius
        found = 0
        for word in range(len(words)):
            if words[word] and found < slots:
                for j in range(8 * word, 8 * word + 8):
                    hits[np.uint32(found)] = j
                    found += inside[np.uint32(j)]
        for slot in range(slots):
            groups[i, slot] = hits[slot if slot < found else 0] if found else 0


@kernel
def gather_slots(values: Array, shifts: Array, groups: Array, rows: Array, ends: Array) -> None:
    """Write `relu(values[slot] - shifts[group])` for all but the padded slots to `rows`.

    `rows` holds the bits of float32 (as int32) or of bfloat16 (as int16). `ends` `(m,)` gets
    the row at which each group ends.
    """
    dropped_bits = np.int32(32 - 8 * rows.itemsize)
    half = np.int32((1 << dropped_bits) >> 1)
    end = 0
    for i in range(len(groups)):
        for slot in range(groups.shape[1]):
            if slot and groups[i, slot] == groups[i, 0]:
                break
            source, shift, row = values[groups[i, slot]], shifts[i], rows[end]
            for c in range(len(row)):
                bits = f32(max(source[c] - shift[c], f32(0))).view(np.int32)
                row[c] = np.int32(bits + half) >> dropped_bits
            end += 1
        ends[i] = end


@kernel
def relate_slots(
    points: Array, centres: Array, groups: Array, mix: Array, rows: Array, ends: Array
) -> None:
    """Write `relu([length, offset, first offset, 1] @ mix)` for all but the padded slots.

    `points` and `centres` have a row each here. `ends` are as in `gather_slots`.
    """
    start, end = np.empty(mix.shape[1], f32), 0
    for i in range(len(groups)):
        for slot in range(groups.shape[1]):
            if slot and groups[i, slot] == groups[i, 0]:
                break
            point, centre, row = points[groups[i, slot]], centres[i], rows[end]
            x, y, z = point[0] - centre[0], point[1] - centre[1], point[2] - centre[2]
            if not slot:
                for c in range(len(row)):
                    start[c] = x * mix[4, c] + y * mix[5, c] + z * mix[6, c] + mix[7, c]
            length = np.sqrt(x * x + y * y + z * z)
            for c in range(len(row)):
                own = length * mix[0, c] + x * mix[1, c] + y * mix[2, c] + z * mix[3, c]
                row[c] = max(own + start[c], f32(0))
            end += 1
        ends[i] = end


@kernel
def scale_slots(
    floor: float, rows: Array, bias: Array, values: Array, shifts: Array, groups: Array, ends: Array
) -> None:
    """Add `bias` to the `rows` of those slots, and multiply by `max(value - shift, floor)`."""
    start, least = 0, f32(floor)
    for i in range(len(groups)):
        for slot in range(ends[i] - start):
            source, shift, row = values[groups[i, slot]], shifts[i], rows[start + slot]
            for c in range(len(row)):
                row[c] = (row[c] + bias[c]) * max(source[c] - shift[c], least)
        start = ends[i]


@kernel
def segment_max(rows: Array, ends: Array, maxima: Array) -> None:
    """The maximum of each run of `rows`, which like `maxima` hold the bits of floats."""
    sign_shift = 8 * rows.itemsize - 1
    magnitude = (1 << sign_shift) - 1
    integer = rows.dtype.type
    start = 0
    for i in range(len(ends)):
        best = maxima[i]
        best[:] = ~magnitude
        # Flipping the magnitude of a negative float makes its bits sort like its value.
        for r in range(start, ends[i]):
            row = rows[r]
            for c in range(len(best)):
                best[c] = max(best[c], integer(row[c] ^ magnitude if row[c] < 0 else row[c]))
        for c in range(len(best)):
            best[c] = best[c] ^ magnitude if best[c] < 0 else best[c]
        start = ends[i]


@kernel
def gathered_max(values: Array, groups: Array, maxima: Array) -> None:
    """Fill `maxima` `(m, c)` with the maximum of each group's rows of `values` `(n, c)`."""
    last = groups.shape[1] - 1
    for i in range(len(groups)):
        best, group = maxima[i], groups[i]
        best[:] = values[group[last]]
        # Two slots at a time: one alone compiles to a masked store, which is slow.
        for slot in range(0, last, 2):
            first, second = values[group[slot]], values[group[slot + 1]]
            for c in range(len(best)):
                best[c] = max(max(best[c], first[c]), second[c])
