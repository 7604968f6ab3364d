"""The errors that users can act on. The command line prints them as one message, without a traceback."""


class HeadraceError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy."""


class MalformedError(HeadraceError):
    """Bytes that are not a valid record of the expected kind."""
