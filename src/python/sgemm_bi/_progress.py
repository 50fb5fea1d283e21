"""Tells the user that kernels are being compiled: through `logging`, and on a terminal."""

import logging
import math
import shutil
import sys
import time

logger = logging.getLogger("sgemm_bi")


class Progress:
    """An engine's log. The library calls it from one thread at a time."""

    last_compilation = -math.inf  # when a call on any engine last had to wait for one

    def __init__(self) -> None:
        self._notes: set[str] = set()
        self._compiled = 0
        self._start = 0.0

    def __call__(self, message: str, done: int, total: int) -> None:
        if total == 0:
            if message not in self._notes:
                self._notes.add(message)
                _show("")
                logger.warning("sgemm-bi: %s", message)
            return
        Progress.last_compilation = time.monotonic()
        if done == 0:
            self._start = time.monotonic()
            logger.info("compiling %s", message)
            _show(f"sgemm-bi: compiling kernels on first use ({self._compiled} done): {message}")
        else:
            self._compiled += 1
            if done == total or logger.isEnabledFor(logging.INFO):
                _show("")
            logger.info("compiled %s in %.1f s", message, time.monotonic() - self._start)


def _show(line: str) -> None:
    """Rewrites one line, which must not wrap."""
    if sys.stderr is not None and sys.stderr.isatty():
        sys.stderr.write(f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()
