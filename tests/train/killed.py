"""`python -m tests.train.killed DEVICE FOLDER MODEL...` saves each model after one step, and is killed in the next."""

import os
import signal
import sys
from pathlib import Path

import samebits
from tests.train.helpers import examples, started

BATCH = examples([140, 9])


def trainer_for(name, device, **options):
    model = samebits.load(name, device=device)
    return started(model, indexer_loss=samebits.IndexerLoss() if model.own_weights() else None, **options)


def step(trainer):
    trainer.forward_backward(BATCH)
    return trainer.step()[:4]


if __name__ == "__main__":
    device, folder, *names = sys.argv[1:]
    for name in names:
        step(trainer := trainer_for(name, device, micro_batch_tokens=1))
        trainer.save(Path(folder, name))
    trainer.forward_backward(BATCH, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
