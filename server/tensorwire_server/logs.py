"""Logs: one line for each event, to standard error, as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime

from tensorwire_shared.errors import one_line


def log_session(level: int, id: str, user: str, event: str) -> None:
    logging.getLogger("tensorwire").log(level, "session %s: %s", id, event, extra={"session": id, "user": user})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage() + (f"\n{self.formatException(record.exc_info)}" if record.exc_info else "")
        if self._as_json:
            context = {key: getattr(record, key) for key in ("session", "user") if hasattr(record, key)}
            return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **context})
        return f"{time} {record.levelname} {one_line(message)}"


def configure(log_format: str, quiet: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(level=logging.ERROR if quiet else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    if not quiet:
        logging.getLogger("tensorwire").setLevel(logging.INFO)
