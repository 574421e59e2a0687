"""The Ray engine, on clusters that the tests start on loopback."""

import os
import signal
import socket
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    audit_tables,
    cli,
    meshes,
    moved,
    scan,
    similarity,
    unit_sphere,
    write_release,
    write_tree,
)

import m40clean
from m40clean import BadInput

ray = pytest.importorskip("ray")


from m40clean.pipeline import ray_engine  # noqa: E402

SHAPES = meshes(24)


@pytest.fixture
def tree():
    shapes = {f"c{n % 2}/train/{n}.off": shape for n, shape in enumerate(SHAPES)}
    shapes |= {f"c{n % 2}/test/{n}.off": moved(SHAPES[n], similarity(n)) for n in range(6)}
    write_tree("tree", shapes | {"c0/test/same.off": SHAPES[8], "c0/test/broken.off": "OFF"})
    np.save("tree/c1/test/scan.npy", scan(SHAPES[9], 2000, 0))
    Path("tree/c1/test/gone.off").symlink_to("nowhere")
    return "tree"


def test_the_command_starts_a_cluster_and_gives_the_local_result(tree):
    m40clean.audit(tree, "local")
    done = cli("audit", tree, "--out", "ray", "--engine", "ray")
    assert done.returncode == 0 and audit_tables("ray") == audit_tables("local")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "spark"}, "not one of local, ray"),
        ({"address": "auto"}, "needs --engine ray"),
        ({"engine": "ray", "address": "ray://head"}, "HOST:PORT"),
    ],
)
def test_wrong_options_are_refused(tree, options, cause):
    with pytest.raises(BadInput, match=cause):
        m40clean.audit(tree, "run", embedder="none", **options)


def test_an_address_where_nothing_listens_is_refused_at_once(tree):
    with socket.socket() as closed, pytest.raises(BadInput, match="cannot join"):
        closed.bind(("127.0.0.1", 0))
        m40clean.audit(tree, "run", engine="ray", address=f"127.0.0.1:{closed.getsockname()[1]}")


def die(task):
    os.kill(os.getpid(), signal.SIGKILL)


class TestOnOneCluster:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def engine(cls, tmp_path_factory):
        ray.cloudpickle.register_pickle_by_value(__import__(__name__))
        with ray_engine.ray_engine(None, 2, [tmp_path_factory.mktemp("scratch")]) as engine:
            yield engine

    def test_it_listens_on_loopback_and_has_no_process_that_reports_usage(self, engine):
        assert sorted(engine.run(abs, range(-9, 0))) == list(range(1, 10))
        processes = psutil.Process().children(recursive=True)
        sockets = [c for p in processes if p.is_running() for c in p.net_connections()]
        listening = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert not any("dashboard.py" in " ".join(p.cmdline()[:3]) for p in processes)
        assert set(engine.run(os.getenv, ["RAY_USAGE_STATS_ENABLED"])) == {"0"}

    @pytest.mark.parametrize("job", ["Reader", "Registrar"])
    def test_a_worker_that_is_killed_in_the_middle_changes_nothing(self, tree, job, monkeypatch):
        run, calls = ray_engine.RayEngine.run, Path("calls").absolute()

        def fatal(function, task):
            result = function(task)
            with calls.open("ab") as file:
                file.write(b".")
                fifth = file.tell() == 5
            return die(task) if fifth else result

        def sabotaged(engine, function, tasks):
            doomed = type(function).__name__ == job
            return run(engine, partial(fatal, function) if doomed else function, tasks)

        monkeypatch.setattr(ray_engine.RayEngine, "run", sabotaged)
        results = [m40clean.audit(tree, e, engine=e, embedder="none") for e in ("local", "ray")]
        assert calls.stat().st_size > 6 and len(results[0].groups) == 8
        assert audit_tables("ray") == audit_tables("local")
        assert results[0].record["computed"] == results[1].record["computed"]

    def test_shards_and_arrays_and_a_cache_of_the_other_engine(self, monkeypatch):
        monkeypatch.setattr(ray_engine, "_WINDOW_BYTES", 100_000)
        clouds = [unit_sphere(scan(SHAPES[n % 20], 500, n)) for n in range(30)]
        shard = {"train0": [(f"x_{n}", "x", cloud) for n, cloud in enumerate(clouds)]}
        for name, source in ("h5", write_release(Path("release"), shard, ["x"])), ("a", clouds):
            assert m40clean.audit(source, f"{name}-local", embedder="none").pairs
            if name == "h5":
                m40clean.audit(source, f"{name}-ray", embedder="none", checks="corrupt")
            m40clean.audit(source, f"{name}-ray", embedder="none", engine="ray")
            assert audit_tables(f"{name}-ray") == audit_tables(f"{name}-local")

    def test_another_process_joins_by_address(self, tree):
        address = ray.get_runtime_context().gcs_address
        done = cli("audit", tree, "--embedder", "none", "--engine", "ray", "--address", address)
        assert done.returncode == 0 and "Groups: 8" in done.stdout

    def test_a_task_that_kills_every_worker_ends_in_a_message(self, engine):
        with pytest.raises(BadInput, match="workers died"):
            list(engine.run(die, [0]))

    def test_storage_that_a_worker_cannot_see_is_named(self, tmp_path):
        with pytest.raises(BadInput, match=r"elsewhere: the Ray worker .* cannot see it"):
            list(ray_engine.RayEngine([tmp_path, tmp_path / "elsewhere"]).run(abs, [0]))

    def test_a_workers_full_disk_is_reported_as_one(self, engine):
        with pytest.raises(OSError, match="No space left"):
            list(engine.run(Path("/dev/full").write_bytes, [b"x"]))
