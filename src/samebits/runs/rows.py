"""Files of JSON Lines."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("input_ids", "messages", "prompt", "text")  # a row is read by the first of these that it has


class Row(NamedTuple):
    """It stays as bytes, which take the least memory, and which a reward function cannot change."""

    path: Path
    line: int
    raw: bytes

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"

    def fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.raw.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            advice = "save the file as JSON Lines in UTF-8, and not compressed or as Parquet"
            raise ValueError(f"it is not UTF-8 (at byte {error.start + 1}); {advice}") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"it is not JSON ({error.msg}: column {error.colno}); each line must hold one whole object"
            ) from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise ValueError(f"each line must hold one JSON object, not a {type(fields).__name__}")
        return fields

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A `ValueError` in here names the file and the line."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self}: {error}") from error


def format_of(fields: dict[str, Any]) -> str:
    """A null counts as absent, since tables are exported with every column in every row."""
    for name in FORMATS:
        if fields.get(name) is not None:
            return name
    found = ", ".join(name + " (null)" * (value is None) for name, value in fields.items()) or "nothing"
    raise ValueError(f"a row needs messages, prompt, text or input_ids, and this one has {found}")


def read_rows(path: Path) -> list[Row]:
    """Checks all that can be checked without the model."""
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    rows = [Row(path, number, raw) for number, line in enumerate(lines, 1) if (raw := line.strip())]
    if not rows:
        raise ValueError(f"{path} has no rows")
    for row in rows:
        with row.blamed():
            format_of(row.fields())
    return rows


def digest(rows: list[Row]) -> str:
    """Line ends, blank lines and the file's name do not count."""
    state = hashlib.blake2b(digest_size=8)
    for row in rows:
        state.update(row.raw + b"\n")
    return f"{len(rows)} rows with digest {state.hexdigest()}"
