"""The two ways in which input can be wrong."""


class BadInput(Exception):
    """The job cannot run as asked. The message names the file and the cause."""


class BrokenShape(Exception):
    """One shape cannot be used. An audit reports the cause and goes on."""
