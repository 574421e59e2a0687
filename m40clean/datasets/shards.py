"""Which files make up an HDF5 dataset: its shards, their splits and their id lists."""

import re
from pathlib import Path

from m40clean.datasets.base import SPLITS, is_clutter, split_in
from m40clean.errors import BadInput
from m40clean.tables import read_json, read_lines

SUFFIXES = (".h5", ".hdf5")
SCANOBJECTNN = re.compile(r"(?:training|test)(_objectdataset\w*)\.h5")


def holds_shards(folder: Path) -> bool:
    return bool(_hdf5_files(folder)) or any(
        ".h5" in listing.read_text(errors="replace")
        for split in SPLITS
        if (listing := folder / f"{split}_files.txt").is_file()
    )


def _hdf5_files(folder: Path) -> list[Path]:
    files = (f for f in folder.iterdir() if f.suffix.lower() in SUFFIXES and not is_clutter(f.name))
    return sorted(files, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(12), f.name))


def shards_in(folder: Path) -> dict[Path, str]:
    """The shards and their splits. A split's list file, where there is one, has the last word."""
    found = _hdf5_files(folder)
    variants = {match[1] for file in found if (match := SCANOBJECTNN.fullmatch(file.name))}
    if len(variants) > 1:
        raise BadInput(
            f"{folder}: holds {len(variants)} variants of ScanObjectNN; name one file, such as "
            f"{found[-1].name}, and its other split is read with it"
        )
    listed: dict[Path, str] = {}
    for split in SPLITS:
        if (listing := folder / f"{split}_files.txt").exists():
            for file in listed_in(listing):
                if not file.is_file():
                    raise BadInput(f"{file}: is missing, though {listing.name} lists it")
                if file in listed:
                    raise BadInput(f"{listing}: lists {file.name}, which is already listed")
                listed[file] = split
    splits = set(listed.values())
    # Beside list files, other shards are someone's derived data, such as a validation subset.
    wanted = {"train", "test"} - splits if listed else {*SPLITS, ""}
    shards = listed | {
        f: split_in(f.name) for f in found if split_in(f.name) in wanted and f not in listed
    }
    return dict(sorted(shards.items(), key=lambda shard: (*SPLITS, "").index(shard[1])))


def listed_in(listing: Path) -> list[Path]:
    # The lines start with a folder that exists only where the release was first used.
    return [listing.parent / re.split(r"[/\\]", line)[-1] for line in read_lines(listing)]


def with_partner(file: Path) -> dict[Path, str]:
    files = [file]
    if match := SCANOBJECTNN.fullmatch(file.name):
        files = [file.with_name(f"{split}{match[1]}.h5") for split in ("training", "test")]
    return {found: split_in(found.name) for found in files if found.exists()}


def id2file(shard: Path) -> Path:
    return shard.with_name(re.sub(r"_?(\d+)$", r"_\1", shard.stem) + "_id2file.json")


def id_file(shard: Path) -> Path:
    """Where a build keeps the ids of a shard that had none."""
    return shard.with_name(f"m40clean_{shard.stem}_ids.json")


def read_ids(listing: Path, shard: Path, count: int) -> list[str] | None:
    if not listing.exists():
        return None
    entries = read_json(listing)
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise BadInput(f"{listing}: is not a JSON list of names")
    if len(entries) != count:
        raise BadInput(f"{listing}: has {len(entries)} ids, but {shard.name} has {count} rows")
    return entries
