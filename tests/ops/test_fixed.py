"""The products of the references, on operands whose result is all rounding error, and so shows the order of its sum."""

import functools
import gc
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

from samebits import ops
from samebits.ops import decoded, fixed, onednn, products, serial, shortcuts
from samebits.ops.formats import decode
from samebits.ops.scaled import MXFP4, MXFP8, quantize
from tests.helpers import assert_near, assert_same_bits, threads

OFTEN = shortcuts.PATIENCE + onednn.PATIENCE + 2  # enough for a trial, and then for a packed copy
packs = pytest.mark.skipif(not onednn.DTYPES, reason="needs oneDNN on x86")


def cancelling(rows, outputs, depth, dtype, by_rows=True):
    return shortcuts.cancelling(rows, outputs, depth, dtype, by_rows, torch.Generator().manual_seed(7))


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "depth"), [(24, 48), (72, 4096), pytest.param(2100, 1536, marks=pytest.mark.slow)])
def test_a_product_has_the_same_bits_before_and_after_a_shortcut_at_any_thread_count(outputs, depth, dtype, by_rows):
    x, weight = cancelling(40, outputs, depth, dtype, by_rows)
    with threads(1):
        wide = torch.float32 if decoded._lacking(dtype) else dtype
        whole = products.tiled_matmul(x.to(wide), weight.contiguous().to(wide)).to(dtype)
    assert whole.count_nonzero() > whole.numel() // 2
    for count, rows in (1, 1), (2, 5), (3, 40), (6, 1):
        with threads(count):
            for _ in range(OFTEN):
                assert_same_bits(fixed.matmul(x[-rows:], weight), whole[-rows:])
            assert_same_bits(fixed.matmul(x, weight[7:20]), whole[:, 7:20])


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(3, 128, 64), (1, 24, 640), (192, 256, 64)])
def test_batched_products_have_the_bits_of_each_alone(rows, outputs, depth, by_rows):
    x, weights = torch.randn(7, rows, depth), torch.randn(7, outputs, depth)
    alone = torch.stack(list(map(products.tiled_matmul, x, weights)))
    weights = weights if by_rows else weights.mT.contiguous().mT
    for count, some in (1, 7), (3, 2), (2, 1):
        with threads(count):
            for _ in range(OFTEN):
                assert_same_bits(fixed.bmm(x[:some], weights[:some]), alone[:some])


def test_a_widened_product_of_many_rows_and_outputs_is_right():
    x, weight = torch.randn(600, 32), torch.randn(4200, 32).bfloat16()
    assert_near(fixed.matmul(x, weight), x.double() @ weight.double().T, 1e-5)


def chain(order, cut, x, weight):
    """Sums in this order, in two parts."""
    terms = (x.float()[:, None] * weight.float())[..., order].unbind(2)
    return (sum(terms[:cut]) + sum(terms[cut:])).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_trial_sees_small_changes_in_the_order_of_a_sum(dtype):
    order, draw = list(range(256)), functools.partial(shortcuts.cancelling, 1, 64, 256, dtype, True)
    agrees = functools.partial(shortcuts.agree, functools.partial(chain, order, 256), draw=draw)
    assert agrees(functools.partial(chain, order, 256))
    assert not agrees(functools.partial(chain, order, 128))
    assert not agrees(functools.partial(chain, order, 248))
    assert not agrees(functools.partial(chain, [k ^ 1 for k in order], 256))


def test_a_library_whose_sums_follow_the_rows_and_the_threads_changes_no_bit(monkeypatch):
    def fickle(x, weight):
        cut = len(x) + torch.get_num_threads()
        return F.linear(x[:, :cut], weight[:, :cut]) + F.linear(x[:, cut:], weight[:, cut:])

    monkeypatch.setattr(products, "_library", fickle)
    x, weight = cancelling(40, 67, 131, torch.float32)  # a shape of its own, as verdicts are kept
    whole = fixed.matmul(x, weight)
    for count, rows in (1, 1), (3, 16), (2, 40):
        with threads(count):
            for _ in range(OFTEN):
                assert_same_bits(fixed.matmul(x[:rows], weight), whole[:rows])


def test_a_trial_runs_once_for_each_shape_and_thread_count_and_draws_nothing_from_the_callers_generator():
    seen, state = [], torch.get_rng_state()

    @shortcuts.tried
    def height(rows):
        seen.append((rows, torch.get_num_threads()))
        return rows * shortcuts.agree(
            F.linear, F.linear, functools.partial(shortcuts.cancelling, 2, 2, 8, torch.float32, True)
        )

    for rows, count in (4, 1), (8, 1), (4, 2):
        with threads(count):
            assert [height(rows) for _ in range(OFTEN)] == [None] * shortcuts.PATIENCE + [rows] * (
                OFTEN - shortcuts.PATIENCE
            )
    assert seen == [(4, 1), (8, 1), (4, 2)]
    assert torch.equal(torch.get_rng_state(), state)


@packs
def test_a_packed_copy_follows_changes_to_its_weight_and_goes_with_it():
    x, weight = torch.randn(2, 512), torch.randn(2, 512, 512).bfloat16()
    gc.collect()
    before = len(onednn._sizes)
    for _ in range(2):
        for _ in range(OFTEN):
            with torch.inference_mode():
                assert_same_bits(fixed.matmul(x, weight[1]), products.tiled_matmul(x, weight[1].float()))
        assert len(onednn._sizes) == before + 1
        weight[1].neg_()
    del weight
    assert len(onednn._sizes) == before


@packs
@pytest.mark.parametrize("blocks", [MXFP8, MXFP4], ids=lambda x: x.codes)
def test_a_decoded_copy_keeps_the_bits_and_follows_codes_and_scales(blocks, monkeypatch):
    monkeypatch.setattr(decoded, "_DECODED", 128 * 64)
    monkeypatch.setattr(decoded, "_COPIED_ROWS", 256)
    x = torch.randn(3, 64).bfloat16()
    weight = ops.Quantized.of(*quantize(torch.randn(400, 64), blocks), blocks, x.dtype)
    gc.collect()
    before = len(onednn._sizes)
    for change in lambda: None, lambda: weight.scales.add_(1), lambda: weight.codes.bitwise_xor_(0x80):
        change()
        wanted = ops.linear(x, weight.dequantize())
        for _ in range(OFTEN):
            assert_same_bits(ops.linear(x, weight), wanted)
        assert len(onednn._sizes) == before + 2


def test_many_fp8_codes_decode_as_few_do():
    codes = torch.arange(256, dtype=torch.uint8)
    few, many = decode(codes, "e4m3"), decode(codes.repeat(64, 1).T, "e4m3")[:, -1]
    assert many.isnan().tolist() == few.isnan().tolist()
    assert_same_bits(many.nan_to_num(), few.nan_to_num())


@packs
def test_packed_copies_stay_within_their_room(monkeypatch):
    weights = torch.randn(3, 64, 64)
    gc.collect()
    monkeypatch.setattr(onednn, "KEPT_BYTES", sum(onednn._sizes.values()) + 2 * weights[0].nbytes)
    for _ in range(OFTEN):
        copies = [onednn.kept([weight], None, weight.nbytes, weight.clone) for weight in weights]
    assert [copy is not None for copy in copies] == [True, True, False]


def test_each_call_gets_one_thread_and_other_threads_keep_theirs():
    with threads(5):
        assert serial.each(lambda i: (i, torch.get_num_threads()), [[i] for i in range(9)]) == [
            (i, 1) for i in range(9)
        ]
        with pytest.raises(ZeroDivisionError):
            serial.each(divmod, [(1, 1), (1, 0)])
        counts = [torch.get_num_threads()]
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
    assert counts == [5, 5]


@pytest.mark.slow
@packs
@pytest.mark.parametrize(("library", "own"), [("AVX512_CORE", None), ("AVX2", "avx2"), ("SSE41", "default")])
def test_all_this_holds_with_older_instruction_sets(library, own, pytestconfig):
    """Without bf16 instructions, oneDNN's AVX-512 product gives other bits at 3, 5 or 6 threads."""
    limits = {"ONEDNN_MAX_CPU_ISA": library} | ({"ATEN_CPU_CAPABILITY": own} if own else {})
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    done = subprocess.run(command, env=os.environ | limits, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
