"""Manifests: CSV files of edits."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m40clean.errors import BadInput
from m40clean.shapes import Array, rotation
from m40clean.tables import read_table, write_table

DROP, RELABEL, ROTATE, SCALE = ACTIONS = ("drop", "relabel", "rotate", "scale")
EXACT, SAME, NEAR = LEVELS = ("exact", "same", "near")
"""The relations between two objects. Each includes those before it."""
BASE_COLUMNS = ("id", "action", "value", "reason", "checksum", "keeper_checksum")
COLUMNS = (*BASE_COLUMNS, "drop_level", "audited_split", "audited_label", "audited_keeper_label")


class Edit(NamedTuple):
    id: str
    action: str
    value: str = ""
    reason: str = ""
    checksum: str = ""
    """Of the shape that the edit was meant for, where that is known."""
    keeper_checksum: str = ""
    drop_level: str = ""
    """For a drop that no person decided, one of `LEVELS`. The next three must then still hold."""
    audited_split: str = ""
    audited_label: str = ""
    audited_keeper_label: str = ""
    origin: str = ""
    """The file and line that it came from."""

    def linear(self) -> Array:
        """The `(3, 3)` matrix of a `rotate` or `scale`."""
        if self.action == SCALE:
            factor = self._number(self.value, "a factor above 0, such as 25.4")
            if factor <= 0:
                raise self.error(f"'{self.value}' is not a factor above 0, such as 25.4")
            return np.eye(3) * factor
        example = "an axis and degrees, such as y:90"
        turn = np.eye(3)
        for step in re.sub(r"\s*:\s*", ":", self.value.lower()).split() or [""]:
            axis, _, degrees = step.partition(":")
            if axis not in ("x", "y", "z"):
                raise self.error(f"'{self.value}' is not {example}")
            about = np.eye(3)["xyz".index(axis)]
            turn = rotation(about, self._number(degrees.rstrip("°"), example)) @ turn
        return turn

    def error(self, cause: str) -> BadInput:
        return BadInput(f"{self.origin}: {cause}")

    def _number(self, text: str, example: str) -> float:
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise self.error(
                f"the comma in '{self.value}' may mark decimals or thousands; use a point or none"
            )
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"'{self.value}' is not {example}")
        return number


def read_manifest(path: Path) -> list[Edit]:
    edits = []
    for place, row in read_table(path, ["id", "action"]).records():
        row["action"] = row["action"].strip().lower()
        edit = Edit._make([*(row.get(column, "") for column in COLUMNS), place])
        if edit.action not in ACTIONS:
            raise edit.error(f"the action '{edit.action}' is not one of {', '.join(ACTIONS)}")
        if edit.action in (ROTATE, SCALE):
            edit.linear()
        edits.append(edit)
    return edits


def write_manifest(path: Path, edits: Iterable[Edit]) -> None:
    write_table(path, COLUMNS, (edit[: len(COLUMNS)] for edit in edits))
