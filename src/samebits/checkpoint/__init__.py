"""From config.json and safetensors to a model."""

from samebits.checkpoint.files import CheckpointError
from samebits.checkpoint.loader import load

__all__ = ["CheckpointError", "load"]
