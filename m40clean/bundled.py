"""Folders that a wheel carries inside the package, and a checkout has at its top."""

from pathlib import Path


def bundled(name: str) -> Path:
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
