"""A run's folder: its save, and the logs that go with it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samebits.checkpoint import peft
from samebits.checkpoint.adapters import read_tensors
from samebits.train.state import FILES, STATE

LOG, ROLLOUTS = "log.jsonl", "rollouts.jsonl"
_MARKS = {LOG: b'"learnt_tokens": ', ROLLOUTS: b'"finish_reason": '}  # by which a line is known as a run's
_SCRATCH = ".saving-*"  # what a kill during a save leaves behind


class Folder:
    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self.result = path / peft.WEIGHTS

    def check_apart(self, inputs: Iterable[Path]) -> None:
        for each in inputs:
            if each.resolve() in {(self.path / name).resolve() for name in ("", LOG, ROLLOUTS)}:
                raise ValueError(f"the run would write over its own input {each}; give another --out")

    def saved(self) -> dict[str, Any] | None:
        """The notes of the save to go on from, if there is one. Refuses a result that the run may not replace."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out must be a folder, and {self.path} is a file")
        if self.overwrite:
            return None
        for path in self._logs():
            with path.open("rb") as file:
                line = file.readline()
            if line and not (line.startswith(b'{"step": ') and _MARKS[path.name] in line):
                raise ValueError(f"{path} is not from `samebits train`; move it, or give --overwrite or another --out")
        if not any((self.path / name).exists() for name in FILES):
            return None
        if not self.resume:
            raise ValueError(
                f"{self.path} already holds an adapter; give --resume to go on, --overwrite to replace it, "
                "or another --out"
            )
        if (self.path / STATE).exists():
            notes = read_tensors(self.path / STATE)[1].get("notes", {})
            if "run" in notes:
                return notes
        elif any(self.path.glob(f"{_SCRATCH}/{STATE}")):  # killed among the first save's renames
            return None
        raise ValueError(
            f"{self.path} holds an adapter, but no save of `samebits train` to resume; "
            "to start from it, give it as --adapter, with another --out"
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / LOG).open("ab") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing to {self.path}") from None
            yield

    def rewind(self, step: int) -> None:
        """Drop all that was written after the save of `step`."""
        for name in reversed(FILES if step == 0 else ()):
            (self.path / name).unlink(missing_ok=True)
        for scratch in self.path.glob(_SCRATCH):
            shutil.rmtree(scratch)
        for path in self._logs():
            with path.open("r+b") as file:
                file.truncate(sum(map(len, _lines_until(file, step))))

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def flush(self) -> None:
        """Before a save, so that the logs are never behind it."""
        for path in self._logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def _logs(self) -> list[Path]:
        return [self.path / name for name in (LOG, ROLLOUTS) if (self.path / name).exists()]


def _lines_until(lines: Iterable[bytes], step: int) -> Iterator[bytes]:
    """A line that a crash has torn ends them too."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                return
            yield line
