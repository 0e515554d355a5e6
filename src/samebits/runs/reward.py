"""The user's reward function."""

import copy
import importlib
import importlib.util
import math
import reprlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import SupportsFloat

from samebits.engine import Rollout
from samebits.runs.rows import Row


class Reward:
    """`name` is `module:function`, looked for in the current directory first, or `path/to/file.py:function`."""

    def __init__(self, name: str) -> None:
        source, _, function = name.rpartition(":")
        if not source or not function:
            raise ValueError(f"--reward must be module:function or file.py:function, not {name!r}")
        try:
            module = _import(source)
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {source} for --reward: {_described(error)}") from error
        if not callable(getattr(module, function, None)):
            raise ValueError(f"{module.__file__ or source} has no function {function!r} for --reward")
        self.name, self.function = name, getattr(module, function)

    def __call__(self, rollout: Rollout, row: Row) -> float:
        try:
            value = self.function(copy.deepcopy(rollout), row.fields())
            number = float(value) if isinstance(value, SupportsFloat) else math.nan
        except (Exception, SystemExit) as error:
            raise ValueError(f"{row}: the reward {self.name} raised {_described(error)}") from error
        if not math.isfinite(number):
            raise ValueError(f"{row}: the reward {self.name} returned {reprlib.repr(value)}, not a finite number")
        return number


def _import(source: str) -> ModuleType:
    """As when Python runs a script, a file's folder joins the path, so that it can import its neighbours."""
    file = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    if file is None:
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location("samebits_reward", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _described(error: BaseException) -> str:
    """With the line of the user's own code from which it came."""
    ours = {__file__, importlib.__file__}
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename not in ours and not frame.filename.startswith("<frozen")]
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    return f"{type(error).__name__}: {error}" + (f" (at {own[-1].filename}:{own[-1].lineno})" if own else "")
