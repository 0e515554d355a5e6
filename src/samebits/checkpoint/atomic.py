"""Writing files so that a crash leaves each of them whole."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path


def write_files(folder: Path, writers: Mapping[str, Callable[[Path], object]], stale: Iterable[str] = ()) -> None:
    """All are written and flushed under other names first. Then `stale` go, and they replace the old, in order."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        for name, write in writers.items():
            (path := Path(scratch, name)).touch()
            usual = path.stat().st_mode  # safetensors would make the file private, whatever the umask
            write(path)
            path.chmod(usual)
            _flush(path)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        for name in writers:
            Path(scratch, name).replace(folder / name)
    _flush(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
