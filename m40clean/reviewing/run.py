"""A finished run, read back from its folder."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from m40clean import run_folder
from m40clean.datasets import open_source
from m40clean.datasets.base import Dataset, Item
from m40clean.datasets.modelnet import DEFINITIONS, class_names
from m40clean.errors import BadInput, BrokenShape
from m40clean.keepers import Drop, is_lossless_drop
from m40clean.manifest import EXACT, Edit, read_manifest
from m40clean.outputs import write_json
from m40clean.reviewing.consensus import Consensus, consensus
from m40clean.reviewing.decisions import Log
from m40clean.shapes import Array
from m40clean.tables import read_json, read_table

DEFINITIONS_FILE = "definitions.json"
type Row = dict[str, str]


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record, self.log = folder, run_folder.read_record(folder), Log(folder)
        objects = run_folder.read_objects(folder)
        self.items = {item.id: item for item, _ in objects}
        self.checksums = {item.id: checksum for item, checksum in objects}
        self.classes = sorted({item.label for item in self.items.values()} - {""})
        self.splits = sorted({item.split for item in self.items.values()} - {""})
        self.up: str = self.record["settings"]["up"]

    def consensus(self) -> Consensus:
        return consensus(self.log.steps(), self.checksums)

    @cached_property
    def findings(self) -> dict[str, dict[str, Row]]:
        """By check and id, worst first."""
        findings: dict[str, dict[str, Row]] = {}
        for row in self._rows(run_folder.FINDINGS, "id"):
            findings.setdefault(row["check"], {})[row["id"]] = row
        return findings

    @cached_property
    def pairs(self) -> dict[tuple[str, ...], Row]:
        return {(row["a"], row["b"]): row for row in self._rows(run_folder.PAIRS, "a")}

    @cached_property
    def keepers(self) -> dict[str, str]:
        """For each member of a group, the keeper too."""
        return dict(self._cells(run_folder.GROUPS, "id", "keeper"))

    @cached_property
    def predictions(self) -> dict[str, str]:
        return dict(self._cells(run_folder.PREDICTIONS, "id", "class"))

    @cached_property
    def manifest_edits(self) -> list[Edit]:
        return read_manifest(self.folder / run_folder.MANIFEST)

    @cached_property
    def safe_edits(self) -> list[Edit]:
        """The automatic drops. Those of an audit by 0.5.0 or earlier are proved here."""
        return self.manifest_edits if "drops" in self.record else self._prove_drops()

    @cached_property
    def members(self) -> dict[str, list[Item]]:
        """Each class's objects, the most typical first, and copies and flagged ones last."""
        scores = dict(self._cells(run_folder.SCORES, "id", "outliers"))
        flagged = set().union(*self.findings.values())
        members: dict[str, list[Item]] = {}
        for item in sorted(
            self.items.values(), key=lambda i: (i.id in flagged, float(scores[i.id] or 0))
        ):
            members.setdefault(item.label, []).append(item)
        return members

    def pair(self, a: str, b: str) -> Row:
        """Empty if the two were not found to be alike."""
        return self.pairs.get((min(a, b), max(a, b)), {})

    def transform(self, a: str, b: str) -> Array | None:
        """`(4, 4)` from one object's coordinates to another's, if they were registered."""
        if not (text := self.pair(a, b).get("transform")):
            return None
        return np.array(json.loads(text)) if a < b else np.linalg.inv(json.loads(text))

    def definitions(self) -> dict[str, str]:
        path = self.folder / DEFINITIONS_FILE
        known = DEFINITIONS if set(self.classes) <= class_names() else {}
        return known | (read_json(path) if path.exists() else {})

    def define(self, label: str, text: str) -> None:
        write_json(self.folder / DEFINITIONS_FILE, self.definitions() | {label: text.strip()})

    def _prove_drops(self) -> list[Edit]:
        """Return the drops in the manifest that the source, if it is at hand, shows to be exact."""
        from m40clean.pipeline.equality import compare_objects  # numba is slow to import.

        source, checks = self.record["source"]["path"], self.record["settings"]["checks"]
        drops = [Drop(self.items[e.id], self.items[e.value], EXACT) for e in self.manifest_edits]
        drops = [drop for drop in drops if is_lossless_drop(drop.item, drop.keeper)]
        if not (drops and source and {"duplicates", "leakage"} & set(checks)):
            return []

        def is_exact(dataset: Dataset, *ids: str) -> bool:
            try:
                first, second = (dataset.locate_content(dataset.positions[i])() for i in ids)
            except (KeyError, BrokenShape):
                return False
            if [first.shape.checksum, second.shape.checksum] != [self.checksums[i] for i in ids]:
                return False
            return not compare_objects(first, second, self.transform(*ids)).differences

        try:
            with open_source(source) as dataset:
                proved = [drop for drop in drops if is_exact(dataset, drop.item.id, drop.keeper.id)]
        except BadInput:
            return []
        return [d.build_edit(f"Exact copy of {d.keeper.id}.", self.checksums) for d in proved]

    def _cells(self, name: str, *columns: str) -> Iterator[Any]:
        return run_folder.read_columns(self.folder / name, *columns)

    def _rows(self, name: str, column: str) -> list[Row]:
        return [row for _, row in read_table(self.folder / name, [column]).records()]
