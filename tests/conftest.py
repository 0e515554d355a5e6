"""Op tests take `body`, and so run on the reference, on a GPU if there is one, and in Triton's interpreter."""

from typing import NamedTuple

import pytest
import torch

from samebits.ops import backend

with torch.device("cpu"):
    torch.empty(0)  # PyTorch lists its constructors on first use, which must not be while `setting` has replaced them


class Body(NamedTuple):
    device: str
    dtype: torch.dtype
    interpreted: bool = False

    def randn(self, *shape, scale=1.0):
        return (torch.randn(*shape, device=self.device) * scale).to(self.dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    @property
    def tolerance(self):
        """For the relative distance from float64."""
        return {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[self.dtype]


def pytest_addoption(parser):
    parser.addoption("--interpret", action="store_true", help="run the kernels on CPU; needs TRITON_INTERPRET=1")


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--interpret"):
        # The interpreter's bf16 dot is wrong, and its sums are not a GPU's, so it only checks values.
        bodies = [pytest.param(Body("cpu", torch.float16, True), id="interpreter")]
    else:
        bodies = [
            pytest.param(Body("cpu", torch.float32), id="fp32"),
            pytest.param(Body("cpu", torch.bfloat16), id="bf16"),
            pytest.param(Body("cuda", torch.bfloat16), id="gpu", marks=pytest.mark.gpu),
        ]
    if "body" in metafunc.fixturenames:
        metafunc.parametrize("body", bodies)


@pytest.hookimpl(trylast=True)  # after `-m` has deselected
def pytest_collection_modifyitems(items):
    # Each of two workers gets half of the list. Both start with long tests, so that they end together.
    long = [item for item in items if item.path.name == "test_kernels.py"]
    short = [item for item in items if item not in long]
    middle = len(items) // 2 - len(long[:2])
    items[:] = [*long[:2], *short[:middle], *long[2:], *short[middle:]]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def setting(request, monkeypatch):
    """Seeded, with NaN in memory that nothing has written."""
    torch.manual_seed(0)
    if request.config.getoption("--interpret"):
        from triton.runtime import driver, interpreter

        from tests.chips import AbsentChip

        driver.set_active(AbsentChip("sm_80"))
        # The check takes a sixth of the time, and its result is read only in debug mode.
        interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
        builder = interpreter.interpreter_builder
        monkeypatch.setattr(builder, "create_splat", keeping_bools(builder.create_splat))
        monkeypatch.setattr(backend, "runs_kernels", lambda device: True)
    if "body" in request.fixturenames:
        for owner, name in [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]:
            monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


def keeping_bools(splat):
    """The interpreter widens a compared scalar to its operands' type, and from Triton 3.9 refuses that as a mask."""

    def spread(kind, scalar):
        handle = splat(kind, scalar)
        handle.data = handle.data.astype(bool) if scalar.data.dtype == bool else handle.data
        return handle

    return spread


def poisoned(allocate):
    def filled(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return filled


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")


@pytest.fixture(scope="session")
def real_configs(pytestconfig):
    """Published config.json files and tensor lists. They are under their publishers' licences, so not kept here."""
    folder = pytestconfig.rootpath.parent / "shared/reference/configs"
    if not folder.is_dir():
        pytest.skip("the published configs are not here")
    return folder
