"""Whole training runs, from a file of rows to an adapter in a folder."""

from samebits.runs.loop import Run
from samebits.runs.settings import Grpo, Options, Settings
from samebits.runs.signals import Stopped

__all__ = ["Grpo", "Options", "Run", "Settings", "Stopped"]
