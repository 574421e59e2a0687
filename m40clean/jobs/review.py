"""Start the review app."""

import getpass
import socket
from pathlib import Path

from m40clean.bundled import bundled
from m40clean.errors import BadInput
from m40clean.reviewing.workspace import open_workspace
from m40clean.tables import FilePath

_OPTIONS = {
    "server.address": "127.0.0.1",
    "server.allowedHosts": ["127.0.0.1", "localhost"],
    "server.fileWatcherType": "none",
    "server.showEmailPrompt": "false",
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": "false",
    # A full collection after each key takes longer than the rest of the work.
    "runner.postScriptGC": "false",
    "runner.magicEnabled": "false",
    "theme.base": "light",
    "theme.primaryColor": "#1f5fbf",
}


def review(
    run: FilePath, port: int = 8501, *, source: FilePath | None = None, annotator: str | None = None
) -> None:
    """Serve the app on 127.0.0.1 until interrupted. Pass `source` if the data has moved."""
    from streamlit.web import cli

    # Opening it here turns a wrong folder into a plain error, and spares the first page the wait.
    open_workspace(str(Path(run)), str(source or "")).run.consensus()
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise BadInput(f"port {port}: {error.strerror}; choose another with --port") from None
    options = [
        f"--{name}={value}"
        for name, values in (_OPTIONS | {"server.port": str(port)}).items()
        for value in ([values] if isinstance(values, str) else values)
    ]
    arguments = [str(Path(run)), str(source or ""), annotator or getpass.getuser()]
    cli.main(
        ["run", str(bundled("app") / "main.py"), *options, "--", *arguments], standalone_mode=False
    )
