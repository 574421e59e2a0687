"""Fetching the ModelNet40 release into a cache."""

import os
from pathlib import Path

import pooch
import requests

from m40clean.errors import BadInput
from m40clean.work import Progress

ARCHIVE = "modelnet40_ply_hdf5_2048.zip"
MIRRORS = (
    (f"https://shapenet.cs.stanford.edu/media/{ARCHIVE}", "md5:c9ab8e6dfb16f67afdab25e155c79e59"),
    (
        f"https://huggingface.co/datasets/Msun/modelnet40/resolve/main/{ARCHIVE}",
        "sha256:f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
    ),
)
_TIMEOUT_SECONDS = (10, 60)


class _Bar:
    """The progress bar that pooch expects."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._done, self.total = progress, 0, 0

    def update(self, count: int) -> None:
        self._done += count
        self._progress("Downloading", self._done, max(self.total, self._done))

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass


def modelnet40_zip(progress: Progress) -> Path:
    """The verified archive, from the cache or else from the first mirror that delivers it."""
    cache = Path(os.environ.get("M40CLEAN_CACHE") or pooch.os_cache("m40clean"))
    archive = cache / ARCHIVE
    for _, checksum in MIRRORS:
        algorithm, digest = checksum.split(":")
        if archive.is_file() and pooch.file_hash(archive, algorithm) == digest:
            return archive
    pooch.get_logger().setLevel("WARNING")
    failures = []
    for url, checksum in MIRRORS:
        downloader = pooch.HTTPDownloader(_Bar(progress), 1 << 20, timeout=_TIMEOUT_SECONDS)
        try:
            return Path(pooch.retrieve(url, checksum, ARCHIVE, cache, downloader=downloader))
        except requests.HTTPError as error:
            failures.append(f"  {url} (HTTP {error.response.status_code})")
        except requests.exceptions.ChunkedEncodingError:
            failures.append(f"  {url} (the transfer broke off)")
        except requests.RequestException:
            failures.append(f"  {url} (no connection)")
        except ValueError:
            failures.append(f"  {url} (the file had the wrong checksum)")
    raise BadInput(
        "\n".join([f"{ARCHIVE}: could not be downloaded from", *failures])
        + f"\nGet it from either address elsewhere, then run: m40clean build PATH/{ARCHIVE}"
    )
