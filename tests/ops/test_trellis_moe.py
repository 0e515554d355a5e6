import pytest
import torch
from safetensors.torch import load_file

from samebits import ops
from samebits.ops.trellis_codes import compact_table
from tests.helpers import assert_near, assert_same_bits, assert_same_bits_in_any_batch
from tests.ops.test_trellis import had, plain_inner, random_bits, vectors  # noqa: F401


def random_experts(count, hidden, width, coupled, bits=2):
    """The arguments of `TrellisExperts.prepare`."""
    shapes = (hidden, width), (hidden, width), (width, hidden)
    return (
        [random_bits(count, k // 16, n // 16, 16 * bits) for k, n in shapes],
        torch.randn(count, 3, width).half(),
        [(torch.randn(count, hidden) * hidden**-0.5).half() for _ in range(2 - coupled)],
        (torch.randn(count, hidden) * width**-0.5).half(),
        ops.coupling_signs(torch.arange(1, count + 1) % 8, range(width), width) if coupled else None,
    )


def formula(x, ids, weights, trellises, rotations, suh, svh, signs, situ, codebook="lut_e4m3"):
    def weave(g, u):
        return torch.stack([g.unflatten(-1, (-1, 32)), u.unflatten(-1, (-1, 32))], -2).flatten(-3)

    def act(g, u):
        if situ is None:
            return g * g.sigmoid() * u
        return situ.beta * (g / situ.beta).tanh() * g.sigmoid() * situ.linear_beta * (u / situ.linear_beta).tanh()

    x, total = x.double() if signs is None else had(x, 512), 0
    for e, (rg, ru, rd) in enumerate(rotations):
        gate, up, down = (plain_inner(each[e], codebook).double() for each in trellises)
        g, u = had(x * suh[0][e]) @ gate, had(x * suh[-1][e]) @ up
        if signs is None:
            h = act(had(g) * rg, had(u) * ru)
        else:
            pre, post = signs[e].split(2 * len(rd))
            z = had(had(weave(g, u)) * weave(rg, ru)) * pre
            h = had(act(z[:, ::2], z[:, 1::2]) * post)
        total = total + had(had(h * rd) @ down) * svh[e] * (weights * (ids == e)).sum(1, keepdim=True)
    return total if signs is None else had(total, 512)


def routed(rows, count, slots=2):
    """Some slots are dead."""
    ids = torch.rand(rows, count + 1).argsort(1)[:, :slots].int() - 1
    return ids, torch.rand(rows, slots)


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "coupled", "situ", "codebook"),
    [
        (3, 512, 128, True, ops.Situ(), "lut_e4m3"),
        (19, 128, 384, False, None, "lut_e4m3"),
        (2, 128, 128, False, ops.Situ(2, 3), "mcg"),
    ],
)
def test_experts_match_float64(body, rows, hidden, width, coupled, situ, codebook):
    tensors, x, (ids, weights) = random_experts(2, hidden, width, coupled), body.randn(rows, hidden), routed(rows, 2)
    prepared = ops.TrellisExperts.prepare(*tensors, codebook=codebook, dtype=body.dtype, device=body.device)
    exact = formula(x.cpu(), ids, weights, *tensors, situ, codebook)
    ids[0], exact[0], x[0], weights[0] = -1, 0, torch.nan, torch.nan
    got = ops.trellis_experts(x, ids.to(body.device), weights.to(body.device), prepared, situ)
    assert_near(got.cpu(), exact, body.tolerance)


def test_the_compact_table_matches_the_full_one(body):
    tensors, x = random_experts(1, 128, 128, False), body.randn(3, 128)
    routes, results = (body.tensor([[0]] * 3, torch.int32), body.tensor([[1]] * 3)), []
    for table in "compact", "full":
        prepared = ops.TrellisExperts.prepare(*tensors, table=table, dtype=body.dtype, device=body.device)
        assert prepared.table == table
        results.append(ops.trellis_experts(x, *routes, prepared))
    assert_same_bits(*results)


@pytest.mark.parametrize("coupled", [True, False])
def test_b12xs_own_outputs(vectors, device, coupled):  # noqa: F811
    given, ones = load_file(vectors / "b12x_k2_lut_e4m3_moe.safetensors"), torch.ones(512)
    signs = ops.coupling_signs(given["sign_pattern"], range(384, 640), 3072)
    assert torch.equal(signs, torch.cat([given["pre_signs"], given["post_signs"]], 1).to(signs.dtype))
    assert torch.equal(given["value_table"], compact_table())
    dtype, tolerance = (torch.float32, 2e-6) if device == "cpu" else (torch.float16, 1e-3)
    prepared = ops.TrellisExperts.prepare(
        [given[f"trellis_{name}"] for name in ("gate", "up", "down")],
        *(given["rotations"], [ones] * (2 - coupled), ones, signs if coupled else None),
        dtype=dtype,
        device=device,
    )
    corner = prepared.gate_up[0].inner()[:128, :128].T.cpu()
    assert_same_bits(corner.to(torch.float8_e4m3fn).view(torch.uint8), given["inner_gate0_corner"])
    # The vectors start after the first transforms and end before the last ones, which are their own inverses.
    outer = (lambda rows: had(rows, 512)) if coupled else (lambda rows: rows)
    inputs = outer(had(given["a"])).to(dtype), given["topk_ids"].int(), given["topk_weights"].float()
    y = ops.trellis_experts(*(each.to(device) for each in inputs), prepared, ops.Situ())
    assert_near(had(outer(y.cpu())), given["d_coupled" if coupled else "d_plain"].double(), tolerance)


def test_a_row_keeps_its_bits_in_any_batch(body):
    rows, sizes = (300, (1, 16, 17, 64)) if body.device == "cuda" else (40, (1, 17))
    prepared = ops.TrellisExperts.prepare(*random_experts(3, 2048, 128, True), dtype=body.dtype, device=body.device)
    assert_same_bits_in_any_batch(
        lambda *inputs: ops.trellis_experts(*inputs, prepared, ops.Situ()),
        *(body.randn(rows, 2048), *(each.to(body.device) for each in routed(rows, 3))),
        sizes=sizes,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 40])
def test_a_graph_replays_with_other_rows_and_routes_and_allocates_nothing(rows):
    tensors = random_experts(12, 2048, 128, True)
    full, compact = (ops.TrellisExperts.prepare(*tensors, table=table, device="cuda") for table in ("full", "compact"))
    x, (ids, weights) = torch.randn(rows, 2048).bfloat16().cuda(), (each.cuda() for each in routed(rows, 12))
    ops.trellis_experts(x, ids, weights, full, ops.Situ())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.trellis_experts(x, ids, weights, full, ops.Situ())
    for live in rows, 1, 7:
        x.normal_()[live:] = torch.nan
        ids.copy_(routed(rows, 12)[0])[live:] = -1
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        graph.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        assert_same_bits(y[:live], ops.trellis_experts(x[:live], ids[:live], weights[:live], compact, ops.Situ()))
        assert not y[live:].any()


def test_what_cannot_be_done_is_refused():
    tensors = random_experts(1, 128, 128, False, 3)
    with pytest.raises(ValueError, match="auto, compact or full"):
        ops.TrellisExperts.prepare(*tensors, table="fast")
    with pytest.raises(ValueError, match="no full table"):
        ops.TrellisExperts.prepare(*tensors, codebook="mcg", table="full")
    with pytest.raises(ValueError, match="multiple of 512"):
        ops.TrellisExperts.prepare(*random_experts(1, 128, 128, True))
    x = torch.randn(1, 128, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(ValueError, match="no backward"):
        ops.trellis_experts(x, *routed(1, 1), ops.TrellisExperts.prepare(*tensors))


def test_a_chip_with_little_shared_memory_has_no_full_table():
    driver = pytest.importorskip("triton").runtime.driver
    from tests.chips import AbsentChip

    tensors = random_experts(1, 128, 128, False)
    driver.set_active(AbsentChip("gfx942"))
    try:
        assert ops.TrellisExperts.prepare(*tensors, device="meta").table == "compact"
        with pytest.raises(ValueError, match="shared memory"):
            ops.TrellisExperts.prepare(*tensors, table="full", device="meta")
    finally:
        driver.set_active(None)
