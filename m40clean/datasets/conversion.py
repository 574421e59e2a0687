"""Turn the Python objects that users pass, such as tensors and meshes, into arrays and text."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from m40clean.errors import BadInput
from m40clean.shapes import Array, Shape

type NamedArrays = dict[str, Array]
"""`points`, perhaps `faces`, and whatever else the object carries."""

_OPEN3D_ARRAYS = {
    "vertices": "points",
    "points": "points",
    "triangles": "faces",
    "colors": "colors",
    "vertex_colors": "colors",
    "normals": "normals",
    "vertex_normals": "normals",
    "covariances": "covariances",
    "triangle_uvs": "face_uvs",
    "triangle_material_ids": "face_materials",
}
_MATERIAL_ATTRIBUTES = (
    "image ambient diffuse specular glossiness baseColorFactor baseColorTexture metallicFactor "
    "roughnessFactor metallicRoughnessTexture normalTexture occlusionTexture emissiveFactor "
    "emissiveTexture"
)


def convert_shape(shape: Any) -> NamedArrays:
    """Return the arrays of one shape, or raise `ValueError` with the reason."""
    try:
        arrays = {name: _convert_array(value) for name, value in _list_parts(shape).items()}
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    for name, array in arrays.items():
        if array.dtype.hasobject or (name in ("points", "faces") and array.dtype.kind not in "fiu"):
            raise ValueError(f"its {name} are not an array of numbers")
    return {name: array for name, array in arrays.items() if array.size or name == "points"}


def convert_texts(parameter: str, values: Any, count: int) -> list[str]:
    """Return `count` labels, splits or ids as text, by position; a missing one is empty."""
    if values is None:
        return [""] * count
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise BadInput(f"arrays: {parameter} must be a sequence, got {type(values).__name__}")
    values = values.cpu() if hasattr(values, "cpu") else values
    flat = np.asarray(values if hasattr(values, "__array__") else list(values), object).ravel()
    if len(flat) != count:
        raise BadInput(f"arrays: {len(flat)} {parameter} for {count} shapes")
    return [_convert_text(parameter, value) for value in flat.tolist()]


def _convert_text(parameter: str, value: Any) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float):
        # pandas stores integers as floats once one of them is missing.
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise BadInput(f"arrays: each of {parameter} must be text or a number, got {value!r:.60}")
    is_missing = value is None or type(value).__name__ in ("NAType", "NaTType")
    return "" if is_missing else str(value)


def _convert_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    return np.asarray(value.cpu().numpy() if hasattr(value, "cpu") else value)


def _list_parts(shape: Any) -> dict[str, Any]:
    if isinstance(shape, Shape):
        shape = (shape.points, shape.faces)
    if isinstance(shape, tuple) and len(shape) == 2:
        return {"points": shape[0], "faces": () if shape[1] is None else shape[1]}
    if type(shape).__module__.startswith("open3d"):
        return _list_open3d_parts(shape)
    if hasattr(shape, "vertices"):
        faces = getattr(shape, "faces", None)
        geometry = {"points": shape.vertices, "faces": () if faces is None else faces}
        return geometry | _list_trimesh_attributes(shape)
    if hasattr(shape, "columns"):
        names = {str(name).lower(): name for name in shape.columns}
        if {"x", "y", "z"} <= names.keys():
            xyz_names = [names.pop(axis) for axis in "xyz"]
            return {"points": shape[[*xyz_names, *names.values()]]}
    if isinstance(shape, list | tuple) or hasattr(shape, "__array__"):
        return {"points": shape}
    raise ValueError(f"its type is {type(shape).__name__}")


def _list_open3d_parts(shape: Any) -> dict[str, Any]:
    if hasattr(shape, "to_legacy"):
        parts = dict((shape.vertex if hasattr(shape, "vertex") else shape.point).items())
        face_parts = dict(shape.triangle.items()) if hasattr(shape, "triangle") else {}
        geometry = {"points": parts.pop("positions", ()), "faces": face_parts.pop("indices", ())}
        return geometry | parts | {f"face_{name}": part for name, part in face_parts.items()}
    parts = {new: getattr(shape, old) for old, new in _OPEN3D_ARRAYS.items() if hasattr(shape, old)}
    if "points" not in parts:
        raise ValueError(f"its type is {type(shape).__name__}")
    textures = (image for image in getattr(shape, "textures", ()) if not image.is_empty())
    return parts | {f"texture_{index}": image for index, image in enumerate(textures)}


def _list_trimesh_attributes(shape: Any) -> dict[str, Any]:
    parts = dict(getattr(shape, "vertex_attributes", {}))
    for name, values in getattr(shape, "face_attributes", {}).items():
        # An STL file's attribute bytes are zero unless they hold a color.
        if name != "stl" or np.any(values):
            parts[f"face_{name}"] = values
    visual: Any = getattr(shape, "visual", None)
    kind = getattr(visual, "kind", None)
    if kind == "vertex":
        parts["colors"] = visual.vertex_colors
    elif kind == "face":
        parts["face_colors"] = visual.face_colors
    elif kind == "texture":
        parts["uv"] = visual.uv
        for name in _MATERIAL_ATTRIBUTES.split():
            parts[f"material_{name}"] = getattr(visual.material, name, None)
    return {name: part for name, part in parts.items() if part is not None}
