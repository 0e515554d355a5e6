import functools
import hashlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from samebits import ops
from samebits.ops import backend
from samebits.ops.lora import Factors
from samebits.ops.trellis import padded
from samebits.ops.trellis_codes import RATES, compact_table, full_table, states, values
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_lora import SMOOTH, assert_gradients_match, bank, factors
from tests.ops.test_matmul import gated
from tests.ops.test_moe import mixture

HASHES = {
    ("3inst", 2): "ad88de2dcff5bb05fff2faec37cceceb43aa1c2e8203f9d81a6fbd6dd3393eea",
    ("mcg", 2): "95383563929baa9d1ae5de0be22490284382673620bdd85929feea7bdbef04a9",
    ("mul1", 2): "bc48d02cb1c14939dc47b90f870dd689d63e3b1ab69a157e65538db68677a6c8",
    ("lut_e4m3", 2): "62027916386245a84c86156a0a08b6cf07e41548871af0e56fb40780558f6293",
    ("lut_e4m3", 3): "afe7b3633e7d243b00b379b18ec4dca573722b3727cafef47fcb6470d7e7e6c9",
    ("lut_e4m3", 4): "5a9620f0c4d8f0a60d0b6fbea921dcecbd193e6febf31043aaa6403c20389c2f",
}


@pytest.fixture(scope="session")
def vectors(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared/vectors/exl3"
    if not folder.is_dir():
        pytest.skip("the outside vectors are not here")
    return folder


def random_bits(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def ring_states(trellis):
    """`[tiles along K, tiles along N, 256]`, read from the rings a bit at a time."""
    bits = (trellis.view(torch.int32)[..., None] >> torch.arange(31, -1, -1) & 1).flatten(-2)
    ends = torch.arange(1, 257) * bits.shape[-1] // 256
    return sum(bits[..., (ends - 1 - bit) % bits.shape[-1]] << bit for bit in range(16))


def plain_inner(trellis, codebook):
    """`[K, N]`, as the format lays it out."""
    i = [torch.arange(256) >> bit & 1 for bit in range(8)]
    places = (i[0] + 2 * i[3] + 4 * i[4] + 8 * i[1]) * 16 + i[5] + 2 * i[6] + 4 * i[7] + 8 * i[2]
    tiles = values(codebook, trellis.shape[2] / 16)[ring_states(trellis)][..., places.argsort()]
    return tiles.unflatten(2, (16, 16)).transpose(1, 2).flatten(2).flatten(0, 1)


def had(x, size=128):
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (size.bit_length() - 1))
    return (x.double().unflatten(-1, (-1, size)) @ matrix.double() / size**0.5).flatten(-2)


def random_weight(body, parts, depth, bits=2, codebook="mul1", count=1, oracle=True):
    """A stack, and what it stands for in float64."""
    stack = ops.Trellis.zeros((count, sum(parts), depth), bits, codebook, body.dtype, body.device, parts)
    rows = []
    for matrix in range(count):
        for part, size in enumerate(parts):
            trellis = random_bits(padded(depth) // 16, padded(size) // 16, int(16 * bits))
            suh, svh = (torch.randn(padded(depth)) * depth**-0.5).half(), torch.randn(padded(size)).half()
            stack[matrix].fill(trellis, suh, svh, part)
            if oracle:
                rows.append((had((had(plain_inner(trellis, codebook)) * svh).T) * suh)[:size, :depth])
    return stack, torch.cat(rows).view(stack.shape).to(body.device) if oracle else None


def decoded(matrix):
    """`inner`, but where there are kernels, as they decode it for a product."""
    if not backend.runs_kernels(matrix.codes.device):
        return matrix.inner()
    from samebits.ops.kernels.trellis_inner import multiply
    from samebits.ops.kernels.trellis_rows import Routes

    identity = torch.eye(128, dtype=torch.float16, device=matrix.codes.device)
    rows = identity.view(128, 2, 4, 8, 2).transpose(2, 3).reshape(128, 128)
    blocks = [
        multiply(rows, replace(matrix, codes=codes.contiguous())[None], Routes(128), False)
        for codes in matrix.codes.split(1, 1)
    ]
    return torch.cat([terms[0] * (128 * factor) for terms, factor in blocks]).T.cpu()


def with_every_state(codebook, bits, device):
    """Each ring is 16-bit numbers in a row, and the states that end where they do are those numbers."""
    length = int(16 * bits)
    trellis = torch.arange(65536).repeat(2)[: -(-1024 // length) * 64 * length].short().view(8, -1, length)
    matrix = ops.Trellis.zeros((trellis.shape[1] * 16, 128), bits, codebook, torch.float16, device)
    matrix.fill(trellis, torch.ones(128), torch.ones(len(matrix)))
    assert len(states(matrix.codes).unique()) == 65536
    return matrix


def test_codebooks_have_their_authors_hashes():
    def digest(table):
        return hashlib.sha256(table.numpy().tobytes()).hexdigest()

    assert digest(compact_table()) == "cca11fe5744c9c93a34f4217f342fbc0f74ecc8a007c076582424a505fc9da5e"
    for (codebook, bits), expected in HASHES.items():
        assert digest(full_table(bits) if codebook == "lut_e4m3" else values(codebook, bits)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("codebook", "bits", "full"),
    [("3inst", 8, 0), ("mcg", 8, 0), ("mul1", 8, 0), ("lut_e4m3", 2, 0), ("lut_e4m3", 2, 1), ("lut_e4m3", 4, 0)],
)
def test_kernels_decode_every_state(codebook, bits, full):
    matrix = with_every_state(codebook, bits, "cuda")
    matrix = replace(matrix, table=full_table(bits).cuda()) if full else matrix
    assert torch.equal(decoded(matrix), matrix.inner().cpu())


@pytest.mark.parametrize(
    ("codebook", "bits"), [*(("mul1", bits) for bits in RATES["mul1"]), ("3inst", 3), ("mcg", 4), ("lut_e4m3", 3)]
)
def test_every_rate_matches_rings_read_bit_by_bit(body, codebook, bits):
    trellis = random_bits(8, 8, int(16 * bits))
    matrix = ops.Trellis.zeros((128, 128), bits, codebook, body.dtype, body.device)
    matrix.fill(trellis, torch.ones(128), torch.ones(128))
    assert torch.equal(decoded(matrix), plain_inner(trellis, codebook).T)


def test_exllamav3s_own_outputs(vectors, device):
    files = sorted(vectors.glob("k*.safetensors"))
    assert len(files) == 10
    for file in files:
        given = load_file(file, device)
        weight = ops.Trellis.of(given, torch.float16)
        assert_same_bits(weight.inner().T, given["inner"])
        assert torch.equal(decoded(weight).T, given["inner"].cpu())
        exact = given["x"].double() @ weight.dequantize(torch.float64).T
        for y in ops.linear(given["x"], weight, fp32=True), given["y"], given.get("y_fused", exact):
            assert_near(y, exact, 5e-4)
        if "weight" in given:
            assert_near(given["weight"].T, weight.dequantize(torch.float64), 1e-3)
        if "states" in given:
            assert torch.equal(ring_states(given["trellis"].cpu()).short(), given["states"].cpu())


@pytest.mark.parametrize(("rows", "parts", "depth"), [(5, (104, 136, 40), 200), (70, (64,), 1536)])
def test_linear_and_its_gradients_match_float64(body, rows, parts, depth):
    stack, exact = random_weight(body, parts, depth, 2.5)
    assert_near(stack.dequantize(torch.float32), exact, 1e-6)
    assert_gradients_match(
        body,
        lambda x, bias, a, b: ops.linear(x, stack[0], bias, fp32=rows == 5, lora=ops.Lora.of(a, b, rows)),
        lambda x, bias, a, b: x @ (exact[0] + b @ a).T + bias,
        *(body.randn(rows, depth), body.randn(sum(parts)), *factors(body, exact[0], 20)),
    )


@pytest.mark.parametrize(
    ("parts", "depth", "transposed"), [((104, 136), 128, False), ((104, 136), 128, True), ((64,), 1664, False)]
)
def test_the_kernels_ways_of_multiplying_match(body, monkeypatch, parts, depth, transposed):
    """Decoded in place, with the segments in one program or in several, or decoded into scratch."""
    if not backend.runs_kernels(torch.device(body.device)):
        pytest.skip("the reference has one way")
    from samebits.ops.kernels import trellis_inner, trellis_wide

    stack, _ = random_weight(body, parts, depth, oracle=False)
    x, results = body.randn(20, 1, stack.shape[2 - transposed]), []
    for split, wide in [(False, False), (False, True), (True, False)][: 2 + (depth > 128)]:
        monkeypatch.setattr(trellis_inner, "splits", lambda *_, split=split: split)
        monkeypatch.setattr(trellis_wide, "suits", lambda *_, wide=wide: wide)
        results.append(stack.product(x, None, True, None, None, transposed))
        if body.interpreted:
            assert_near(results[-1], results[0].double(), 1e-4)
        else:
            assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("rows", [2, 20])
def test_experts_of_two_rates_and_their_gradients_match_float64(body, rows):
    (x, ids, weights), _ = mixture(body, rows, 4, 80, 48)
    firsts = [random_weight(body, (48, 48), 80, *how) for how in [(2, "mul1", 3), (3, "mcg", 1)]]
    gate_up, (down, last) = torch.cat([exact for _, exact in firsts]), random_weight(body, (80,), 48, count=4)
    stacks = [stack for stack, _ in firsts]

    def ours(x, weights, *low):
        lora = ops.Lora.of(*low[:2], rows), ops.Lora.of(*low[2:], rows)
        return ops.experts(x, ids, weights, stacks, down, SMOOTH, lora=lora)

    def formula(x, weights, a, b, c, d):
        inner = gated(torch.einsum("rsnk,rk->rsn", (gate_up + b @ a)[ids], x), SMOOTH)
        return torch.einsum("rshn,rsn,rs->rh", (last + d @ c)[ids], inner, weights)

    low = *factors(body, gate_up, 20), *factors(body, last, 4)
    if rows == 2:
        exact = formula(
            x.double(), weights.double(), *(each.double() for each in low[:2]), *[0 * t.double() for t in low[2:]]
        )
        got = ops.experts(x, ids, weights, stacks, down, SMOOTH, lora=(ops.Lora.of(*low[:2], rows), None))
        assert_near(got, exact, 2 * body.tolerance)
    else:
        assert_gradients_match(body, ours, formula, x, weights, *low)


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_of_any_size_keep_their_accuracy(body, transposed):
    stack, exact = random_weight(body, (256,), 256)
    x = body.randn(4, 1, 256) * body.tensor([1e-12, 1, 1e12, 0], body.dtype)[:, None, None]
    y = stack.product(x, None, True, None, None, transposed)[:, 0]
    for row in range(3):
        assert_near(y[row], x[row, 0].double() @ (exact[0] if transposed else exact[0].T), min(body.tolerance, 5e-4))
    assert not y[3].any()


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_row_and_its_gradient_keep_their_bits_in_any_batch(body, kind):
    """K is long enough to be cut into segments, and a GPU gets enough rows for every way of multiplying."""
    count, (rows, sizes) = 5 if kind == "experts" else 1, (40, (1, 17))
    if body.device == "cuda":
        rows, sizes = 1100, (1, 3, 16, 17, 64, 255)
    (x, ids, weights), _ = mixture(body, rows, 5, 2176, 8)
    gate_up, _ = random_weight(body, (72, 72), 2176, count=count, oracle=False)
    down, _ = random_weight(body, (2176,), 72, count=count, oracle=False)
    by_slot = {1: Factors.padded(*factors(body, gate_up, 16))}

    def op(x, ids, weights, slots):
        if kind == "experts":
            return ops.experts(x, ids, weights, gate_up, down, SMOOTH, lora=(bank(by_slot, slots), None))
        return ops.linear(ops.linear(x, gate_up[0], gate=SMOOTH, lora=bank(by_slot, slots)), down[0])

    def with_gradient(x, upstream, *rest):
        y = op(leaf := x.detach().requires_grad_(), *rest)
        assert_same_bits(y.detach(), op(x, *rest))
        return torch.cat([y.detach(), *torch.autograd.grad(y, leaf, upstream)], 1)

    slots = torch.randint(2, (rows,), dtype=torch.int32, device=body.device)
    assert_same_bits_in_any_batch(with_gradient, x, body.randn(rows, 2176), ids, weights, slots, sizes=sizes)


def test_old_signs_and_slices_of_rows():
    given = {"trellis": random_bits(8, 24, 48), "su": random_bits(8), "sv": torch.full((24,), -32766).short()}
    weight = ops.Trellis.of(given, torch.float32, (300, 100))
    assert weight.svh[:16].tolist() == [1, -1, *[1] * 13, -1]
    assert torch.equal(weight[128:].dequantize(), weight.dequantize()[128:])
    with pytest.raises(ValueError, match="cut a block"):
        weight[64:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mul1": torch.tensor(1)}, "marker must be"),
        ({"mul1": torch.tensor(1), "mcg": torch.tensor(1)}, "both"),
        ({"trellis": torch.zeros(8, 8, 40, dtype=torch.int16)}, "no rate of 2.5"),
        ({"trellis": torch.zeros(4, 8, 32, dtype=torch.int16)}, "trellis must be"),
        ({"svh": torch.ones(64)}, "svh must be"),
        ({"suh": None}, "an EXL3 layer has"),
    ],
)
def test_tensors_that_are_no_layer_are_refused(change, message):
    given = {"trellis": random_bits(8, 8, 32), "suh": torch.ones(128), "svh": torch.ones(128)}
    with pytest.raises(ValueError, match=message):
        ops.Trellis.of(given | change, torch.float32)
