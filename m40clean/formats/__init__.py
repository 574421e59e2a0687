"""Shape files. Each format's module has `read`, `read_content` and `move`.

`read` gives a `Shape` or raises `BrokenShape`. `read_content` also gives the file's other data.
`move` gives the bytes of the moved shape, and keeps whatever else the file holds.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from m40clean.content import Content
from m40clean.errors import BrokenShape
from m40clean.shapes import Motion, Shape

MAX_BYTES = 4 << 30
WITH_COMPANIONS = (".obj", ".ply", ".gltf", ".glb")
MODULES = {
    ".off": "off",
    ".obj": "obj",
    ".ply": "ply",
    ".stl": "stl",
    ".glb": "gltf",
    ".gltf": "gltf",
    ".npy": "npy",
    ".npz": "npy",
    ".xyz": "xyz",
    ".pts": "xyz",
    ".txt": "xyz",
    ".csv": "xyz",
    ".pcd": "pcd",
}


def file_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BrokenShape(f"is over the limit of {MAX_BYTES >> 30} GiB for one shape")
        if not path.is_file():
            raise BrokenShape("is not a plain file")
        return path.read_bytes()
    except OSError as error:
        raise BrokenShape(f"cannot be read: {path.name}: {error.strerror}") from None


def read_shape(path: Path, data: bytes) -> Shape:
    """Decode the bytes of the file at `path`."""
    if not data or data.isspace():
        raise BrokenShape("is an empty file")
    return _module(path).read(data, path)


def read_content(path: Path, data: bytes) -> Content:
    """Decode all that a file holds, given that `read_shape` accepts it."""
    return _module(path).read_content(data, path)


def moved_bytes(path: Path, data: bytes, motion: Motion) -> bytes:
    return _module(path).move(data, path, motion)


def companions(path: Path, data: bytes) -> list[Path]:
    """The files that this one refers to, such as buffers and materials."""
    if path.suffix.lower() not in WITH_COMPANIONS:
        return []
    return _module(path).companions(data, path)


def _module(path: Path) -> ModuleType:
    if path.suffix.lower() not in MODULES:
        raise BrokenShape(f"has the suffix '{path.suffix}', not one of {' '.join(MODULES)}")
    return import_module(f"{__name__}.{MODULES[path.suffix.lower()]}")
