"""Sets up logging for a hub or an agent."""

import json
import logging
import sys
from datetime import UTC, datetime

from hyperfed.telemetry import tracing


class JsonFormatter(logging.Formatter):
    """Formats each record as one line of JSON."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if parent := tracing.current():
            _, entry["trace_id"], entry["span_id"], _ = parent.split("-")
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start(service: str, *, as_json: bool) -> None:
    if not as_json:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        return
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda *crash: logging.critical("crashed", exc_info=crash)
