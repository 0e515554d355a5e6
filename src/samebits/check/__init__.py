"""`samebits check`: the promise, tried on one model and this machine."""
