"""Which 4x4 tiles of a convolutional network's layers need computing.

A depth image is mostly empty. Tiles that see only emptiness, and the border in the same way, are
equal whatever the weights. So one of them stands for all of its object's, and counts as many times.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from m40clean.ops.jit import Array, kernel
from m40clean.ops.threads import shared_out

SIDE = 4
AREA = SIDE * SIDE


class Tiling:
    """Of the layers of one stage, which are matrices `(r, c)`: a row for each pixel of each tile.

    `marked` `(b, views, s, s)` is 1 where an image is not empty, else 0. A layer has a pixel for
    every `scale`-th of an image's, and sees at most `reaches[0]` of those to each side. The other
    reaches are those of the later stages, the first of which is `halved`.
    """

    def __init__(self, marked: Tensor, reaches: tuple[int, ...], scale: int = 1) -> None:
        self.scale, self.size = scale, -(-marked.shape[-1] // scale)
        lines = np.arange(-(-self.size // SIDE) * SIDE).reshape(-1, SIDE)
        busy, kinds = _survey(marked, lines[:, [0, -1]] * scale + [-reaches[0], reaches[0]])
        self._numbers, self._homes, copies, self._starts = _number(busy, kinds)
        down, across = ((lines < self.size)[self._homes[:, axis]] for axis in (1, 2))
        inside = down[:, :, None] & across[:, None]
        self.weights = (inside * copies[:, None, None]).ravel()
        """`(r,)`: how many pixels each row stands for."""
        self.pixels = len(self._numbers) * self.size**2
        self.patches = self._located(self, _square(SIDE + 2) - 1)
        """`(tiles, 36)`: the rows of each tile and of a frame around it; -1 is padding."""
        if later := reaches[1:]:
            self.halved: Tiling = Tiling(marked, later, 2 * scale)

    def windows(self, given: "Tiling", size: int) -> Array:
        """`(tiles, AREA * size * size)`: the rows of `given` under each pixel's filter, or -1."""
        middles = _square(SIDE) * (self.scale // given.scale)
        return self._located(given, (middles[:, None] + _square(size) - size // 2).reshape(-1, 2))

    def shared_out[Result](self, job: Callable[[range], Result]) -> list[Result]:
        """The results of `job` for each thread's objects, which have about as many tiles."""

        def run(tiles: range) -> Result:
            ends = (np.abs(self._starts - end).argmin() for end in (tiles.start, tiles.stop))
            return job(range(*ends))

        return shared_out(run, len(self._homes))

    def tiles(self, objects: range) -> slice:
        """They read no other object's."""
        return slice(self._starts[objects.start], self._starts[objects.stop])

    def rows(self, objects: range) -> slice:
        return slice(self._starts[objects.start] * AREA, self._starts[objects.stop] * AREA)

    def rows_of(self, images: Tensor) -> Tensor:
        """`(r, c)` of `(b * views, size, size, c)` images."""
        spare = -self.size % SIDE
        padded = torch.nn.functional.pad(images, (0, 0, 0, spare, 0, spare)) if spare else images
        image, down, across = torch.from_numpy(self._homes).T
        tiles = padded.unflatten(2, (-1, SIDE)).unflatten(1, (-1, SIDE))[image, down, :, across]
        return tiles.reshape(-1, images.shape[3])

    def images_of(self, rows: Tensor) -> Tensor:
        """The reverse of `rows_of`."""
        numbers = torch.from_numpy(self._numbers)
        tiles = rows.unflatten(0, (-1, SIDE, SIDE)).index_select(0, numbers.flatten())
        images = tiles.unflatten(0, numbers.shape).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return images[:, : self.size, : self.size]

    def _located(self, given: "Tiling", offsets: Array) -> Array:
        rows = np.empty((len(self._homes), len(offsets)), np.int32)
        how = SIDE * self.scale // given.scale, offsets.copy(), given._numbers, given.size

        def locate(objects: range) -> None:
            _locate(self._homes[self.tiles(objects)], *how, rows[self.tiles(objects)])

        self.shared_out(locate)
        return rows


def _square(side: int) -> Array:
    return np.argwhere(np.ones((side, side)))


def _survey(marked: Tensor, spans: Array) -> tuple[Array, Array]:
    """Which `(b, views, n, n)` tiles see a mark, and the kind of each of the `n` lines of tiles.

    `spans` `(n, 2)` are the first and last pixel that a line sees. Away from the border, the kind
    is `n`.
    """
    count, pixels = len(spans), np.arange(marked.shape[-1])
    seen = torch.from_numpy((spans[:, :1] <= pixels) & (pixels <= spans[:, 1:])).to(marked.dtype)
    at_border = (spans[:, 0] < 0) | (spans[:, 1] >= len(pixels))
    return (seen @ marked @ seen.T).numpy() > 0, np.where(at_border, np.arange(count), count)


@kernel
def _number(busy: Array, kinds: Array) -> tuple[Array, Array, Array, Array]:
    """Each place's tile; each tile's first place and number of places; each object's first tile."""
    objects, views, lines, _ = busy.shape
    numbers = np.empty((objects * views, lines, lines), np.int32)
    homes, copies = np.empty((busy.size, 3), np.int64), np.zeros(busy.size, np.float32)
    starts, count = np.zeros(objects + 1, np.int64), 0
    for owner in range(objects):
        blanks = np.full((lines + 1, lines + 1), -1)
        for view, y, x in np.ndindex(views, lines, lines):
            image, is_busy = owner * views + view, busy[owner, view, y, x]
            number = -1 if is_busy else blanks[kinds[y], kinds[x]]
            if number < 0:
                number, count = count, count + 1
                homes[number, 0], homes[number, 1], homes[number, 2] = image, y, x
            if not is_busy:
                blanks[kinds[y], kinds[x]] = number
            numbers[image, y, x] = number
            copies[number] += 1
        starts[owner + 1] = count
    return numbers, homes[:count], copies[:count], starts


@kernel
def _locate(
    homes: Array, step: int, offsets: Array, numbers: Array, size: int, rows: Array
) -> None:
    for tile in range(len(homes)):
        own, top, left = numbers[homes[tile, 0]], homes[tile, 1] * step, homes[tile, 2] * step
        for k in range(len(offsets)):
            y, x = np.uint32(top + offsets[k, 0]), np.uint32(left + offsets[k, 1])
            inside = y % SIDE * SIDE + x % SIDE
            rows[tile, k] = own[y // SIDE, x // SIDE] * AREA + inside if max(y, x) < size else -1
