"""A Triton driver for chips that are not here. A launch is compiled and checked against shared memory, not run."""

from triton.backends.compiler import GPUTarget

# name: target, cores, bytes of shared memory for one program
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), 170, 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 256, 160 * 1024),
}


class AbsentChip:
    def __init__(self, name):
        self.target, self.cores, self.shared = CHIPS[name]
        self.index = -1 - list(CHIPS).index(name)  # Triton and samebits both cache by device
        self.utils = self
        self.launched = []

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.index

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"multiprocessor_count": self.cores, "max_shared_mem": self.shared}

    def load_binary(self, name, binary, shared, device):
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *args: self.launched.append(source.fn)
