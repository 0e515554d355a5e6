"""Training: examples, losses, the optimizer and the trainer."""

from samebits.train.example import Example
from samebits.train.lora import LoRA
from samebits.train.losses import IndexerLoss, PolicyLoss
from samebits.train.optimizer import Schedule
from samebits.train.pending import Result
from samebits.train.trainer import Step, Trainer

__all__ = ["Example", "IndexerLoss", "LoRA", "PolicyLoss", "Result", "Schedule", "Step", "Trainer"]
