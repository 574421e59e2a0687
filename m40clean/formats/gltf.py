"""glTF 2.0 and GLB. The default scene, with its node transforms applied, is one shape."""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from m40clean.content import COLORS, NORMALS, PART_NAMES, Content, normalize_colors
from m40clean.errors import BrokenShape
from m40clean.formats import file_bytes
from m40clean.shapes import Array, Motion, Shape, hash_parts

MAX_VERTICES = 200_000_000
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error)

# What `read_content` interprets. Any other key, such as `skins` or `textures`, is reported.
_INTERPRETED_KEYS = {
    "document": "asset scene scenes nodes meshes materials accessors bufferViews buffers",
    "scenes": "name nodes",
    "nodes": "name mesh children matrix translation rotation scale",
    "meshes": "name primitives",
    "primitives": "attributes indices mode material",
    "attributes": "POSITION NORMAL COLOR_0",
}
# Notes by trimesh on how it loaded a file.
_PROVENANCE_EXTRAS = {"header", "processed", "name", "node", "file_name", "file_path", "units"}
_FLOAT32_ERROR = 3 * float(np.finfo(np.float32).eps)

type Json = dict[str, Any]


class _Placement(NamedTuple):
    primitive: Json
    matrix: Array
    """`(4, 4)` from the primitive's coordinates to the scene's."""
    node: Json


def read(data: bytes, path: Path) -> Shape:
    document, chunks = _split(data)
    try:
        for name in _COMPRESSIONS.intersection(document.get("extensionsRequired", [])):
            raise BrokenShape(f"uses {name}, which is not supported; save it uncompressed")
        buffers = [_buffer(entry, chunks, path) for entry in document.get("buffers", [])]
        return _assemble(document, buffers)
    except _MALFORMED as error:
        raise BrokenShape(f"is not valid glTF ({type(error).__name__}: {error})") from None


def read_content(data: bytes, path: Path) -> Content:
    document, chunks = _split(data)
    shape = read(data, path)
    buffers = [_buffer(entry, chunks, path) for entry in document.get("buffers", [])]
    placements = _select_placements(document)
    try:
        if uninterpreted := _list_uninterpreted(document, placements):
            return Content(shape, uninterpreted=uninterpreted)
        parts = [_read_part(document, buffers, placement) for placement in placements]
        names = sorted({name for part in parts for name in part.fields})
        fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in names}
    except (BrokenShape, *_MALFORMED):
        return Content(shape, uninterpreted=["attributes that only some primitives have"])
    if len(np.unique(fields[PART_NAMES])) == 1:
        del fields[PART_NAMES]
    error = max(part.min_rounding_error for part in parts)
    return Content(shape, fields, min_rounding_error=error)


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    """Give each root node a new parent, so that no buffer changes and scenes can share roots."""
    document, chunks = _split(data)
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = motion.linear, motion.points(np.zeros(3))
    scenes = [scene for scene in document.get("scenes", []) if scene.get("nodes")]
    parents = {}
    for root in sorted({*_roots(document), *(root for s in scenes for root in s["nodes"])}):
        parents[root] = len(document["nodes"])
        document["nodes"].append({"matrix": matrix.T.ravel().tolist(), "children": [root]})
    for scene in scenes:
        scene["nodes"] = [parents[root] for root in scene["nodes"]]
    text = json.dumps(document).encode()
    if not data.startswith(b"glTF"):
        return text
    text += b" " * (-len(text) % 4)
    lengths = struct.pack("<II", 20 + len(text) + len(chunks), len(text))
    return b"".join([data[:8], lengths, b"JSON", text, chunks])


def companions(data: bytes, path: Path) -> list[Path]:
    """The buffers and images that are files of their own, buffers first."""
    try:
        document = _split(data)[0]
        entries = [*document.get("buffers", []), *document.get("images", [])]
        paths = [_local_path(entry["uri"], path) for entry in entries if "uri" in entry]
        return [found for found in paths if found and found.is_file()]
    except (BrokenShape, *_MALFORMED):
        return []


def _split(data: bytes) -> tuple[Json, memoryview]:
    """The document, and a GLB's chunks after it."""
    text, chunks = data, memoryview(b"")
    if data.startswith(b"glTF"):
        total, length = (int.from_bytes(data[at : at + 4], "little") for at in (8, 12))
        if len(data) < max(total, 20):
            raise BrokenShape(f"is truncated: it declares {total:,} bytes and has {len(data):,}")
        text, chunks = data[20 : 20 + length], memoryview(data)[20 + length : total]
    try:
        return json.loads(text), chunks
    except (ValueError, RecursionError) as error:
        raise BrokenShape(f"is not glTF, or is truncated ({error})") from None


def _local_path(uri: str, path: Path) -> Path | None:
    if uri.startswith(("data:", "/")) or urlsplit(uri).scheme:
        return None
    return path.parent / unquote(uri)


def _buffer(entry: Json, chunks: memoryview, path: Path) -> bytes | memoryview:
    if "uri" not in entry:
        return chunks[8:]
    if entry["uri"].startswith("data:"):
        return base64.b64decode(entry["uri"].partition(",")[2])
    local = _local_path(entry["uri"], path)
    if local is None:
        raise BrokenShape("names a buffer that is not a file beside it; nothing is fetched")
    return file_bytes(local)


def _roots(document: Json) -> list[int]:
    if document.get("scenes"):
        return document["scenes"][document.get("scene", 0)].get("nodes", [])
    nodes = document.get("nodes", [])
    children = {child for node in nodes for child in node.get("children", [])}
    return [index for index in range(len(nodes)) if index not in children]


def _placed_primitives(document: Json) -> Iterator[_Placement]:
    waiting, seen = [(index, np.eye(4)) for index in _roots(document)], set()
    while waiting:
        index, parent = waiting.pop()
        if index in seen:
            raise BrokenShape("its nodes do not form a tree")
        seen.add(index)
        node = document["nodes"][index]
        matrix = parent @ _node_matrix(node)
        waiting += [(child, matrix) for child in node.get("children", [])]
        if "mesh" in node:
            for primitive in document["meshes"][node["mesh"]]["primitives"]:
                if "POSITION" in primitive["attributes"]:
                    yield _Placement(primitive, matrix, node)


def _node_matrix(node: Json) -> Array:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    matrix = np.diag([*node.get("scale", (1.0, 1.0, 1.0)), 1.0])
    if "rotation" in node:
        x, y, z, w = node["rotation"]
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        matrix[:3, :3] += 2 * (w * cross + cross @ cross) @ matrix[:3, :3]
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _select_placements(document: Json) -> list[_Placement]:
    """Return the scene's triangle primitives or, if it has none, its point primitives."""
    placed = list(_placed_primitives(document))
    surfaces = [p for p in placed if p[0].get("mode", _TRIANGLES) in (_TRIANGLES, _STRIP, _FAN)]
    return surfaces or [p for p in placed if p[0]["mode"] == _POINTS]


def _list_uninterpreted(document: Json, placements: list[_Placement]) -> list[str]:
    primitives = [p for mesh in document["meshes"] for p in mesh["primitives"]]
    entries = {
        "document": [document],
        "primitives": primitives,
        "attributes": [primitive["attributes"] for primitive in primitives],
    }
    names = set()
    for kind, keys in _INTERPRETED_KEYS.items():
        for entry in entries.get(kind) or document.get(kind, []):
            names |= {key for key in entry.keys() - keys.split() - {"extras"} if entry[key] != []}
            if set(entry.get("extras") or ()) - _PROVENANCE_EXTRAS:
                names.add("extras")
    if len(document.get("scenes", [])) > 1:
        names.add("scenes")
    if len({id(placement.primitive) for placement in placements}) < len(primitives):
        names.add("lines or hidden meshes")
    return [f"glTF {name}" for name in sorted(names)]


def _read_part(document: Json, buffers: list[bytes | memoryview], placement: _Placement) -> Content:
    """Return one primitive's fields, with its points in its own coordinates."""
    attributes, matrix = placement.primitive["attributes"], placement.matrix[:3, :3]
    points = _accessor(document, buffers, attributes["POSITION"], 3)
    labels = {PART_NAMES: placement.node.get("name", "")}
    if "material" in placement.primitive:
        labels["materials"] = document["materials"][placement.primitive["material"]] | {"name": ""}
    fields = {
        name: np.full(len(points), hash_parts(json.dumps(label, sort_keys=True).encode()), "u8")
        for name, label in labels.items()
    }
    if "NORMAL" in attributes:
        normals = _accessor(document, buffers, attributes["NORMAL"], 3) @ np.linalg.pinv(matrix)
        fields[NORMALS] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-300)
    if "COLOR_0" in attributes:
        width = 4 if document["accessors"][attributes["COLOR_0"]]["type"] == "VEC4" else 3
        fields[COLORS] = normalize_colors(
            _accessor(document, buffers, attributes["COLOR_0"], width)
        )
    if any(len(values) != len(points) for values in fields.values()):
        raise BrokenShape("has attributes of different lengths")
    error = _FLOAT32_ERROR * float(np.abs(points).max() * np.linalg.norm(matrix, 2))
    is_transformed = not np.array_equal(placement.matrix, np.eye(4))
    return Content(Shape(points), fields, min_rounding_error=error if is_transformed else 0.0)


def _assemble(document: Json, buffers: list[bytes | memoryview]) -> Shape:
    placed = _select_placements(document)
    if not placed:
        raise BrokenShape("its scene holds no triangles or points")
    used = [
        i
        for p, *_ in placed
        for i in (p["attributes"]["POSITION"], p.get("indices"))
        if i is not None
    ]
    if sum(document["accessors"][index]["count"] for index in used) > MAX_VERTICES:
        raise BrokenShape(f"declares more than the limit of {MAX_VERTICES:,} vertices and corners")
    points, faces, count = [], [], 0
    for primitive, matrix, _ in placed:
        local = _accessor(document, buffers, primitive["attributes"]["POSITION"], 3)
        corners = np.arange(len(local))
        if "indices" in primitive:
            corners = _accessor(document, buffers, primitive["indices"], 1)[:, 0].astype(np.int64)
            if corners.max(initial=0) >= len(local):
                raise BrokenShape(f"a face names a vertex outside the {len(local)} of its part")
        with np.errstate(all="ignore"):
            points.append(local @ matrix[:3, :3].T + matrix[:3, 3])
        faces.append(_triangles(corners + count, primitive.get("mode", _TRIANGLES)))
        count += len(local)
    is_cloud = placed[0].primitive.get("mode") == _POINTS
    return Shape(np.concatenate(points), None if is_cloud else np.concatenate(faces))


def _triangles(corners: Array, mode: int) -> Array:
    if mode not in (_STRIP, _FAN):
        return corners[: len(corners) // 3 * 3].reshape(-1, 3)
    first = corners[:-2] if mode == _STRIP else np.full_like(corners[2:], corners[0])
    return np.stack([first, corners[1:-1], corners[2:]], axis=1)


def _accessor(document: Json, buffers: list[bytes | memoryview], index: int, width: int) -> Array:
    def view(entry: Json, component: int, count: int, width: int) -> Array:
        source, dtype = (
            document["bufferViews"][entry["bufferView"]],
            np.dtype(_COMPONENTS[component]),
        )
        stride = source.get("byteStride", width * dtype.itemsize)
        offset = source.get("byteOffset", 0) + entry.get("byteOffset", 0)
        buffer = buffers[source["buffer"]]
        if offset + (count - 1) * stride + width * dtype.itemsize > len(buffer):
            raise BrokenShape(f"is truncated: a buffer ends before its {count:,} entries do")
        return np.ndarray((count, width), dtype, buffer, offset, (stride, dtype.itemsize))

    accessor = document["accessors"][index]
    component, count = accessor["componentType"], accessor["count"]
    if "bufferView" in accessor:
        values = view(accessor, component, count, width)
    else:
        values = np.zeros((count, width), _COMPONENTS[component])
    if sparse := accessor.get("sparse"):
        rows = view(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)
        values = values.copy()
        values[rows[:, 0]] = view(sparse["values"], component, sparse["count"], width)
    if accessor.get("normalized"):
        return np.maximum(values / np.iinfo(values.dtype).max, -1)
    return values
