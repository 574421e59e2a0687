"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[Path, Argument(help="A folder, a zip, an HDF5 file or a CSV of paths.")]
RunFolder = Annotated[Path, Argument(help="The run folder of an audit.")]
Moved = Annotated[Path | None, Option(help="Where the audited data is, if it has moved.")]
Up = Annotated[str | None, Option(metavar="y|z", help="The up axis; by default the layout's.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
