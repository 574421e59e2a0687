import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import DATA, write_modelnet
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Default outputs and the download cache land in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("M40CLEAN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def modelnet(tmp_path_factory):
    """ModelNet40's ids and files, with made-up clouds."""
    return write_modelnet(tmp_path_factory.mktemp("fake") / "modelnet40_ply_hdf5_2048")


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The real datasets, unpacked."""
    if not (DATA / "unpack.py").is_file():
        pytest.skip("the real data is not there; see docs/development.md")
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, DATA / "unpack.py", folder], check=True)
    return Path(folder)
