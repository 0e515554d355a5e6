"""Serve and score language models with bit-identical log-probs."""

from samebits import ops
from samebits.checkpoint import CheckpointError, load
from samebits.engine import Delta, Engine, Rollout, Sampling
from samebits.models import Model
from samebits.numerics import Numerics

__all__ = ["CheckpointError", "Delta", "Engine", "Model", "Numerics", "Rollout", "Sampling", "load", "ops"]
