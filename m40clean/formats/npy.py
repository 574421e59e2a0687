"""NumPy's NPY and NPZ. Nothing is ever unpickled."""

import io
import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from m40clean.content import COLORS, NORMALS, Content, group_unnamed_columns, normalize_colors
from m40clean.errors import BrokenShape
from m40clean.formats import MAX_BYTES
from m40clean.normals import is_normal_array
from m40clean.shapes import Array, Motion, Shape

_POINT_KEYS = (
    "points",
    "vertices",
    "verts",
    "xyz",
    "pos",
    "pointcloud",
    "point_cloud",
    "pc",
    "data",
)
_FACE_KEYS = ("faces", "triangles")
_COLOR_KEYS = ("colors", "colours", "color", "vertex_colors", "rgb")
_MOST_CHANNELS = 16


def read(data: bytes, path: Path) -> Shape:
    return build_shape(_arrays(data))


def read_content(data: bytes, path: Path) -> Content:
    return build_content(_arrays(data))


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    arrays, file = move_arrays(_arrays(data), motion), io.BytesIO()
    if _is_archive(data):
        write_archive(file, arrays)
    else:
        np.save(file, arrays["points"])
    return file.getvalue()


def is_geometry_key(key: str) -> bool:
    return key.lower() in (*_POINT_KEYS, *_FACE_KEYS)


def build_shape(arrays: dict[str, Array]) -> Shape:
    """Return the shape among the named arrays of one object."""
    faces = next((arrays[key] for key in arrays if key.lower() in _FACE_KEYS), None)
    points = _rows(arrays[_points_key(arrays)])[:, :3]
    return Shape(points, faces if faces is not None and faces.size else None)


def build_content(arrays: dict[str, Array]) -> Content:
    """Like `build_shape`. Any other array with a row per point is a field."""
    shape, points_key = build_shape(arrays), _points_key(arrays)
    faces_key = next((key for key in arrays if key.lower() in _FACE_KEYS), None)
    content = Content(shape, group_unnamed_columns(_rows(arrays[points_key])))
    for key, array in arrays.items():
        if key in (points_key, faces_key):
            continue
        is_per_point = array.shape[:1] == (len(shape.points),) and not key.lower().startswith(
            "face_"
        )
        if not (is_per_point and array.size and array.dtype.kind in "biuf"):
            content.uninterpreted.append(key)
        elif is_normal_array(key, array[0]) and NORMALS not in content.fields:
            content.fields[NORMALS] = array
        elif key.lower() in _COLOR_KEYS and array.ndim == 2 and COLORS not in content.fields:
            content.fields[COLORS] = normalize_colors(array)
        else:
            content.fields[f"{key} array" if key in content.fields else key] = array
    return content


def move_arrays(arrays: dict[str, Array], motion: Motion) -> dict[str, Array]:
    """Move the points and rotate the normals among the named arrays of one object."""
    moved, points_key = dict(arrays), _points_key(arrays)
    points = arrays[points_key]
    moved[points_key] = points.astype(points.dtype if points.dtype.kind == "f" else float)
    _rows(moved[points_key])[:] = motion.columns(_rows(points))
    for key, array in arrays.items():
        if key != points_key and is_normal_array(key, array):
            moved[key] = motion.rotate_normal_array(array)
    return moved


def write_archive(file: Path | IO[bytes], arrays: dict[str, Array]) -> None:
    """Unlike `np.savez`, accept keys such as `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                npy_format.write_array(member, array, allow_pickle=False)


def _is_archive(data: bytes) -> bool:
    return data.startswith(b"PK")


def _arrays(data: bytes) -> dict[str, Array]:
    try:
        if not _is_archive(data):
            return {"points": _array(data)}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise BrokenShape(f"unpacks to over the limit of {MAX_BYTES >> 30} GiB")
            return {n.removesuffix(".npy"): _array(archive.read(n)) for n in archive.namelist()}
    except (ValueError, EOFError, RuntimeError, TokenError, SyntaxError, TypeError) as error:
        raise BrokenShape(f"is not a NumPy file: {error}") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise BrokenShape(f"is a truncated or damaged NPZ archive: {error}") from None


def _array(data: bytes) -> Array:
    """Unlike `np.load`, check the header against the bytes before anything is allocated."""
    file = io.BytesIO(data)
    is_first_version = npy_format.read_magic(file) == (1, 0)
    header = (
        npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    )
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        raise BrokenShape("holds pickled objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise BrokenShape(f"is truncated: it ends before its {shape} array does")
    flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return flat.reshape(shape, order="F" if fortran else "C")


def _points_key(arrays: dict[str, Array]) -> str:
    keys = {key.lower(): key for key in arrays}
    for name in _POINT_KEYS:
        if name in keys:
            return keys[name]
    tables = [key for key, array in arrays.items() if array.ndim >= 2]
    if len(tables) != 1:
        raise BrokenShape(f"has no array named 'points' among {', '.join(arrays) or 'none'}")
    return tables[0]


def _rows(array: Array) -> Array:
    """A view with a row per point, also of `(1, n, c)` and of channels-first `(c, n)`."""
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.shape[1] < 3:
        raise BrokenShape(f"holds a {array.shape} array, not the (n, 3) points of one shape")
    return array.T if len(array) <= _MOST_CHANNELS < array.shape[1] else array
