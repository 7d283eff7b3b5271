"""The one exception that a user is meant to see."""


class MscanError(Exception):
    """Bad input or a failed step. Its message is one line that names the file and the cause."""
