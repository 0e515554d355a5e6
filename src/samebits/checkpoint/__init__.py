"""From config.json and safetensors to a model, and adapters to and from disk."""

from samebits.checkpoint.adapters import load_adapter
from samebits.checkpoint.files import CheckpointError
from samebits.checkpoint.loader import load

__all__ = ["CheckpointError", "load", "load_adapter"]
