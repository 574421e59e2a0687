import base64
import io
import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from helpers import DATA, as_trimesh, meshes, scan, similarity
from hypothesis import given
from hypothesis import strategies as st

from m40clean.datasets.files import fetch_file
from m40clean.errors import BrokenShape
from m40clean.formats import moved_bytes, read_shape, text
from m40clean.pipeline.features import extract
from m40clean.shapes import Motion, rotation

MESH = meshes(1)[0]
CLOUD = scan(MESH, 50, 0)
TRIANGLE = "0 0 0\n1 0 0\n0 1 0\n"
PLY = "ply\nformat {} 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n{}end_header\n"
FACES = "element face {}\nproperty list uchar int vertex_indices\n"


def read(suffix, data):
    return read_shape(Path(f"shape.{suffix}"), data.encode() if isinstance(data, str) else data)


def exported(suffix, **options):
    data = as_trimesh(MESH).export(file_type=suffix, **options)
    return data.encode() if isinstance(data, str) else data


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def embedded_gltf():
    return as_trimesh(MESH).scene().export(file_type="gltf", embed_buffers=True)["model.gltf"]


FILES = {
    "off": exported("off"),
    "obj": exported("obj", include_normals=True),
    "ply": exported("ply", vertex_normal=True),
    "text.ply": exported("ply", encoding="ascii", vertex_normal=True),
    "stl": exported("stl"),
    "solid.stl": b"solid but binary".ljust(80) + exported("stl")[80:],
    "text.stl": exported("stl_ascii"),
    "glb": exported("glb"),
    "gltf": embedded_gltf(),
    "mesh.npz": saved(np.savez, vertices=MESH.points, faces=MESH.faces),
    "cloud.ply": trimesh.PointCloud(CLOUD).export(file_type="ply"),
    "cloud.npy": saved(np.save, CLOUD),
    "cloud.first.npy": saved(np.save, CLOUD.T),
    "cloud.npz": saved(np.savez_compressed, points=CLOUD, label=3),
    "cloud.xyz": saved(np.savetxt, CLOUD),
    "cloud.csv": saved(np.savetxt, CLOUD, delimiter=",", header="x,y,z", comments=""),
}


def corners(shape):
    return shape.points if shape.faces is None else shape.points[shape.faces].reshape(-1, 3)


@pytest.mark.parametrize("name", FILES)
def test_reads_what_other_tools_write_and_moves_it(name):
    expected = CLOUD if name.startswith("cloud") else corners(MESH)
    shape = read(name, FILES[name])
    np.testing.assert_allclose(corners(shape), expected, atol=1e-4)
    motion = Motion.of(shape, 2 * rotation(np.array([0.0, 0.0, 1.0]), 90))
    data = moved_bytes(Path(f"shape.{name}"), FILES[name], motion)
    x, y, z = (expected - motion.pivot).T
    expected = 2 * np.stack([-y, x, z], axis=1) + motion.pivot
    np.testing.assert_allclose(corners(read(name, data)), expected, atol=1e-3)
    if not name.startswith("cloud") and name != "mesh.npz":
        theirs = trimesh.load_mesh(io.BytesIO(data), name.split(".")[-1], process=False)
        np.testing.assert_allclose(theirs.triangles.reshape(-1, 3), expected, atol=1e-3)


@pytest.mark.parametrize("name", FILES)
@given(seed=st.integers(0, 10**6))
def test_damage_gives_a_shape_or_a_cause_but_no_crash(name, seed):
    random, data = np.random.default_rng(seed), bytearray(FILES[name])
    for place in random.integers(min(len(data), random.choice([300, 10**6])), size=3):
        data[place] = random.choice(list(b"\0\xff\n -9e.x"))
    try:
        row = extract(read(name, bytes(data[: len(data) >> (seed % 3 == 0)])), 0)[0]
    except BrokenShape as error:
        assert str(error)
    else:
        assert np.isfinite(row["descriptor"]).all()


@pytest.mark.parametrize("name", [n for n in FILES if n not in ("obj", "cloud.xyz", "cloud.csv")])
def test_a_truncated_file_says_so(name):
    with pytest.raises(BrokenShape, match=r"truncated|cut short"):
        read(name, FILES[name][: len(FILES[name]) * 2 // 3])


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.sampled_from(["%r", "%.6f", "%+.3E", "%g"]))
def test_scanner_agrees_with_python(numbers, style):
    written = [style % number for number in numbers]
    rows = text.scan(" ".join(written).encode())
    expected = list(map(float, written))
    np.testing.assert_allclose(rows.values[: len(numbers)], expected, rtol=1e-15, atol=1e-280)


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("off", f"OFF3 1 0\n{TRIANGLE}3 0 1 2"),
        (
            "OFF",
            f"\ufeff# made by\r\noff\r\n\r\n3 1 0 # counts\r\n{TRIANGLE}\n# faces\n3 0 1 2\n\n",
        ),
        (
            "off",
            "COFF\n3 1\n0 0 0 9 9 9 255\n1 0 0 9 9 9 255\n0 1 0 9 9 9 255\n3 0 1 2 0.5 0.5 0.5\n",
        ),
        (
            "obj",
            "v 0 0 0\nv 1 0 0 1\nusemtl a\nv 0 1 0\nvt 0 0\nf -3/1 -2/1 \\\n -1/1\nv 0 0 0\nl 1 2\n",
        ),
        (
            "ply",
            PLY.format("ascii", 3, FACES.format(1)).replace("\n", "\r\n") + TRIANGLE + "3 0 1 2",
        ),
        (
            "ply",
            PLY.format("binary_big_endian", 3, FACES.format(1)).encode()
            + struct.pack(">9fB3i", 0, 0, 0, 1, 0, 0, 0, 1, 0, 3, 0, 1, 2),
        ),
    ],
)
def test_quirks_of_meshes(suffix, data):
    assert corners(read(suffix, data)).tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    "data",
    [
        "1.5 2 3\n4 5 6\n",
        "\ufeffScan of 2 May\n\nX;Y;Z\r\n1,5;2;3\r\n4;5;6\r\n;;\r\n",
        "1,5\t2,0\t3,0\n4,0\t5,0\t6,0\n",
        '"1,5","2,0","3,0"\n"4,0","5,0","6,0"\n',
        "2\n1.5, 2, 3, 255, 0, 0\n4, 5, 6, 255, 0, 0",
        ",x,y,z\n0,1.5,2,3\n1,4,5,6\n",
        "0,1,2\n1.5,2.0,3.0\n4.0,5.0,6.0\n",
        ",0,1,2\n0,1.5,2.0,3.0\n1,4.0,5.0,6.0\n",
        "id,X[m],Y(m),Z (m)\n7,1.5,2,3\n9,4,5,6\n",
        "name,z,y,x\na,3,2,1.5\nb,6,5,4\n",
        '//X Y Z\n"1.5" "2" "3"\n# a comment\n4 5 6\n',
    ],
)
def test_quirks_of_text_clouds(data):
    assert read("txt", data).points.tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("data", ["0,1,2\n3,4,5\n", "0 1 2\n3.0 4 5\n", "0.0,1,2\n3.0,4,5\n"])
def test_a_first_point_is_not_taken_for_numbered_columns(data):
    assert read("csv", data).points.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("channels", [4, 7, 9])
def test_channels_may_come_first(channels):
    table = np.hstack([CLOUD] * 3)[:, :channels]
    np.testing.assert_array_equal(read("npy", saved(np.save, table.T)).points, CLOUD)


def test_a_binary_ply_may_be_padded_but_not_longer_than_declared():
    header = PLY.format("binary_little_endian", len(CLOUD), "").encode()
    for padding in (b"\n", b"\r\n", bytes(7)):
        padded = read("ply", header + CLOUD.astype("<f4").tobytes() + padding)
        np.testing.assert_allclose(padded.points, CLOUD, rtol=1e-6)
    for surplus in (CLOUD.astype("<f8"), np.hstack([CLOUD, CLOUD]).astype("<f4")):
        with pytest.raises(BrokenShape, match="more bytes than its header declares"):
            read("ply", header + surplus.tobytes())


def test_a_ply_that_declares_no_faces_is_a_cloud():
    assert read("ply", PLY.format("ascii", 3, FACES.format(0)) + TRIANGLE).faces is None


@given(st.integers(4, 30), st.integers(0, 1000))
def test_concave_polygons_keep_their_area(size, seed):
    random = np.random.default_rng(seed)
    angles, radii = np.linspace(0, 2 * np.pi, size, endpoint=False), random.uniform(0.1, 1, size)
    x, y = radii * np.cos(angles), radii * np.sin(angles)
    points = np.stack([x, y, 0 * x], axis=1) @ similarity(seed)[:3, :3]
    lines = [*(" ".join(map(repr, p)) for p in points.tolist()), "3 0 0 1"]
    polygon = " ".join(map(str, [size, *range(size)]))
    shape = read("off", "\n".join([f"OFF {size} 2 0", *lines, polygon]))
    assert as_trimesh(shape).area == pytest.approx((x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2)


@pytest.mark.parametrize("suffix", ["glb", "obj"])
def test_a_scene_is_one_shape_with_its_parts_in_place(suffix):
    scene = trimesh.Scene()
    scene.add_geometry(as_trimesh(MESH), "parent", transform=similarity(1, 2.0))
    scene.add_geometry(trimesh.creation.box(), parent_node_name="parent", transform=similarity(2))
    ours, theirs = as_trimesh(read(suffix, scene.export(file_type=suffix))), scene.to_mesh()
    assert ours.area == pytest.approx(theirs.area, rel=1e-5)
    np.testing.assert_allclose(ours.bounds, theirs.bounds, atol=1e-3)


def strip(uri, count=4):
    return json.dumps(
        {
            "nodes": [
                {
                    "mesh": 0,
                    "scale": [2, 2, 2],
                    "rotation": [0, 0, 0.5**0.5, 0.5**0.5],
                    "translation": [0, 0, 5],
                }
            ],
            "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 5}]}],
            "accessors": [{"bufferView": 0, "componentType": 5126, "count": count}],
            "bufferViews": [{"buffer": 0, "byteStride": 16}],
            "buffers": [{"uri": uri}],
        }
    )


def test_gltf_strips_strides_and_buffer_files():
    buffer = np.float32([[0, 0, 0, 9], [1, 0, 0, 9], [0, 1, 0, 9], [1, 1, 0, 9]]).tobytes()
    Path("my part.bin").write_bytes(buffer)
    Path("a.gltf").write_text(strip("my%20part.bin"))
    stored = fetch_file(Path("a.gltf"))
    for shape in (
        stored.decode(),
        read("gltf", strip(f"data:;base64,{base64.b64encode(buffer).decode()}")),
    ):
        np.testing.assert_allclose(as_trimesh(shape).bounds, [[-2, 0, 5], [0, 2, 5]], atol=1e-9)
        assert as_trimesh(shape).area == pytest.approx(4)
    Path("my part.bin").write_bytes(buffer[::-1])
    assert fetch_file(Path("a.gltf")).checksum != stored.checksum


def test_moving_turns_normals_and_keeps_the_rest():
    motion = Motion(2 * rotation(np.array([0.0, 0.0, 1.0]), 90), np.zeros(3))
    for name, before, after in [
        (
            "a.obj",
            b"# hi\r\nv 1 0 0 0.5 0.5 0.5\r\nvn 1 0 0\r\n",
            b"# hi\r\nv 0 2 0 0.5 0.5 0.5\r\nvn 0 1 0\r\n",
        ),
        ("a.txt", b"1,0,0,1,0,0\n0,0,1,0,1,0\n", b"0,2,0,0,1,0\n0,0,2,-1,0,0\n"),
        ("a.txt", b"1 0 0 255 0 9\n", b"0 2 0 255 0 9\n"),
        ("a.csv", b"x,y,z,R,G,B\n1,0,0,1,0,0\n", b"x,y,z,R,G,B\n0,2,0,1,0,0\n"),
        ("a.off", b"NOFF\n1 0 0\n1 0 0 1 0 0 # c\n", b"NOFF\n1 0 0\n0 2 0 0 1 0 # c\n"),
    ]:
        assert moved_bytes(Path(name), before, motion) == after


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        ("off", " \n", "empty"),
        ("off", "OFF\n0 0 0\n", "no points"),
        ("off", f"OFF\n3 2 0\n{TRIANGLE}3 0 1 2\n", "truncated"),
        ("off", f"OFF\n3 1 0\n{TRIANGLE}3 0 1", "fewer corners"),
        ("off", f"OFF\n3 1 0\n{TRIANGLE}3 0 1 2\n3 0 1 2\n", "wrong counts"),
        ("off", f"OFF\n3 1 0\n{TRIANGLE}3 0 1 3\n", "outside"),
        ("off", "OFF\n3 1 0\n0 0 0\n1 nan 0\n0 1 0\n3 0 1 2\n", "line 4.*non-finite"),
        ("off", "OFF\n3 1 0\n0 0 0\n1 1 1\n3 3 3\n3 0 1 2\n", "zero area"),
        ("off", "OFF\n3 1 0\n1 1 1\n1 1 1\n1 1 1\n3 0 1 2\n", "zero area"),
        ("off", "OFF\n".encode("utf-16"), "UTF-8"),
        ("obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2", "truncated"),
        ("obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2", "outside"),
        ("xyz", "1 2 3\n4 5\n", "line 2"),
        ("xyz", "nan 2 3\n4 5 6\n", "line 1.*non-finite"),
        ("csv", "x,y,z\nn/a,2,3\n4,5,6\n7,8,9\n", "line 2.*not three numbers"),
        ("csv", "1,2,3\n#DIV/0!,5,6\n7,8,9\n", "spreadsheet error"),
        ("xyz", "1 2 3\n1 2 3\n", "one place"),
        ("npy", saved(np.save, [[0, 0, np.inf]]), "non-finite"),
        ("npy", saved(np.save, np.zeros((4, 5, 3))), "one shape"),
        ("npy", saved(np.save, np.ones((2, 50))), "not points"),
        ("npy", saved(np.save, np.array([{}])), "pickled"),
        ("gltf", strip("file:part.bin"), "nothing is fetched"),
    ],
)
def test_broken_shapes_name_their_cause(suffix, data, cause):
    with pytest.raises(BrokenShape, match=cause):
        extract(read(suffix, data), 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_billion_promised_vertices_are_refused_under_a_memory_cap():
    billion = 10**9
    files = {
        "a.off": f"OFF\n{billion} {billion} 0\n{TRIANGLE}".encode(),
        "a.ply": (PLY.format("ascii", billion, "") + TRIANGLE).encode(),
        "b.ply": PLY.format("binary_little_endian", billion, "").encode() + bytes(36),
        "c.ply": PLY.format("binary_little_endian", 3, FACES.format(billion)).encode() + bytes(49),
        "a.stl": bytes(80) + struct.pack("<I", billion) + bytes(50),
        "a.npy": saved(
            np.lib.format.write_array_header_1_0,
            {"descr": "<f8", "fortran_order": False, "shape": (billion, 3)},
        ),
        "a.pts": f"{billion}\n{TRIANGLE}".encode(),
        "a.gltf": strip("data:;base64,AAAA", billion).encode(),
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    script = """
import pathlib, resource, sys
from m40clean.errors import BrokenShape
from m40clean.formats import off, read_shape
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (800 << 20),) * 2)
for path in map(pathlib.Path, sys.argv[1:]):
    try:
        read_shape(path, path.read_bytes())
    except BrokenShape as error:
        print(path)
"""
    done = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True)
    assert done.stdout.split() == list(files), done.stderr


@pytest.mark.parametrize("options", [{}, {"write_ascii": True}, {"compressed": True}])
def test_pcd(options):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    cloud, path = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(CLOUD)), Path("a.pcd")
    open3d.io.write_point_cloud(str(path), cloud, **options)
    data = path.read_bytes()
    np.testing.assert_allclose(read_shape(path, data).points, CLOUD, atol=1e-4)
    path.write_bytes(moved_bytes(path, data, Motion(2 * np.eye(3), np.zeros(3))))
    np.testing.assert_allclose(fetch_file(path).decode().points, 2 * CLOUD, atol=1e-4)
    path.write_bytes(data[:-200])
    with pytest.raises(BrokenShape):
        fetch_file(path).decode()


def test_real_files_with_glued_headers(real):
    for path in (DATA / "samples").glob("*.off"):
        theirs = trimesh.load(path, process=False)
        np.testing.assert_array_equal(
            corners(fetch_file(path).decode()), theirs.triangles.reshape(-1, 3)
        )
    path = DATA / "samples" / "bathtub_0001.txt"
    np.testing.assert_array_equal(
        fetch_file(path).decode().points, np.loadtxt(path, delimiter=",")[:, :3]
    )


def test_a_header_in_a_comment_names_the_columns():
    table = np.random.default_rng(0).normal(size=(20, 4))
    for header, columns in ("scan 7\ntime,x,y,z", slice(1, 4)), ("x y z in metres", slice(3)):
        np.savetxt(path := Path("cloud.csv"), table, delimiter=",", header=header)
        np.testing.assert_allclose(read_shape(path, path.read_bytes()).points, table[:, columns])


def test_thousands_separators_are_refused():
    with pytest.raises(BrokenShape, match="thousands separator"):
        read_shape(Path("cloud.csv"), b'"1,234.5",2.5,3.5\n"1,235.5",4.5,5.5\n')
