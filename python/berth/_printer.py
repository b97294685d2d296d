"""What a call has written, on its way to our own output and to our loggers."""

from __future__ import annotations

import codecs
import contextlib
import json
import logging
import sys

from ._callee.records import MARK

# A call that has written more is printed before its end.
MOST_HELD = 1 << 20


class Printer:
    """Of one call. Unless it `is_live` it prints at the end, as `berth run` does, so calls do not mix."""

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        # For each stream: what may be printed, and a record or line that has not ended.
        self._held, self._begun = ["", ""], ["", ""]

    def feed(self, is_stderr: bool, piece: bytes, *, is_last: bool = False) -> None:
        text = self._begun[is_stderr] + self._decoders[is_stderr].decode(piece, is_last)
        # A progress bar ends its lines with a return.
        end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > MOST_HELD and MARK not in text[end:]:
            end = len(text)
        text, self._begun[is_stderr] = text[:end], text[end:]
        first, *marked = text.split(MARK) if is_stderr else [text]
        self._hold(is_stderr, first, is_last)
        for each in marked:
            line, _, rest = each.partition("\n")
            self._hold(is_stderr, rest if _log(line) else MARK + each, is_last)

    def _hold(self, is_stderr: bool, text: str, is_last: bool) -> None:
        self._held[is_stderr] += text
        if self._held[is_stderr] and (self._is_live or is_last or len(self._held[is_stderr]) > MOST_HELD):
            text, self._held[is_stderr] = self._held[is_stderr], ""
            stream = sys.stderr if is_stderr else sys.stdout
            # Our own output may be closed or missing, which is no fault of the call.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.write(text)
                stream.flush()

    def end(self) -> None:
        for is_stderr in False, True:
            self.feed(is_stderr, b"", is_last=True)


def _log(line: str) -> bool:
    """Tells whether it was a record, and a handler has taken it without an error."""
    try:
        fields = json.loads(line)
        logger = logging.getLogger(fields["name"])
        if fields["levelno"] > logging.root.manager.disable:
            logger.handle(logging.makeLogRecord(fields))
    except Exception:
        return False
    return True
