"""PLY, as text or binary. Without faces it is a cloud."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from m40clean.content import TEXTURE_COORDINATES, Content, Fields, group_named_columns
from m40clean.errors import BrokenShape
from m40clean.formats.off import counted_lists
from m40clean.formats.polygons import build_polygon_content, list_corner_positions, mesh_of
from m40clean.formats.references import resolve_reference
from m40clean.formats.text import Rows, scan, text_start
from m40clean.normals import find_normal_names
from m40clean.ops.jit import Array, exact_kernel
from m40clean.shapes import Motion, Shape

_TYPES = {
    name: code
    for code, names in {
        "i1": "char int8",
        "u1": "uchar uint8",
        "i2": "short int16",
        "u2": "ushort uint16",
        "i4": "int int32",
        "u4": "uint uint32",
        "i8": "int64",
        "u8": "uint64",
        "f4": "float float32",
        "f8": "double float64",
    }.items()
    for name in names.split()
}
_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_XYZ = ["x", "y", "z"]
_TEXTURE_FILE = re.compile(rb"(?im)^[ \t]*comment[ \t]+TextureFile[ \t]+([^\r\n\0]+)")
_MAX_HEADER_BYTES = 1 << 20
_NO_FACES: tuple[Array, Array, Array] = (np.empty(0), np.empty(0), np.empty(0))


@dataclass
class _Element:
    count: int
    types: dict[str, str] = field(default_factory=dict)
    list_counts: dict[str, str] = field(default_factory=dict)
    """The type of the count before each property that is a list."""
    start: int = 0
    """Its first row in a text file, its first byte in a binary one."""

    def columns(self, names: list[str]) -> list[int]:
        return [list(self.types).index(name) for name in names]

    def compute_byte_layout(self) -> Array:
        """`(properties, 2)`: the bytes of each one's count (0 if none) and of its items."""
        sizes = [(int(self.list_counts.get(p, "u0")[1]), int(t[1])) for p, t in self.types.items()]
        return np.array(sizes, np.int64).reshape(-1, 2)

    def truncated(self, name: str) -> BrokenShape:
        return BrokenShape(f"is truncated: it ends before its {self.count:,} {name} entries do")


def read(data: bytes, path: Path) -> Shape:
    order, body, elements = _header(data)
    vertex, face = elements["vertex"], elements.get("face")
    lists = [name for name in face.list_counts if name.startswith("vertex_ind")] if face else []
    if face and face.count and not lists:
        raise BrokenShape("its faces have no vertex_indices")
    if order:
        polygons = _locate_binary(data, body, order, elements, lists[0] if lists else "")
        table = _vertex_table(data, order, vertex)
        return mesh_of(np.stack([table[axis] for axis in _XYZ], axis=1, dtype=float), *polygons)
    rows = _locate_text(data, body, elements)
    points = rows.numbers(_rows_of(vertex), vertex.columns(_XYZ), "a vertex")
    if not face or not face.count:
        return Shape(points)
    if lists[0] != next(iter(face.list_counts)):
        raise BrokenShape("has another list before vertex_indices, which is not supported")
    return mesh_of(points, *counted_lists(rows, _rows_of(face), face.columns(lists)[0]))


def read_content(data: bytes, path: Path) -> Content:
    body = _Body(data)
    columns = body.read_scalars("vertex")
    points = np.stack([columns.pop(axis) for axis in _XYZ], axis=1)
    lists = body.elements["face"].list_counts if "face" in body.elements else {}
    corner_list = next((name for name in lists if name.startswith("vertex_ind")), "")
    corners, sizes = body.read_list("face", corner_list) if corner_list else _NO_FACES[:2]
    face_fields: Fields = group_named_columns(body.read_scalars("face")) if len(sizes) else {}
    # trimesh keeps an STL file's attribute bytes, which are zero unless they hold a color.
    if "stl" in face_fields and not face_fields["stl"].any():
        del face_fields["stl"]
    corner_fields: Fields = {}
    uninterpreted = [f"the element {n}" for n in sorted(body.elements.keys() - {"vertex", "face"})]
    for name in sorted(lists.keys() - {corner_list}):
        values, counts = body.read_list("face", name)
        if name == "texcoord" and np.array_equal(counts, 2 * sizes):
            corner_fields[TEXTURE_COORDINATES] = values.reshape(-1, 2)
        else:
            uninterpreted.append(f"the list {name}")
    vertex_fields = group_named_columns(columns)
    content = build_polygon_content(
        points, corners, sizes, vertex_fields, face_fields, corner_fields
    )
    content.uninterpreted.extend(uninterpreted)
    return content


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    body = _Body(data)
    if not all(body.elements["vertex"].types[axis].startswith("f") for axis in _XYZ):
        raise BrokenShape("has whole-number coordinates, which cannot hold a moved shape")
    steps: list[tuple[str, list[str], Callable[[Array], Array]]] = [("vertex", _XYZ, motion.points)]
    for name, element in body.elements.items():
        scalars = element.types.keys() - element.list_counts.keys()
        steps += [(name, names, motion.normals) for names in find_normal_names(scalars)]
    changes = []
    for name, names, step in steps:
        columns = body.read_scalars(name, names)
        changes.append((name, names, step(np.stack(list(columns.values()), axis=1))))
    return body.replace_scalars(changes)


def companions(data: bytes, path: Path) -> list[Path]:
    """The textures that MeshLab and others name in the header."""
    names = _TEXTURE_FILE.findall(data[:_MAX_HEADER_BYTES].partition(b"end_header")[0])
    return list(filter(None, (resolve_reference(name, path.parent) for name in names)))


class _Body:
    """Any property of any element, in a text or a binary file."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._order, offset, elements = _header(data)
        self._rows = None if self._order else _locate_text(data, offset, elements)
        if self._order:
            _locate_binary(data, offset, self._order, elements, "")
        self.elements = {name: element for name, element in elements.items() if element.count}
        self._locate = cache(self._locate_properties)

    def read_scalars(self, element: str, names: list[str] | None = None) -> Fields:
        """Return `(count,)` values for each of `names`, by default all but the lists."""
        types, lists = self.elements[element].types, self.elements[element].list_counts
        names = names or [name for name in types if name not in lists]
        return {name: self._read(self._locate(element)[name], types[name]) for name in names}

    def read_list(self, element: str, name: str) -> tuple[Array, Array]:
        """Return the concatenated items of a list property, and their `(count,)` numbers."""
        count_type = self.elements[element].list_counts[name]
        item_type = self.elements[element].types[name]
        count_size, item_size = (int(count_type[1]), int(item_type[1])) if self._order else (1, 1)
        positions = self._locate(element)[name]
        sizes = self._read(positions, count_type).astype(np.int64)
        ranks = list_corner_positions(np.zeros_like(sizes), sizes)
        return self._read(
            positions.repeat(sizes) + count_size + item_size * ranks, item_type
        ), sizes

    def replace_scalars(self, changes: list[tuple[str, list[str], Array]]) -> bytes:
        """Return the file after some changes: an element, `k` names and `(count, k)` values."""
        if self._rows is not None:
            cells = []
            for element, names, table in changes:
                lines = _rows_of(self.elements[element])
                positions = np.stack([self._locate(element)[name] for name in names], axis=1)
                cells.append((lines, positions - self._rows.starts[lines, None], table))
            return self._rows.rewritten(*cells)
        buffer = bytearray(self._data)
        for element, names, table in changes:
            for name, column in zip(names, table.T, strict=True):
                values = self._view_at_every_offset(buffer, self.elements[element].types[name])
                values[self._locate(element)[name]] = column
        return bytes(buffer)

    def _read(self, positions: Array, kind: str) -> Array:
        if self._rows is None:
            return self._view_at_every_offset(self._data, kind)[positions].astype(kind)
        values = self._rows.values[positions]
        is_integer = kind[0] != "f" and (np.abs(values) < 2**53).all() and not (values % 1).any()
        return values.astype(np.int64) if is_integer else values

    def _view_at_every_offset(self, buffer: bytes | bytearray, kind: str) -> Array:
        dtype = np.dtype(self._order + kind)
        return np.ndarray((len(buffer) - dtype.itemsize + 1,), dtype, buffer, strides=(1,))

    def _locate_properties(self, name: str) -> dict[str, Array]:
        """Return each property's `(count,)` byte offsets, or its indices among the tokens."""
        element = self.elements[name]
        if self._rows is None:
            offsets = np.empty((element.count, len(element.types)), np.int64)
            raw, layout = np.frombuffer(self._data, np.uint8), element.compute_byte_layout()
            _fill_offsets(raw, element.start, layout, self._order == ">", offsets)
            return dict(zip(element.types, offsets.T, strict=True))
        lines, positions = _rows_of(element), {}
        columns = np.zeros(element.count, np.int64)
        for key in element.types:
            positions[key] = self._rows.starts[lines] + columns
            is_valid = columns < self._rows.widths[lines]
            if key in element.list_counts and is_valid.all():
                sizes = self._rows.values[positions[key]]
                is_valid = (sizes >= 0) & (columns + sizes < self._rows.widths[lines])
                columns += np.where(is_valid, sizes, 0).astype(np.int64)
            if not is_valid.all():
                raise self._rows.error(lines[is_valid.argmin()], f"a {name} has no {key}")
            columns += 1
        return positions


def _header(data: bytes) -> tuple[str, int, dict[str, _Element]]:
    """The byte order (empty for text), the offset of the body, and the elements."""
    if not re.compile(rb"\s*ply", re.IGNORECASE).match(data, text_start(data)):
        raise BrokenShape("does not begin with 'ply' in UTF-8")
    end = re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)", data)
    if not end:
        raise BrokenShape("is truncated: its header has no end")
    order, elements, element = "", {}, _Element(0)
    for line in data[: end.start()].decode(errors="replace").lower().splitlines():
        try:
            match line.split():
                case ["format", name, *_]:
                    order = _ORDERS[name]
                case ["element", name, count] if count.isdecimal():
                    element = elements[name] = _Element(int(count))
                case ["property", "list", count, kind, name]:
                    element.types[name], element.list_counts[name] = _TYPES[kind], _TYPES[count]
                case ["property", kind, name] if name not in element.types:
                    element.types[name] = _TYPES[kind]
                case ["element" | "property", *_]:
                    raise KeyError
        except KeyError:
            raise BrokenShape(f"has a header line that is not PLY: {line[:60]!r}") from None
    vertex = elements.get("vertex")
    if not vertex or not set(_XYZ) <= set(vertex.types) or vertex.list_counts:
        raise BrokenShape("has no plain vertex element with x, y and z")
    if "tristrips" in elements:
        raise BrokenShape("holds triangle strips, which are not supported; save it with faces")
    return order, end.end(), elements


def _rows_of(element: _Element) -> Array:
    return np.arange(element.start, element.start + element.count)


def _locate_text(data: bytes, body: int, elements: dict[str, _Element]) -> Rows:
    rows, start = scan(data, body), 0
    for name, element in elements.items():
        element.start, start = start, start + element.count
        if start > len(rows):
            raise element.truncated(name)
    if start < len(rows):
        raise rows.error(start, "more lines than the header declares")
    return rows


def _vertex_table(data: bytes, order: str, vertex: _Element) -> Array:
    dtype = np.dtype([(name, order + kind) for name, kind in vertex.types.items()])
    return np.frombuffer(data, dtype, vertex.count, vertex.start)


def _locate_binary(
    data: bytes, start: int, order: str, elements: dict[str, _Element], corners: str
) -> tuple[Array, Array, Array]:
    """Set where each element starts; return the indices, starts and sizes of the faces."""
    polygons = _NO_FACES
    for name, element in elements.items():
        element.start = start
        layout = element.compute_byte_layout()
        shortest = int(sum(count or item for count, item in layout))
        start += element.count * shortest
        if element.list_counts and start <= len(data):
            wanted = element.columns([corners])[0] if name == "face" and corners else -1
            sizes = np.empty(element.count, np.int64)
            indices = np.empty((len(data) - element.start) // layout[wanted, 1], np.uint32)
            raw = np.frombuffer(data, np.uint8)
            start = _walk(raw, element.start, layout, order == ">", wanted, sizes, indices)
            if wanted >= 0 and start <= len(data):
                polygons = (indices[: sizes.sum()], np.cumsum(sizes) - sizes, sizes)
        if start > len(data):
            raise element.truncated(name)
    # Numbers of another size than the header's would be read as nonsense. Padding is harmless.
    if data[start:].strip(b"\0\t\r\n "):
        raise BrokenShape(f"has {len(data) - start:,} more bytes than its header declares")
    return polygons


@exact_kernel
def _walk(
    raw: Array, at: int, layout: Array, big_endian: bool, wanted: int, sizes: Array, indices: Array
) -> int:
    """Step through entries with lists, collecting list number `wanted`; return where they end.

    `layout` `(properties, 2)` has the bytes of each one's count (0 if none) and of its items.
    """
    found = 0
    for entry in range(len(sizes)):
        for column in range(len(layout)):
            count_bytes, item_bytes = layout[column, 0], layout[column, 1]
            if at + count_bytes > len(raw):
                return len(raw) + 1
            size = _integer(raw, at, count_bytes, big_endian) if count_bytes else 1
            at += count_bytes
            if not 0 <= size <= (len(raw) - at) // item_bytes:
                return len(raw) + 1
            if column == wanted:
                sizes[entry] = size
                for item in range(size):
                    indices[found] = _integer(raw, at + item * item_bytes, item_bytes, big_endian)
                    found += 1
            at += size * item_bytes
    return at


@exact_kernel
def _fill_offsets(raw: Array, offset: int, layout: Array, big_endian: bool, offsets: Array) -> None:
    """Fill `(entries, properties)` byte offsets, for an element that `_walk` has validated."""
    for entry in range(len(offsets)):
        for column in range(len(layout)):
            offsets[entry, column] = offset
            count_bytes, item_bytes = layout[column, 0], layout[column, 1]
            size = _integer(raw, offset, count_bytes, big_endian) if count_bytes else 1
            offset += count_bytes + size * item_bytes


@exact_kernel
def _integer(raw: Array, at: int, length: int, big_endian: bool) -> int:
    value = 0
    for k in range(length):
        value = value << 8 | raw[at + (k if big_endian else length - 1 - k)]
    return value
