"""Failures that a user can act on. The command line prints their message with no traceback."""


class JetfarmError(Exception):
    """The base of every error that jetfarm raises on purpose."""


class BadInput(JetfarmError, ValueError):
    """An argument, a setting or a file cannot be used. Commands exit with status 2."""


class InvalidJob(BadInput):
    """A job breaks the protocol. `code` is the error code that its result carries."""

    def __init__(self, message: str, code: str = "invalid_job") -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # it may quote broken Unicode
        self.code = code


class BrokerUnavailable(JetfarmError, ConnectionError):
    """NATS cannot be reached, or did not answer in time."""


class QueueFull(JetfarmError):
    """The farm has no room for more jobs, and none came free in the time allowed."""


class RunStopped(JetfarmError):
    """A run over a table ended before its last row. What it finished is in its journal."""


class ResultsLost(JetfarmError):
    """Retention removed results that a subscription may not have seen."""
