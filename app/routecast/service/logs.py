"""Logging as JSON lines. Request bodies and exception messages may hold positions: omit them."""

import logging
import traceback
from datetime import UTC, datetime
from typing import Any

import orjson

logger = logging.getLogger("routecast")


def log_fields(message: str, fields: dict[str, Any]) -> None:
    """Log at level INFO. Unlike `logger.info`, this does not search the stack for its caller."""
    if logger.isEnabledFor(logging.INFO):
        record = logging.LogRecord(logger.name, logging.INFO, "", 0, message, None, None)
        record.fields = fields
        logger.handle(record)


class JsonFormatter(logging.Formatter):
    """Formats a record, with the mapping in its optional attribute `fields`, as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            # A path may hold lone surrogates, which orjson refuses.
            "message": record.getMessage().strip().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        error = record.exc_info[1] if record.exc_info else None
        if error is not None:
            frames = traceback.extract_tb(error.__traceback__)
            entry["error"] = type(error).__name__
            entry["frames"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        return orjson.dumps(entry).decode()


LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "INFO"},
}
