"""The shell commands that follow an audit, as its summary and its report show them."""

import shlex
from pathlib import Path
from typing import NamedTuple

from m40clean.manifest import EXACT


class NextCommands(NamedTuple):
    source: Path | str | None
    """None for arrays, which only Python can build."""
    run: Path

    def format_drop(self, level: str) -> str:
        """Return the commands that write a build without the duplicates at `level`."""
        if level == EXACT:
            return self._format_build("manifest.csv")
        return self.format_export("--drop", level)

    def format_export(self, *options: str) -> str:
        export = _format_command("export", self.run, *options)
        return f"{export} && {self._format_build('reviewed.csv')}" if self.source else export

    def format_review(self) -> str:
        return _format_command("review", self.run)

    def _format_build(self, manifest_name: str) -> str:
        manifest = self.run / manifest_name
        if self.source is None:
            return f"m40clean.build(arrays, manifests={str(manifest)!r})"
        return _format_command("build", Path(self.source), "--manifest", manifest)


def _format_command(*arguments: str | Path) -> str:
    # A path that starts with a hyphen would be read as an option.
    words = (
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
        for word in arguments
    )
    return shlex.join(["m40clean", *words])
