"""A process's log on standard error: text for a person, or one JSON object a line."""

import io
import json
import logging
import os
import re
import sys
import threading
from datetime import UTC, datetime
from typing import TextIO

from jetfarm.errors import BadInput

FORMAT = "JETFARM_LOG_FORMAT"
LEVEL = "JETFARM_LOG"
TEXT_CHARS = 32 * 1024  # of a message, and of a traceback

# Our own messages hold no secret. A library's may quote a URL's login or a header.
_SECRETS = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}")

log = logging.getLogger("jetfarm")


def wants_json() -> bool:
    return os.environ.get(FORMAT, "").lower() == "json"


def start(role: str) -> None:
    """Once, before any library is imported that brings a handler of its own. Raises BadInput."""
    if wants_json():
        use_json(role)
    elif os.environ.get(FORMAT, "").lower() in ("", "text"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
    else:
        raise BadInput(f"{FORMAT} is {os.environ[FORMAT][:40]!r}. Set it to text or json.")
    level = os.environ.get(LEVEL) or "info"
    if level.upper() not in logging.getLevelNamesMapping():
        raise BadInput(f"{LEVEL} is {level[:40]!r}. Set it to debug, info, warning or error.")
    log.setLevel(level.upper())


def last_words(message: str) -> None:
    """Why the process is about to exit, at any level of logging."""
    if isinstance(sys.stderr, _Printed):
        sys.stderr.record(logging.ERROR, "jetfarm", message)
    else:
        print(f"jetfarm: {message}", file=sys.stderr)


def use_json(role: str) -> None:
    """For all that Python writes to standard error: records, warnings, uncaught exceptions and plain prints."""
    if isinstance(sys.stderr, _Printed):
        return
    lines = _Lines(sys.stderr, role)

    class Logger(logging.Logger):
        def addHandler(self, hdlr: logging.Handler) -> None:
            """transformers, torch and the hub each add a handler that would write plain text."""
            on_console = isinstance(hdlr, logging.StreamHandler) and hdlr.stream in (sys.stderr, sys.stdout)
            super().addHandler(lines if on_console else hdlr)

    logging.setLoggerClass(Logger)
    logging.root.addHandler(lines)
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):  # those that were there before us
            logger.handlers = [lines if type(each) is logging.StreamHandler else each for each in logger.handlers]
    logging.captureWarnings(True)
    sys.stderr = _Printed(lines)
    sys.excepthook = lambda _, error, __: log.critical("The process failed.", exc_info=error)
    threading.excepthook = lambda failed: log.critical("A thread failed.", exc_info=failed.exc_value)


class _Lines(logging.StreamHandler[TextIO]):
    def __init__(self, stream: TextIO, role: str) -> None:
        super().__init__(stream)
        self._role = role

    def emit(self, record: logging.LogRecord) -> None:
        if not vars(record).get("written"):  # it comes again if a library's logger also propagates
            vars(record)["written"] = True
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """Standard error is gone. The default would complain there, and so come back here."""

    def format(self, record: logging.LogRecord) -> str:
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # its arguments do not fit
            message = str(record.msg)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds")[:-6] + "Z",
            "level": record.levelname.lower(),
            "role": self._role,
            "message": _SECRETS.sub("***", message)[:TEXT_CHARS],
            "logger": record.name,
            "pid": record.process,
            **vars(record).get("jetfarm", {}),
        }
        if record.exc_info and record.exc_info[1]:
            line["traceback"] = _SECRETS.sub("***", logging.Formatter().formatException(record.exc_info))[-TEXT_CHARS:]
        return json.dumps(line, separators=(",", ":"))  # in ASCII, so that no character in an id can end the line


class _Printed(io.TextIOBase):
    """Stands in for standard error, and makes a record of each line."""

    encoding = "utf-8"

    def __init__(self, lines: _Lines) -> None:
        self._lines = lines
        self._rest = ""

    def fileno(self) -> int:
        return self._lines.stream.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        *whole, rest = (self._rest + text).split("\n")
        self._rest = rest[-TEXT_CHARS:]
        for line in whole:
            if shown := line.rstrip().rpartition("\r")[2]:  # of a progress bar, its last state
                self.record(logging.INFO, "stderr", shown)
        return len(text)

    def record(self, level: int, name: str, message: str) -> None:
        self._lines.handle(logging.LogRecord(name, level, "", 0, message, None, None))
