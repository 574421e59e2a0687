"""Small pictures of shapes, for the report and the app."""

import base64
import io

import numpy as np
from PIL import Image

from m40clean.geometry.mesh import corners_in_use
from m40clean.geometry.raster import draw_spheres, draw_triangles
from m40clean.shapes import Array, Shape, rotation, y_up

BLUE, ORANGE, GREY = (110, 165, 235), (250, 160, 80), (190, 195, 205)
_MOST_POINTS = 20_000
_X, _Y, _ = np.eye(3)
# From the front left and a little above. Rows run down and depth runs away from the viewer.
_CAMERA = np.diag([1, -1, -1]) @ rotation(_X, 24) @ rotation(_Y, -35)

type Colour = tuple[int, int, int]


def picture(
    shape: Shape,
    up: str,
    size: int = 200,
    colour: Colour = BLUE,
    linear: Array | None = None,
    to_scale: bool = False,
) -> str:
    """A data URL of the shape, after the `(3, 3)` map `linear`, filling a square on white.

    With `to_scale`, the longest side of its box always takes the same share of the square.
    """
    points = shape.points.astype(np.float64)
    if shape.faces is None:
        points = points[:: len(points) // _MOST_POINTS + 1]
    else:
        points = np.where(corners_in_use(shape)[:, None], points, points[shape.faces[0, 0]])
    view = _CAMERA @ y_up(np.eye(3), up).T @ (np.eye(3) if linear is None else linear)
    seen = view @ (points - points[0]).T
    low, high, pixels = seen.min(axis=1), seen.max(axis=1), 2 * size
    span = 1.4 * np.ptp(points, axis=0).max() if to_scale else (high - low)[:2].max()
    scale = 0.92 * pixels / max(span, 1e-300)
    seen = np.ascontiguousarray((seen.T - (low + high) / 2) * scale + pixels / 2)
    if shape.faces is None:
        radius = pixels * np.clip(0.42 / np.sqrt(len(seen)), 0.004, 0.02)
        depth, light = draw_spheres(seen, radius, pixels)
    else:
        depth, light = draw_triangles(seen, np.require(shape.faces, np.int32, ["C", "W"]), pixels)
    return _data_url(_painted(depth, light, colour, outlines=shape.faces is not None))


def _painted(depth: Array, light: Array, colour: Colour, outlines: bool) -> Image.Image:
    drawn = np.isfinite(depth)
    if drawn.any():
        near, far = depth.min(), depth.max(where=drawn, initial=-np.inf)
        depth = np.minimum(depth, far + len(depth))
        # What is further away is darker, and a step in depth gets a line.
        light = light * (
            1.1 - (0.2 if outlines else 0.6) * np.minimum((depth - near) / (far - near + 1), 1)
        )
        if outlines:
            bend = (
                4 * depth[1:-1, 1:-1]
                - depth[:-2, 1:-1]
                - depth[2:, 1:-1]
                - depth[1:-1, :-2]
                - depth[1:-1, 2:]
            )
            light[1:-1, 1:-1] *= np.where(bend < -3, np.float32(0.55), np.float32(1))
    shades = np.where(drawn, np.clip(40 + light * 195, 0, 254), 255).astype(np.uint8)
    palette = np.minimum(np.outer(np.arange(256) / 200, colour), 255)
    palette[255] = 255
    image = Image.fromarray(shades)
    image.putpalette(palette.astype(np.uint8).tobytes())
    return image.convert("RGB").reduce(2)


def _data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "WEBP", quality=80, method=0)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
