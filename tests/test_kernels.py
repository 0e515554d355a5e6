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
from samebits.models.adapter import Adapter, Gradients
from samebits.models.pack import Scored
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
    gradients = Gradients(model.publish(adapter), ["model", "indexer"], model.rack)
    tape = Tape(model, [Scored([0] * 8193, 1.0)], 8192, gradients)
    tape.backward(torch.empty_like(tape.logprobs))


def launch_everything():
    from samebits.ops.kernels import matmul, moe, trellis_wide

    slices = {"m3": "fp8", "glm": "fp8", "v4": "mxfp4"}
    models = [
        samebits.load(f"slice-{name}", device="meta", numerics=numerics)
        for name, index in slices.items()
        for numerics in (samebits.Numerics(), samebits.Numerics(kv="fp8", index=index))
    ]
    for spans in [range(131071, 131072)], [range(8192)]:
        for model in models:
            run_forward(model, spans)
        paging = ops.Paging.build(spans, [range(1024)], 128, "meta")
        for width, window, layout in [
            (128, None, None),
            (128, None, ops.Format("e4m3", 128)),
            (64, 4096, None),
            (256, None, None),
        ]:
            cache = State(8, width, torch.bfloat16, format=layout).allocate(131072, "meta")
            ops.attention(meta(len(spans[0]), 32, width), cache, cache, paging, window)
    run_forward(models[3], [range(131071, 131072)] * 64)
    for model in models[::2]:
        run_training(model)
    q, cache = meta(8192, 32, 128).requires_grad_(), meta(8, 131072, 128).requires_grad_()
    ops.attention(q, cache, cache, paging).backward(q.detach())
    q, keys = (
        meta(8192, 128, 576).requires_grad_(),
        ops.Keys(meta(1, 131072, 576), paging, picks=meta(8192, 2048, dtype=torch.int32)),
    )
    ops.token_sparse_attention(q[..., :512], [keys], 0.1, q_rope=q[..., 512:]).sum().backward()
    ops.route(meta(4, 7168), meta(256, 7168), None, ops.Routing(8, "sigmoid", groups=8, top_groups=4))

    x, gate = meta(300, 4096), ops.Gate()
    for tiles in matmul.TILINGS:
        matmul.product(x[:, None], meta(1, 4096, 4096), None, None, True, None, None, False, None, tiles)
        matmul.product(x[:, None], meta(1, 4096, 4096), meta(4096), gate, False, None, None, False, None, tiles)
    for tiles in moe.TILINGS.values():
        pairs = moe.plan(meta(300, 6, dtype=torch.int32), 64, False, tiles)
        gated = multiply_pairs(x, pairs, [meta(64, 4096, 4096)], None, None, True, False, None, gate)
        multiply_pairs(gated, pairs, [meta(64, 4096, 2048)], None, None, False, False)

    for blocks, inputs in map(KINDS.get, ["fp8-w8a8", "mxfp4-w4a8", "mxfp4", "mxfp8-w8a8", "int4"]):
        weight = ops.Quantized.zeros((4096, 4096), blocks, torch.bfloat16, "meta", inputs)
        ops.linear(meta(8192, 4096).requires_grad_(), weight).backward(meta(8192, 4096))
        ops.experts(
            x[:1],
            meta(1, 6, dtype=torch.int32),
            meta(1, 6, dtype=torch.float32),
            weight[None],
            ops.Quantized.zeros((1, 4096, 2048), blocks, torch.bfloat16, "meta", inputs),
            gate,
        )
    weight.dequantize()
    ops.ExactSum.zeros([128], "meta").add(meta(8192, 128, dtype=torch.float32))
    trellis = ops.Trellis.zeros((1, 4096, 4096), 4, "mul1", torch.bfloat16, "meta")
    for rows, transposed in (700, True), (700, False), (1, False):
        trellis.product(meta(rows, 1, 4096), None, False, None, None, transposed)
    trellis_wide.multiply(meta(8192, 4096, dtype=torch.float16), trellis, 32, 1.0, False)
    prepared = ops.TrellisExperts.prepare(*random_experts(2, 512, 128, True), device="meta")
    ops.trellis_experts(meta(1, 512), meta(1, 2, dtype=torch.int32), meta(1, 2, dtype=torch.float32), prepared)

    logits, floats, ints = (
        meta(4, 200064, dtype=torch.float32),
        meta(4, dtype=torch.float32),
        meta(4, dtype=torch.int32),
    )
    ops.topk(logits, 20)
    ops.topk(meta(4096, 131072, dtype=torch.float32), 2048, meta(4096, dtype=torch.int32))
    ops.logprobs(logits, ints[:, None], floats)
    ops.sample(logits, floats, ints.long(), ints, ops.Filters(ints, floats, floats))


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("samebits.ops.kernels.")]
    functions = {
        value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)
    }
    return {function for function in functions if "    begin()" in function.src}


@pytest.mark.parametrize("chip", ["sm_90", "sm_100", "sm_120", "gfx942", "gfx950"])
def test_every_kernel_compiles_and_fits_in_shared_memory(chip, tmp_path, monkeypatch):
    from tests.chips import AbsentChip

    absent = AbsentChip(chip)
    if chip != "sm_90":
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", absent.has_enough)
    triton.runtime.driver.set_active(absent)
    try:
        launch_everything()
    finally:
        triton.runtime.driver.set_active(None)
    # Equality also shows that every kernel waits for the one before it.
    assert set(absent.launched) == {each for each in all_kernels() if chip == "sm_90" or not each.is_gluon()}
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
