"""What can be known of the kernels without a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

import samebits
from samebits import ops
from samebits.layers.batch import Batch, State
from samebits.models.adapter import Adapter
from samebits.models.gradients import Gradients
from samebits.models.pack import Pack, Scored, rounds
from samebits.models.tape import Tape
from samebits.ops.grouped import multiply_pairs
from tests.ops.test_quantized import KINDS
from tests.ops.test_trellis_moe import random_experts

triton = pytest.importorskip("triton")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_forward(model, spans):
    """A meta tensor has no values, so this also shows that a forward pass never waits for the device."""
    paging = ops.Paging.build(spans, [range(1024)] * len(spans), 128, "meta")
    cache = {state: state.allocate(131072, model.device) for state in model.states}
    model(Batch(meta(len(paging.positions), dtype=torch.int32), {state.window: paging for state in cache}, cache))


def run_training(model):
    targets = ("attention", "mlp", "shared_experts", "indexer")
    adapter = Adapter(*samebits.LoRA(targets=targets).start(model), torch.device("cpu"), trainable=False)
    gradients = Gradients(model, model.publish(adapter), ["model", "indexer"])
    pack = Pack(model, [Scored([0] * 8193, 1.0)], *rounds(model, [8192], 8192, True), gradients.rows)
    tape = Tape(model, pack, None, gradients)
    tape.backward(list(map(torch.empty_like, tape.take())))


def launch_tilings():
    """The variants that differ most in shared memory."""
    from samebits.ops.kernels import matmul, moe, trellis_wide

    for spans in [range(131071, 131072)], [range(8192)]:
        paging = ops.Paging.build(spans, [range(1024)], 128, "meta")
        for width, window, layout in (
            (128, None, ops.Format("e4m3", 128)),
            (128, None, None),
            (64, 4096, None),
            (256, None, None),
        ):
            cache = State(8, width, torch.bfloat16, format=layout).allocate(131072, "meta")
            ops.attention(meta(len(spans[0]), 32, width), cache, cache, paging, window)
    x, gate = meta(300, 4096), ops.Gate()
    for tiles in matmul.TILINGS:
        matmul.product(x[:, None], meta(1, 4096, 4096), meta(4096), gate, False, None, None, False, None, tiles)
    for tiles in moe.TILINGS.values():
        pairs = moe.plan(meta(300, 6, dtype=torch.int32), 64, False, tiles)
        gated = multiply_pairs(x, pairs, [meta(64, 4096, 4096)], None, None, True, False, None, gate)
        multiply_pairs(gated, pairs, [meta(64, 4096, 2048)], None, None, False, False)
    x, lora = meta(8192, 4096).requires_grad_(), ops.Lora.of(meta(48, 4096), meta(4096, 48), 8192)
    ops.linear(x, meta(4096, 4096), lora=lora).backward(x.detach())
    for blocks, inputs in map(KINDS.get, ["fp8-w8a8", "mxfp4", "mxfp8-w8a8", "mxfp4-w4a8"]):
        weight = ops.Quantized.zeros((16384, 4096), blocks, torch.bfloat16, "meta", inputs)
        ops.linear(x, weight).backward(meta(8192, 16384))
        for rows in 1, 128:
            ops.linear(meta(rows, 4096), weight)
    stack = ops.Quantized.zeros((8, 4096, 4096), blocks, torch.bfloat16, "meta", inputs)
    pairs = moe.plan(meta(8192, 2, dtype=torch.int32), 8, False)
    multiply_pairs(x.detach(), pairs, [stack], lora, meta(16384, 48), True, False)
    weight.dequantize()
    trellis = ops.Trellis.zeros((1, 4096, 4096), 4, "mul1", torch.bfloat16, "meta")
    for rows, transposed in (700, True), (700, False), (1, False):
        trellis.product(meta(rows, 1, 4096), None, False, None, None, transposed)
    trellis_wide.multiply(meta(8192, 4096, dtype=torch.float16), trellis, 32, 1.0, False)
    prepared = ops.TrellisExperts.prepare(*random_experts(2, 512, 128, True), device="meta")
    ops.trellis_experts(meta(1, 512), meta(1, 2, dtype=torch.int32), meta(1, 2, dtype=torch.float32), prepared)


def launch_models():
    slices = {"glm": "fp8", "v4": "mxfp4", "m3": "fp8"}
    rounded = [
        samebits.load(f"slice-{x}", device="meta", numerics=samebits.Numerics(kv="fp8", index=slices[x]))
        for x in slices
    ]
    plain = [samebits.load(f"slice-{name}", device="meta") for name in slices]
    for model in *rounded, *plain:
        for spans in [range(8192)], [range(131071, 131072)]:
            run_forward(model, spans)
    run_forward(rounded[0], [range(131071, 131072)] * 64)
    for model in plain:
        run_training(model)
    paging = ops.Paging.build([range(8192)], [range(1024)], 128, "meta")
    q, cache = meta(8192, 32, 128).requires_grad_(), meta(8, 131072, 128).requires_grad_()
    ops.attention(q, cache, cache, paging).backward(q.detach())
    q, picks = meta(8192, 128, 576).requires_grad_(), meta(8192, 2048, dtype=torch.int32)
    keys = [ops.Keys(meta(1, 131072, 576), paging, picks=picks)]
    ops.token_sparse_attention(q[..., :512], keys, 0.1, q_rope=q[..., 512:]).sum().backward()
    ops.ExactSum.zeros([128], "meta").add(meta(8192, 128, dtype=torch.float32))

    logits, floats, ints = (
        meta(4, 200064, dtype=torch.float32),
        meta(4, dtype=torch.float32),
        meta(4, dtype=torch.int32),
    )
    ops.topk(logits, 20)
    ops.topk(meta(4096, 131072, dtype=torch.float32), 2048, meta(4096, dtype=torch.int32))
    ops.logprobs(logits, ints[:, None], floats)
    ops.sample(logits, floats, ints.long(), ints, ops.Filters(ints, floats, floats))


def compile_few_variants(monkeypatch, chip, most):
    """Further launches of a kernel are skipped. Kernels with no product get half as many, as they are alike."""
    compile_one = triton.JITFunction._do_compile

    def limited(function, *arguments):
        known = function.device_caches[chip.index][0].values()
        multiplies = any("tt.dot" in kernel.asm.get("ttir", "tt.dot") for kernel in known)
        return compile_one(function, *arguments) if len(known) < (most if multiplies else most // 2) else None

    monkeypatch.setattr(triton.JITFunction, "_do_compile", limited)


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("samebits.ops.kernels.")]
    functions = {
        value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)
    }
    return {function for function in functions if "    begin()" in function.src}


@pytest.mark.parametrize(
    "chip", ["sm_90", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_100", "sm_120", "gfx942", "gfx950"))]
)
def test_every_kernel_compiles_and_fits_in_shared_memory(chip, tmp_path, monkeypatch):
    from tests.chips import AbsentChip

    if chip.startswith("gfx") and triton.__version__.startswith("3.6."):
        pytest.skip("Triton 3.6's TritonAMDGPUConvertToBufferOps fails an assertion on gumbel._floors")
    absent = AbsentChip(chip)
    triton.runtime.driver.set_active(absent)
    try:
        launch_tilings()
        compile_few_variants(monkeypatch, absent, 6 if chip == "sm_90" else 2)
        launch_models()
    finally:
        triton.runtime.driver.set_active(None)
    # Equality also shows that every kernel waits for the one before it.
    hopper_only = {each for each in all_kernels() if each.is_gluon() or each.__module__.endswith(".tall")}
    hopper_only |= {each for each in all_kernels() if each.__name__ == "_line_up"}
    assert set(absent.launched) == all_kernels() - (set() if chip == "sm_90" else hopper_only)
    if chip == "sm_90":
        assert_no_known_fault(absent, tmp_path / "kernel.cubin")


def assert_no_known_fault(chip, path):
    from tests import sass

    checked = 0
    for function in set(chip.launched):
        for kernel in function.device_caches[chip.index][0].values():
            ptx = kernel.asm["ptx"]
            plain = function.__name__ in ("_linear", "_grouped") and not re.search(r"wgmma\.mma.*\}, \{%", ptx)
            if "wgmma" in ptx and not plain:
                path.write_bytes(kernel.asm["cubin"])
                code, checked = sass.disassemble(path), checked + 1
                assert not sass.overwritten_operands(code) + sass.unset_addresses(code), function
    assert checked > 20


def test_kernels_match_float64_in_the_interpreter(pytestconfig):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--interpret",
        "-k",
        "match",
        "-m",
        "not gpu",
        "-W",
        "ignore",
        "tests/ops",
    ]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
