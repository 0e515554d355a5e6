"""The thread that runs steps for async callers."""

import atexit
import sys
import threading
from collections.abc import Callable


def keep_stepping(
    running: threading.Lock, busy: Callable[[], bool], step: Callable[[], None], abort: Callable[[], None]
) -> None:
    """Start a thread that steps while there is work, unless one holds `running` already.

    When the program ends, the work is aborted and the step in flight is waited for.
    """

    def stop() -> None:
        abort()
        thread.join()

    def drain() -> None:
        while True:
            while busy():
                step()
            running.release()
            # Work that came just before the release found the lock taken, and started no thread.
            if not (busy() and running.acquire(blocking=False)):
                atexit.unregister(stop)
                return

    if not sys.is_finalizing() and running.acquire(blocking=False):
        thread = threading.Thread(target=drain, name="samebits", daemon=True)
        atexit.register(stop)
        thread.start()
