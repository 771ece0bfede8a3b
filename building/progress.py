"""Shows how far a first build has come. Several ninjas run at once, and none knows the total."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(objects: Path, total: int) -> Iterator[None]:
    """Counts the object files under `objects`. It writes to stderr, and ninja to stdout."""
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while (done := len(list(objects.rglob("*.o")))) < total:
            minutes, seconds = divmod(round(time.monotonic() - start), 60)
            print(f"{minutes}:{seconds:02}  compiled {done} of {total} files", file=sys.stderr)
            if finished.wait(_SECONDS_BETWEEN_LINES):
                return

    reporter = threading.Thread(target=report)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
