"""Whatever stops an audit, it says why, and the next one gives what an undisturbed one does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import audit_tables, cli, meshes, moved, similarity, write_tree

import m40clean
from m40clean import run_folder

QUICK = ["--embedder", "none"]


@pytest.fixture
def expected():
    shapes = {f"c{n % 2}/train/{n}.off": shape for n, shape in enumerate(meshes(30))}
    write_tree(
        "tree", shapes | {"c0/test/leak.off": moved(shapes["c0/train/0.off"], similarity(0))}
    )
    m40clean.audit("tree", "undisturbed", embedder="none")
    return audit_tables("undisturbed")


def python(script, *before):
    return subprocess.run([*before, sys.executable, "-c", script], capture_output=True, text=True)


def signalled(stage, signal, *options):
    """The command, which gets a signal as soon as it shows progress in `stage`."""
    return python(f"""
import os, signal, sys
from rich.progress import Progress
from m40clean import cli, run_folder
from m40clean.pipeline import cache
cache._FLUSH_SECONDS = 0
def hooked(function, wanted):
    def call(*arguments, **options):
        result = function(*arguments, **options)
        if wanted(*arguments):
            os.kill(os.getpid(), signal.{signal})
        return result
    return call
Progress.add_task = hooked(Progress.add_task, lambda _, stage: stage == {stage!r})
run_folder.write_table = hooked(run_folder.write_table, lambda *_: {stage!r} == "Writing")
sys.argv = ["m40clean", "audit", "tree", "--out", "run", *{options!r}]
cli.main()
""")


@pytest.mark.parametrize(
    ("stage", "signal"),
    [
        ("Reading shapes", "SIGINT"),
        ("Embedding", "SIGINT"),
        ("Registering", "SIGTERM"),
        ("Checking", "SIGINT"),
        ("Drawing the report", "SIGINT"),
        ("Writing", "SIGINT"),
        ("Registering", "SIGKILL"),
        ("Writing", "SIGKILL"),
    ],
)
def test_an_interrupt(expected, stage, signal):
    done = signalled(stage, signal, *([] if stage == "Embedding" else QUICK))
    assert done.returncode and not Path("run/run.json").exists()
    if signal != "SIGKILL":
        assert "Interrupted" in done.stderr and "Traceback" not in done.stderr
        assert not Path("run/m40clean-cache/scratch").exists()
    assert m40clean.audit("tree", "run", embedder="none").record["computed"]["features"] < 31
    assert audit_tables("run") == expected and not Path("run/m40clean-cache/scratch").exists()


def test_an_interrupt_leaves_the_earlier_audit_whole(expected):
    shutil.copytree("undisturbed", "run")
    assert signalled("Writing", "SIGINT", *QUICK, "--checks", "flat").returncode == 130
    assert run_folder.is_finished(Path("run")) and audit_tables("run") == expected


def test_a_disk_that_fills_at_any_point(expected):
    Path("disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount"]
    probe = [*mount, "mount", "-t", "tmpfs", "tmpfs", "disk"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a private mount, for a small disk of its own")
    done = python(
        """
import contextlib, io, json, shutil, subprocess, sys
from m40clean import cli
def audit(kilobytes):
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", "disk"], check=True)
    sys.argv = ["m40clean", "audit", "tree", "--out", "disk/run", "--embedder", "none"]
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        try:
            cli.main()
        except SystemExit as exit:
            return exit.code, said.getvalue()
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "disk"], check=True)
outcomes, size = [], 4
while not outcomes or outcomes[-1][0]:
    # A resumed audit needs less space, so only a new one fills the disk in its last stages.
    if not outcomes or "Checking" not in outcomes[-1][1]:
        shutil.rmtree("disk/run", ignore_errors=True)
    outcomes.append(audit(size))
    size += 40
shutil.copytree("disk/run", "run")
print(json.dumps(outcomes))
""",
        *mount,
    )
    *failures, _ = json.loads(done.stdout)
    assert all(code == 2 and "the disk is full" in said for code, said in failures)
    assert "Reading" not in failures[0][1] and "Checking" in failures[-1][1]
    assert not done.stderr and audit_tables("run") == expected


def test_two_audits_do_not_share_a_folder(expected):
    seen = []

    def intrude(stage, done, total):
        if stage == "Registering" and not seen:
            seen.append(cli("audit", "tree", "--out", "run", *QUICK))

    m40clean.audit("tree", "run", embedder="none", progress=intrude)
    assert seen[0].returncode == 2 and "run: another m40clean process" in seen[0].stderr
    assert audit_tables("run") == expected
