"""Plain PyTorch primitives and networks: the tests' oracles and the benchmarks' baseline."""

from functools import partial

import torch
from torch.nn import functional


def farthest_points(points, count):
    rows = torch.arange(len(points), device=points.device)
    picks = torch.zeros(len(points), count, dtype=torch.long, device=points.device)
    gaps = torch.full(points.shape[:2], torch.inf, device=points.device)
    for step in range(1, count):
        last = points[rows, picks[:, step - 1], None]
        gaps = torch.minimum(gaps, (points - last).square().sum(-1))
        picks[:, step] = gaps.argmax(1)
    return picks


def ball_query(points, centres, radius, slots):
    count = points.shape[1]
    inside = (centres[:, :, None] - points[:, None]).square().sum(-1) < radius * radius
    order = torch.where(inside, torch.arange(count, device=points.device), count)
    hits = functional.pad(order, (0, slots), value=count).topk(slots, largest=False).values
    return torch.where(hits == count, hits[..., :1] % count, hits)


def gather(values, indices):
    rows = torch.arange(len(values), device=values.device)
    return values[rows.view(-1, *[1] * (indices.dim() - 1)), indices]


def nearest_graph(features, k):
    squares = features.square().sum(-1)
    distances = squares[:, :, None] + squares[:, None] - 2 * features @ features.mT
    return distances.topk(k, largest=False).indices


def grouped_max(values, shifts, groups, weight, middle=None):
    hidden = (gather(values, groups.long()) - shifts[:, :, None]).relu()
    if middle:
        hidden = functional.linear(hidden, *middle).relu()
    return (hidden @ weight.T).amax(2)


def related_max(points, centres, groups, layers, values, shifts, floor):
    mix, weight, bias = layers
    d = gather(points, groups.long()) - centres[:, :, None]
    relation = torch.cat([d.norm(dim=-1, keepdim=True), d, d[:, :, :1].expand_as(d)], -1)
    factors = functional.linear((relation @ mix[:7] + mix[7]).relu(), weight, bias)
    return (factors * (gather(values, groups.long()) - shifts[:, :, None]).clamp_min(floor)).amax(2)


class Steps:
    """Layers by the names of their weights. There is no dropout."""

    def __init__(self, weights, training):
        self.weights, self.training = weights, training

    def linear(self, name, x):
        return functional.linear(
            x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def norm(self, name, x, channels_last=True):
        keys = ("running_mean", "running_var", "weight", "bias")
        tensors = (self.weights[f"{name}.{key}"] for key in keys)
        flat = x.flatten(0, -2) if channels_last else x
        return functional.batch_norm(flat, *tensors, training=self.training).view(x.shape)

    def layers(self, name, x, slope=0.0, activate_last=True):
        count = sum(f"{name}.linear{n}.weight" in self.weights for n in (1, 2, 3))
        for n in range(1, count + 1):
            x = self.norm(f"{name}.norm{n}", self.linear(f"{name}.linear{n}", x))
            if n < count or activate_last:
                x = functional.leaky_relu(x, slope) if slope else x.relu()
        return x

    def with_logits(self, embeddings, slope=0.0):
        return embeddings, self.linear("head.out", self.layers("head", embeddings, slope))


def pointnext(weights, points, training=False):
    """The embeddings and logits of PointNeXt-S, step by step as its paper has them."""
    steps = Steps(weights, training)
    features = steps.linear("stem", points)
    for level in range(4):
        name, radius = f"down{level + 1}", 0.15 * 1.5**level
        picks = farthest_points(points, points.shape[1] // 2)
        centres = gather(points, picks)
        groups = ball_query(points, centres, radius, 32)
        offsets = (gather(points, groups) - centres[:, :, None]) / radius
        slots = torch.cat([offsets, gather(features, groups)], -1)
        main = steps.layers(name, slots, activate_last=False).amax(2)
        skip = steps.linear(f"{name}.skip", gather(features, picks))
        points, features = centres, (main + skip).relu()
    return steps.with_logits(steps.layers("global", torch.cat([points, features], -1)).amax(1))


def pointnet(weights, points, training=False):
    """Also returns the penalty on the second transform."""
    steps = Steps(weights, training)

    def transform(name, x):
        hidden = steps.layers(f"{name}.hidden", steps.layers(f"{name}.points", x).amax(1))
        identity = torch.eye(x.shape[2], device=x.device)
        return steps.linear(f"{name}.out", hidden).view(-1, *identity.shape) + identity

    features = steps.layers("first", points @ transform("transform1", points))
    matrix = transform("transform2", features)
    embeddings = steps.layers("second", features @ matrix, activate_last=False).amax(1)
    skew = matrix @ matrix.mT - torch.eye(64, device=points.device)
    return *steps.with_logits(embeddings), 0.001 * skew.square().sum((1, 2)).sqrt().mean()


def pointnet2(weights, points, training=False):
    steps, features = Steps(weights, training), None
    stages = [(2, [(0.1, 16), (0.2, 32), (0.4, 128)]), (4, [(0.2, 32), (0.4, 64), (0.8, 128)])]
    for stage, (thinning, scales) in enumerate(stages, start=1):
        centres, parts = gather(points, farthest_points(points, points.shape[1] // thinning)), []
        for scale, (radius, count) in enumerate(scales):
            groups = ball_query(points, centres, radius, count)
            slots = gather(points, groups) - centres[:, :, None]
            if features is not None:
                slots = torch.cat([slots, gather(features, groups)], -1)
            parts.append(steps.layers(f"stage{stage}.{scale}", slots).amax(2))
        points, features = centres, torch.cat(parts, -1)
    return steps.with_logits(steps.layers("stage3", torch.cat([points, features], -1)).amax(1))


def dgcnn(weights, points, training=False):
    steps, levels = Steps(weights, training), [points]
    for level in range(4):
        neighbours = gather(levels[-1], nearest_graph(levels[-1], 20))
        own = levels[-1][:, :, None].expand_as(neighbours)
        edges = torch.cat([neighbours - own, own], -1)
        levels.append(steps.layers(f"edges.{level}", edges, 0.2).amax(2))
    joint = steps.layers("joint", torch.cat(levels[1:], -1), 0.2)
    return steps.with_logits(torch.cat([joint.amax(1), joint.mean(1)], -1), 0.2)


def rscnn(weights, points, training=False):
    steps, features = Steps(weights, training), None
    for name, thinning, radius, count in [("stage1", 2, 0.23, 48), ("stage2", 4, 0.32, 64)]:
        centres = gather(points, farthest_points(points, points.shape[1] // thinning))
        groups = ball_query(points, centres, radius, count)
        d = gather(points, groups) - centres[:, :, None]
        relation = torch.cat([d.norm(dim=-1, keepdim=True), d[:, :, :1].expand_as(d), d, d], -1)
        factors = steps.linear(f"{name}.weigh", steps.layers(f"{name}.relation", relation))
        if features is None:
            values = steps.layers("offsets", d)
        else:
            values = torch.cat([d, gather(features, groups)], -1)
        pooled = steps.norm(f"{name}.norm", factors * values).relu().amax(2)
        points, features = centres, steps.layers(f"{name}.lift", pooled)
    return steps.with_logits(steps.layers("stage3", torch.cat([points, features], -1)).amax(1))


def depth_image(points, view, size=128, orthographic=False, nearest=False):
    """`(b, size, size)` from one camera."""
    x, y, z = points.unbind(-1)
    a, b, t = {
        1: (-y, x, 1.4 + z),
        2: (-y, -z, 1.4 + x),
        3: (-y, -x, 1.4 - z),
        4: (-y, z, 1.4 - x),
        5: (-z, x, 1.4 - y),
        6: (z, x, 1.4 + y),
    }[view]
    scale = 1.4 if orthographic else t + 1e-12
    row, column = (torch.ceil(size / 2 * (v / scale + 1) - 0.5).long() for v in (a, b))
    kept = (torch.minimum(row, column) >= 0) & (torch.maximum(row, column) < size) & (t >= 0)
    cloud = torch.arange(len(points), device=points.device)[:, None]
    pixel, t = ((cloud * size + row) * size + column)[kept], t[kept]
    empty = t.new_zeros(len(points) * size * size)
    if nearest:
        image = (empty + torch.inf).scatter_reduce(0, pixel, t, "amin").nan_to_num(posinf=0)
    else:
        image = (empty.index_add(0, pixel, t / t) / empty.index_add(0, pixel, 1 / t)).nan_to_num()
    return image.view(-1, size, size)


def simpleview(weights, points, training=False, views=range(1, 7), pooled=False, **camera):
    steps = Steps(weights, training)

    def convolve(name, x, stride=1):
        kernel = weights[f"{name}.conv.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return steps.norm(f"{name}.norm", x, channels_last=False)

    images = torch.stack([depth_image(points, view, **camera) for view in views], 1)
    x = convolve("stem", images.flatten(0, 1)[:, None]).relu()
    for block in range(8):
        name, stride = f"blocks.{block}", 2 if block in (2, 4, 6) else 1
        main = convolve(f"{name}.second", convolve(f"{name}.first", x, stride).relu())
        x = (main + (convolve(f"{name}.shortcut", x, 2) if stride == 2 else x)).relu()
    features = x.mean((2, 3)).view(len(points), len(views), 128)
    normed = steps.norm("head.norm", features)
    hidden = steps.layers("head.hidden", normed.amax(1) if pooled else normed.flatten(1))
    return features.flatten(1), steps.linear("head.out", hidden)


NETWORKS = {
    "pointnet": pointnet,
    "pointnet2": pointnet2,
    "dgcnn": dgcnn,
    "rscnn": rscnn,
    "simpleview": simpleview,
    "simpleview-1-view": partial(simpleview, views=[1]),
    "simpleview-3-views": partial(simpleview, views=[1, 2, 5]),
    "simpleview-orthographic": partial(simpleview, orthographic=True),
    "simpleview-pooling": partial(simpleview, pooled=True),
    "simpleview-min-depth": partial(simpleview, nearest=True),
    "pointnext-s": pointnext,
    "pointnext-s-64": pointnext,
}
