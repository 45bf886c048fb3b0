"""Each way of the mesh gives on a GPU what one PyTorch process gives on the CPU."""

import functools

import pytest
import torch.distributed as dist
from mesh_jobs import check, make


@pytest.mark.parametrize(("ways", "stage"), [(["sequence", "expert"], 3), (["tensor"], 2), (["expert"], 1)])
def test_a_mesh_has_the_results_of_one_process(ways, stage):
    if dist.get_world_size() % 2:
        pytest.skip("it needs an even number of ranks")
    # The simulated GPU lacks a kernel that transformers' grouped experts need.
    check(functools.partial(make, "qwen3_moe", experts_implementation="eager"), ways, stage)
