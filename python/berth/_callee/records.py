"""A call's `logging` records go to the caller among its errors, so they are stored, and outlast a crash.

Each is a line of `MARK` and JSON.
"""

from __future__ import annotations

import json
import logging
import sys
from typing import Any

MARK = "\x1e"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # That sets its `message` and its `exc_text`.
            self.format(record)
            # What matters to a reader of `berth log` comes first.
            fields = {"levelname": None, "name": None, "msg": None, **vars(record)}
            fields.update(msg=record.message, args=None, exc_info=None)
            del fields["message"]
            if stream := sys.__stderr__:
                stream.write(f"{MARK}{json.dumps(fields, default=str, skipkeys=True)}\n")
                stream.flush()
        except Exception:
            self.handleError(record)


def forward(levels: dict[str, int]) -> None:
    """`levels` are those that the caller has set, by the names of its loggers."""
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    handler, configure = _Handler(), logging.basicConfig
    logging.root.addHandler(handler)

    def configure_instead(**options: Any) -> None:
        """It does nothing where there is a handler, and a call that logs to a file must go on doing so."""
        if options.get("filename") or options.get("handlers") or options.get("stream"):
            logging.root.removeHandler(handler)
        elif options.get("level") is not None:
            logging.root.setLevel(options["level"])
        configure(**options)

    logging.basicConfig = configure_instead
