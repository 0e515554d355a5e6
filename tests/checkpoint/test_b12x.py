import hashlib
import json

import pytest
import torch
from safetensors.torch import save_file

from samebits import ops
from samebits.checkpoint.b12x import MANIFEST, Container
from samebits.checkpoint.files import CheckpointError
from tests.helpers import assert_near
from tests.ops.test_trellis_moe import formula, random_experts, routed

FILE = "exl3-layer-00003.safetensors"


def write(folder, coupled=True, fields=(), tensors=()):
    """Two experts of 512 x 512, as layer 3. Returns `random_experts` with both of the `suh`."""
    (gate, up, down), rotations, suh, svh, _ = made = random_experts(2, 512, 512, False)
    codes = torch.zeros(16, 3 * 5000, dtype=torch.int16)
    for slot in range(16):
        planes = [
            plane
            for e in range(2)
            for matrix in (gate[e].transpose(0, 1), up[e].transpose(0, 1), down[e])
            for plane in matrix[2 * slot : 2 * slot + 2]
        ]
        codes[slot, : 12 * 32 * 32] = torch.stack(planes).flatten()
    stored = {
        "codes": codes.view(torch.uint8),
        "rotations": torch.stack(rotations.split(32, 2)),
        **{"gate_suh": suh[0], "up_suh": suh[1], "down_svh": svh},
        "sign_pattern": torch.tensor([0, 5], dtype=torch.uint8) if coupled else None,
        **dict(tensors),
    }
    save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, folder / FILE)
    sizes = {"num_experts": 2, "hidden_size": 512, "intermediate_size": 512, "slot_channels": 32, "num_slots": 16}
    manifest = {
        **{"kind": "exl3-manifest", "schema": "exl3-v1", "codebook": "lut_e4m3"},
        "geometry": {**sizes, "moe_layer_indices": [3]},
        "rates": {"structure": "uniform", "bits": 2},
        "hadamard": {"intermediate_hadamard": coupled, "per_expert_input_rotations": True},
        "layout": {"row_alignment": 10000, "extent_alignment_slots": 4},
        "layers": {"3": {"file": FILE, "sha256": hashlib.sha256((folder / FILE).read_bytes()).hexdigest()}},
    }
    manifest["hadamard"] |= {"pre_block": 512, "post_block": 128} if coupled else {}
    for name, value in dict(fields).items():
        *path, last = name.split(".")
        owner = manifest
        for key in path:
            owner = owner[key]
        owner[last] = value
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return made


@pytest.mark.parametrize(
    ("coupled", "extents"), [(False, [None]), (True, [range(4), range(4, 8), range(8, 16)])], ids=["plain", "coupled"]
)
def test_the_extents_add_up_to_the_layer(tmp_path, coupled, extents):
    (gate, up, down), rotations, suh, svh, _ = made = write(tmp_path, coupled)
    x, routes, container = torch.randn(5, 512), routed(5, 2), Container(tmp_path)
    got = sum(ops.trellis_experts(x, *routes, container.layer(3, each, dtype=torch.float32)) for each in extents)
    exact = formula(x, *routes, *made, None) * (not coupled)
    pre, post = ops.coupling_signs(torch.tensor([0, 5]), range(512), 512).split(1024, 1)
    for half in range(2 * coupled):
        trellises = gate.chunk(2, 2)[half], up.chunk(2, 2)[half], down.chunk(2, 1)[half]
        signs = torch.cat([pre.chunk(2, 1)[half], post.chunk(2, 1)[half]], 1)
        exact += formula(x, *routes, trellises, rotations.chunk(2, 2)[half], [suh[half]], svh, signs, None)
    assert_near(got, exact, 2e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("schema", "exl3-v2"),
        ("codebook", "lut_fp16"),
        ("codebook_seed", 7),
        ("rates.structure", "per_expert_pair"),
        ("rates.bits", 5),
        ("hadamard.pre_block", 256),
        ("geometry.hidden_size", 640),
        ("geometry.num_experts", "2"),
        ("geometry.intermediate_size", 256),
        ("layout.extent_barriers", [-1]),
        ("layers.3.file", "../other.safetensors"),
    ],
)
def test_a_manifest_is_refused_by_its_field(tmp_path, name, value):
    write(tmp_path, fields={name: value})
    with pytest.raises(CheckpointError, match=f"needs {name} to be"):
        Container(tmp_path).layer(3, range(4))


@pytest.mark.parametrize(
    ("layer", "slots", "tensors", "message"),
    [
        (2, range(4), {}, "no experts"),
        (3, None, {}, "barrier at slot 8"),
        (3, range(8, 16), {}, "barrier at slot 12"),
        (3, range(2, 6), {}, "multiples of 4"),
        (3, range(16, 20), {}, "among the 16"),
        (3, range(4), {"up_suh": None}, "lacks up_suh"),
        (3, range(4), {"down_svh": torch.ones(512).half()}, r"down_svh in .* must be F16 \[2, 512\]"),
        (3, range(4), {"sign_pattern": torch.tensor([0, 8]).byte()}, "from 0 to 7"),
    ],
)
def test_wrong_extents_and_tensors_are_refused(tmp_path, layer, slots, tensors, message):
    write(tmp_path, fields={"layout.extent_barriers": [12]}, tensors=tensors)
    with pytest.raises(CheckpointError, match=message):
        Container(tmp_path).layer(layer, slots)


def test_missing_and_damaged_files_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=MANIFEST):
        Container(tmp_path)
    write(tmp_path)
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="sha256"):
        Container(tmp_path).layer(3, range(4))
    with pytest.raises(CheckpointError, match="truncated"):
        Container(tmp_path).layer(3, range(4), verify=False)
    (tmp_path / FILE).unlink()
    with pytest.raises(CheckpointError, match="missing"):
        Container(tmp_path).layer(3, range(4))
