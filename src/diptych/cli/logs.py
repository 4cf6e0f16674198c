"""The log handler of the commands."""

import json
import logging
import sys
from datetime import UTC, datetime


class StderrHandler(logging.Handler):
    """Writes each record to standard error as a line of text or, with `as_json`, as a JSON object."""

    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if self.as_json:
            when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            fields = {"time": when, "level": record.levelname.lower(), "message": message}
            line = json.dumps(fields | getattr(record, "facts", {}))
        else:
            line = f"{record.levelname.lower()}: {message}" if record.levelno >= logging.WARNING else message
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
