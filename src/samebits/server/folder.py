"""A folder that the operator opened to clients."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from samebits.server.errors import ApiError


@contextlib.contextmanager
def known_as(name: str, path: Path) -> Iterator[None]:
    """A refusal in here has the client's `name` for the path, and so shows nothing of the server's disk."""
    try:
        yield
    except ValueError as error:
        raise ValueError(str(error).replace(str(path), name)) from error


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        if not self.root.is_dir():
            raise ValueError(f"{root} is not a folder")

    def inside(self, name: str) -> Path:
        """The path that a client named, relative or absolute, if it lies in here once links are followed."""
        try:
            path = (self.root / name).resolve()
            if path.is_relative_to(self.root):
                path.exists()  # raises for a name that the file system cannot hold
                return path
        except (OSError, RuntimeError, ValueError):
            raise ApiError(400, f"{name!r} cannot name a file") from None
        raise ApiError(403, f"{name!r} is outside the folder that the server was given")

    def existing(self, name: str) -> Path:
        """A folder in here. Loaders take any other path for a name on the Hub."""
        if not (path := self.inside(name)).is_dir():
            raise ApiError(400, f"there is no folder {name!r} in the one that the server was given")
        return path
