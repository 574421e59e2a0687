"""One module per command: the functions that the package exports."""
