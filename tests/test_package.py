import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.parametrize("command", ["--help", "build {}", "evaluate ids.txt"])
def test_light_commands_import_nothing_heavy(modelnet, command):
    Path("ids.txt").write_text("chair_0001")
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "m40clean",
        *(a.format(modelnet) for a in command.split()),
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numba", "faiss"}


def test_the_wheel_runs_outside_the_checkout(modelnet, tmp_path):
    # By way of the source archive, so that it too is known to be whole.
    subprocess.run(
        [sys.executable, "-m", "build", "-n", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"m40clean"}
        wheel.extractall("site")
    script = f"""
import m40clean
from m40clean.pipeline.embeddings import BUNDLED
assert m40clean.__file__.startswith({str(tmp_path)!r}) and BUNDLED["pointnext-s"].is_file()
print(m40clean.build({str(modelnet)!r}).content["test"]["objects"])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "2413\n", done.stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [([], "needs Python 3.99, and python3.99 is not"), (["pip", "python"], "delete it")],
)
def test_the_launcher_names_a_missing_python_and_keeps_an_environment_of_another(files, message):
    Path("scripts").mkdir()
    shutil.copy(ROOT / "scripts" / "run", "scripts")
    shutil.copy(ROOT / "pyproject.toml", ".")
    Path(".python-version").write_text("3.99\n")
    for name in files:
        Path(".venv/bin").mkdir(parents=True, exist_ok=True)
        Path(".venv/bin", name).symlink_to(sys.executable)
    done = subprocess.run([sys.executable, "scripts/run", "pytest"], capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr
    assert sorted(path.name for path in Path().glob(".venv/*/*")) == files
