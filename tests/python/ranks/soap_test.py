"""The plugin SOAP equals algorithms 3 and 4 of its paper, at every stage and across a resume on other ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from processes import ENVIRONMENT, HERE, launch, run
from soap_job import OPTIONS, SHAPES, first_weights, gradients_at, start_soap, take_steps
from support import assert_close, on_first_rank

import drawbar

STEPS = 11


def soap_of_matrix(weight, gradients):
    """It is in fp64, but for the first eigenvectors, where fp32's rounding picks the basis of a null space."""
    (beta1, beta2), lr = OPTIONS["betas"], OPTIONS["lr"]
    rotates = [min(weight.shape) > 1 and side <= OPTIONS["max_precond_dim"] for side in weight.shape]
    first, *later = gradients
    grams = [(1 - beta2) * first @ first.T, (1 - beta2) * first.T @ first]
    bases = [
        torch.linalg.eigh(gram)[1].flip(1) if on else torch.eye(len(gram))
        for gram, on in zip(grams, rotates, strict=True)
    ]
    grams, (left, right), weight = (
        [gram.double() for gram in grams],
        (basis.double() for basis in bases),
        weight.double(),
    )
    mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
    for step, gradient in enumerate(map(torch.Tensor.double, later), 1):
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * (left.T @ gradient @ right) ** 2
        adam = (left.T @ mean @ right) / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + OPTIONS["eps"])
        weight = weight - lr * (left @ adam @ right.T + OPTIONS["weight_decay"] * weight)
        grams = [
            beta2 * grams[0] + (1 - beta2) * gradient @ gradient.T,
            beta2 * grams[1] + (1 - beta2) * gradient.T @ gradient,
        ]
        if step % OPTIONS["precondition_frequency"] == 0:
            left = torch.linalg.qr(grams[0] @ left)[0] if rotates[0] else left
            right = torch.linalg.qr(grams[1] @ right)[0] if rotates[1] else right
    return weight


def as_matrices(tensor):
    return (
        tensor.flatten(1)[None]
        if tensor.dim() == 4
        else torch.atleast_2d(tensor).view(-1, *torch.atleast_2d(tensor).shape[-2:])
    )


def assert_equals_paper(engine):
    steps = [gradients_at(step) for step in range(STEPS)]
    for index, (weight, parameter) in enumerate(zip(first_weights(), engine.parameters(), strict=True)):
        gradients = torch.stack([as_matrices(step[index]) for step in steps], 1)
        expected = torch.stack(list(map(soap_of_matrix, as_matrices(weight), gradients))).view(SHAPES[index])
        assert (expected - weight).abs().max() > 2e-3
        assert_close(drawbar.safe_get_full_fp32_param(parameter).double(), expected, 2e-5)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_soap_equals_its_paper(stage):
    engine = start_soap(stage)
    take_steps(engine, STEPS)
    assert_equals_paper(engine)


def test_soap_resumes_on_other_ranks_between_two_updates_of_its_bases(shared_folder):
    assert dist.get_world_size() != 2
    clean = ["env", "-i", f"PYTHONPATH={ENVIRONMENT['PYTHONPATH']}", "CUDA_VISIBLE_DEVICES="]
    on_first_rank(lambda: run([*clean, *launch(2), sys.executable, HERE / "soap_job.py", shared_folder]))
    for stage in 0, 2, 3:
        engine = start_soap(stage)
        engine.load_checkpoint(shared_folder)
        assert engine.global_steps == 6
        take_steps(engine, STEPS)
        assert_equals_paper(engine)
