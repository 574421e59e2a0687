"""Shapes to shaded pixels, with no display and no GL."""

import numpy as np

from m40clean.ops.jit import Array, exact_kernel, f32


@exact_kernel
def draw_triangles(points: Array, faces: Array, size: int) -> tuple[Array, Array]:
    """Depth and light `(size, size)`, for `(n, 3)` points as column, row and depth in pixels."""
    depth, light = np.full((size, size), np.inf, f32), np.full((size, size), 0, f32)
    for face in range(len(faces)):
        a, b, c = points[faces[face, 0]], points[faces[face, 1]], points[faces[face, 2]]
        ux, uy, uz, vx, vy, vz = (
            b[0] - a[0],
            b[1] - a[1],
            b[2] - a[2],
            c[0] - a[0],
            c[1] - a[1],
            c[2] - a[2],
        )
        nx, ny, nz = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        length = np.sqrt(nx * nx + ny * ny + nz * nz)
        shade = _light(nx / length, ny / length, nz / length) if length > 0 else 0.5
        top, bottom = max(min(a[1], b[1], c[1]), 0), min(max(a[1], b[1], c[1]), size - 1)
        left, right = max(min(a[0], b[0], c[0]), 0), min(max(a[0], b[0], c[0]), size - 1)
        for row in range(int(np.ceil(top)), int(np.floor(bottom)) + 1 if nz else 0):
            for column in range(int(np.ceil(left)), int(np.floor(right)) + 1):
                s = ((column - a[0]) * vy - (row - a[1]) * vx) / nz
                t = ((row - a[1]) * ux - (column - a[0]) * uy) / nz
                z = a[2] + s * uz + t * vz
                if s >= -1e-6 and t >= -1e-6 and s + t <= 1 + 1e-6 and z < depth[row, column]:
                    depth[row, column], light[row, column] = z, shade
        # A sliver, such as a spike or a wire, falls between the pixels; its edges do not.
        longest = max(right - left, bottom - top)
        if abs(nz) < 2 * longest and longest > 4:
            for end in (b, c):
                for step in range(int(longest) + 1):
                    share = step / int(longest)
                    column, row = (
                        int(a[0] + share * (end[0] - a[0])),
                        int(a[1] + share * (end[1] - a[1])),
                    )
                    if 0 <= row < size and 0 <= column < size and depth[row, column] == np.inf:
                        depth[row, column], light[row, column] = (
                            a[2] + share * (end[2] - a[2]) + 3,
                            0.3,
                        )
    return depth, light


@exact_kernel
def draw_spheres(points: Array, radius: float, size: int) -> tuple[Array, Array]:
    """Like `draw_triangles`, with a ball of `radius` pixels at each point."""
    depth, light = np.full((size, size), np.inf, f32), np.full((size, size), 0, f32)
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        for row in range(max(int(y - radius), 0), min(int(y + radius) + 2, size)):
            for column in range(max(int(x - radius), 0), min(int(x + radius) + 2, size)):
                nx, ny = (column - x) / radius, (row - y) / radius
                if nx * nx + ny * ny < 1:
                    nz = -np.sqrt(1 - nx * nx - ny * ny)
                    if z + nz * radius < depth[row, column]:
                        depth[row, column], light[row, column] = z + nz * radius, _light(nx, ny, nz)
    return depth, light


@exact_kernel
def _light(nx: float, ny: float, nz: float) -> float:
    """From above left, on whichever side faces the viewer: meshes' windings cannot be trusted."""
    side = -1.0 if nz > 0 else 1.0
    return 0.3 + 0.7 * max(side * (-0.45 * nx - 0.65 * ny - 0.61 * nz), 0.0)
