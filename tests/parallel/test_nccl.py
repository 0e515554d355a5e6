"""The code for NCCL, graphs included, with one rank in every group."""

import pytest
import torch
import torch.distributed as dist

from samebits import Engine, Sampling
from samebits.parallel import Group, Mesh
from samebits.parallel.pipe import Parcel, Pipe
from tests.helpers import assert_same_rollouts
from tests.parallel.launch import on_ranks
from tests.parallel.test_promise import LENGTHS, SPARSE
from tests.parallel.work import load, sampled, trained
from tests.train.helpers import assert_same_tensors


def through(backend, device, name, folder):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("gloo")
    host = Group(handle=dist.group.WORLD, on_host=True)
    wire = Group(handle=dist.new_group(backend=backend), on_host=backend == "gloo")

    def mesh(axis):
        groups = dict.fromkeys(["world", "stage", "experts", "replicas", axis], wire)
        return Mesh(None, {**groups, "host": host, "engine": Group(handle=dist.new_group(), on_host=True)})

    (steps, tensors, _), (other_steps, other_tensors, _) = (
        trained(load(name, device, layout), LENGTHS, folder) for layout in (None, mesh("context"))
    )
    assert steps == other_steps
    assert_same_tensors(other_tensors, tensors)
    model = load(name, device, mesh("tensor"), adapter=folder)
    assert_same_rollouts(sampled(model)[0], sampled(load(name, device, adapter=folder))[0])
    (engine := Engine(model, cache_tokens=1024)).generate([[1, 2, 3]], Sampling(max_tokens=4, ignore_eos=True))
    return engine.stats.graph_replays


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE)
def test_nccl_keeps_the_bits_and_runs_in_graphs(tmp_path, name):
    assert on_ranks(1, through, "nccl", "cuda", name, tmp_path) == [4]


def through_a_pipe():
    """NCCL, unlike gloo, lets a rank trade with itself."""
    torch.cuda.set_device(device := torch.device("cuda", 0))
    dist.init_process_group("gloo")
    group = Group(handle=dist.new_group(backend="nccl"))
    group.add(torch.zeros(1, dtype=torch.int32, device=device))
    values = [torch.randn(3, 2, 5, device=device).bfloat16(), None, None, torch.arange(7, device=device).int()]
    arrived, learns = Pipe(group, 0, device).receive(Parcel(values, True))
    return learns, [x is y or x.equal(y) for x, y in zip(arrived, values, strict=True)]


@pytest.mark.gpu
def test_nccl_carries_a_pipelines_parcel():
    assert on_ranks(1, through_a_pipe) == [(True, [True] * 4)]


@pytest.mark.slow
def test_groups_of_one_keep_the_bits(tmp_path):
    assert on_ranks(1, through, "gloo", "cpu", "tiny-v4", tmp_path) == [0]
