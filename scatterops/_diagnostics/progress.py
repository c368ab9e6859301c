"""A progress bar on stderr."""

from __future__ import annotations

import sys

_LENGTH = 30


def show_progress(done: int, total: int, label: str) -> None:
    """A terminal gets one line that is redrawn, and a build log a line for each step."""
    line = f"[{'#' * (_LENGTH * done // total):<{_LENGTH}}] {done}/{total} {label}"
    if sys.stderr.isatty():
        print(f"\r{line:<79.79}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)
