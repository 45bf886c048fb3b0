"""Judges one step of all ranks. Only rank 0 has a judge, and it uses no collective."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from drawbar._verify.comparison import (
    FP32_SPACING,
    Difference,
    cause_of_gradient,
    cause_of_range,
    is_only_rounding,
    root_mean_square,
)
from drawbar._verify.plain_model import PlainModel, Tensors
from drawbar._verify.plain_optimizer import PlainOptimizer
from drawbar._verify.recorder import Call
from drawbar._verify.verdict import FaultFound, Verdict


@dataclasses.dataclass
class Step:
    """What the job has done in a step. The tensors are whole, on the CPU, and by name."""

    calls: list[list[Call]]  # for each rank
    used_outside: set[str]
    trained: set[str]
    weights: Tensors  # before the update, the trained ones as their masters
    gradients: Tensors  # as the last backward has left them
    edited_gradients: Tensors  # after the program's own clipping, or any other change
    groups: list[dict[str, Any]]  # the optimizer's options
    loss_scale: float
    norm: float = 0.0
    was_skipped: bool = False
    updated: Tensors = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Judge:
    model: PlainModel
    optimizers: list[tuple[PlainOptimizer, slice]]  # each with the groups that it stands for
    verdict: Verdict
    spacing: float  # of the coarsest dtype that the model computes in
    rank_divisor: int
    accumulation: int
    clipping: float
    suspects: str  # what to switch off if a layer is wrong
    is_spread: bool  # the optimizer runs in Python, and each rank updates only its own tensors
    _updates: int = 0
    _compared: int = 0  # gradients, in this step

    def judge(self, step: Step) -> bool:
        """Raises FaultFound for the first thing that is wrong. Returns false if there was no gradient to compare."""
        self._compared = 0
        calls = [call for own in step.calls for call in own]
        # Gradients that have overflowed say nothing, and are what a loss scale is lowered for.
        if not step.was_skipped or step.loss_scale == 1:
            self._judge_gradients(step, calls)
        self._judge_norm(step)
        self._judge_update(step)
        return self._compared > 0

    def _replay(self, calls: list[Call]) -> tuple[list[Tensors], Tensors]:
        gradients: Tensors = {}
        outputs = [self.model.replay(call, gradients) for call in calls]
        return outputs, {name: one / self.rank_divisor for name, one in gradients.items()}

    def _judge_gradients(self, step: Step, calls: list[Call]) -> None:
        if not calls:
            finding = "no gradient has come through a call of the engine, so no forward can be repeated"
            advice = "call engine(...) and not the model, and return tensors, alone or in tuples, dicts or dataclasses"
            raise FaultFound("setup", finding, advice)
        types = {call.autocast for call in calls} - {None}
        spacing = max([self.spacing, *(torch.finfo(dtype).eps for dtype in types if dtype)])
        self.model.set_weights(step.weights, step.trained)
        self.model.nudge_weights(spacing)
        nudged_outputs, nudged = self._replay(calls)
        self.model.set_weights(step.weights, step.trained)
        outputs, expected = self._replay(calls)
        if step.was_skipped:
            if all(one.isfinite().all() for one in expected.values()):
                raise FaultFound(
                    "gradient",
                    "the step is skipped, although plain PyTorch's gradients are finite",
                    "an overflow in a reduction or a fused layer",
                )
            return
        ranks = [rank for rank, own in enumerate(step.calls) for _ in own]
        for rank, call, own, own_nudged in zip(ranks, calls, outputs, nudged_outputs, strict=True):
            for name, gradient in call.gradients.items():
                # What the loss does not read may differ, as at a batch's padding.
                actual, wanted, moved = (one[name][gradient != 0] for one in (call.outputs, own, own_nudged))
                self._judge_output(f"{name} on rank {rank}", Difference.between(actual, wanted, moved, spacing))
        if outside := sorted(step.used_outside & step.trained):
            self.verdict.leave_out(f"the gradients of {_some_of(outside)}, which the program uses outside engine(...)")
        # As in torch, a parameter that no rank has used gets no update.
        for name in step.edited_gradients.keys() - expected.keys() - step.used_outside:
            if not step.edited_gradients[name].any():
                del step.edited_gradients[name]
        largest = max(map(root_mean_square, expected.values()), default=0)
        wrong = []
        # The last layers come first, since a fault in backward spreads to all earlier ones.
        for name in reversed([name for name in step.weights if name in step.trained - step.used_outside]):
            zeros = torch.zeros(()).expand(step.weights[name].shape)
            actual, wanted, moved = (one.get(name, zeros) for one in (step.gradients, expected, nudged))
            if is_only_rounding(actual, wanted, moved, largest):
                continue
            if not (difference := Difference.between(actual, wanted, moved, spacing)).is_rounding:
                wrong.append((name, difference))
                continue
            self._compared += 1
            self.verdict.note_difference("gradients", difference.distance)
            if not difference.is_conclusive:
                self.verdict.inexact_gradients = sorted({*self.verdict.inexact_gradients, name})
        # A tensor of a few elements says little about the cause.
        for name, difference in sorted(wrong, key=lambda one: step.weights[one[0]].numel() < 16):
            others = f" ({len(wrong) - 1} more differ too)" if len(wrong) > 1 else ""
            cause = self._cause_of_gradient(step, name, difference)
            raise FaultFound("gradient", f'the gradient of "{name}" {difference}{others}', cause, name)

    def _judge_output(self, name: str, difference: Difference) -> None:
        if not difference.is_rounding:
            cause = (
                f"the forward is wrong{self.suspects}, or it depends on more than its inputs and torch's random state"
            )
            stale = "the model's weights have not followed the last update, or " if self._updates else ""
            raise FaultFound("output", f"{name} {difference}", stale + cause, name)
        self.verdict.note_difference("outputs", difference.distance)

    def _cause_of_gradient(self, step: Step, name: str, difference: Difference) -> str:
        zeros = torch.zeros(step.weights[name].shape)
        parts = [[self._replay([call])[1].get(name, zeros) for call in own] for own in step.calls]
        divisors = {"the ranks": len(step.calls), "the accumulation steps": self.accumulation}
        known = {what: value for what, value in (divisors | {"the loss scale": step.loss_scale}).items() if value != 1}
        return cause_of_gradient(step.gradients.get(name, zeros), parts, difference.allowed, known, self.suspects)

    def _judge_norm(self, step: Step) -> None:
        """After the program's own clipping, the engine gives the norm from before it."""
        norms = [_norm_of(step.gradients), _norm_of(step.edited_gradients)]
        if step.was_skipped:
            return
        difference = min(abs(step.norm - norm) / (norm or 1) for norm in norms)
        if not difference <= 1e-3:
            cause = (
                "some gradients are left out of it" if step.norm < norms[0] else "some gradients count more than once"
            )
            raise FaultFound("norm", f"the gradient norm is {step.norm:.6g}, and should be {norms[0]:.6g}", cause)
        self.verdict.note_difference("norm", difference)

    def _judge_update(self, step: Step) -> None:
        if step.was_skipped:
            for name in (name for name, one in step.updated.items() if not one.equal(step.weights[name])):
                raise FaultFound(
                    "update", f'"{name}" has changed in a skipped step', "not all ranks have skipped it", name
                )
            return
        factor = min(1.0, self.clipping / (_norm_of(step.edited_gradients) + 1e-6)) if self.clipping > 0 else 1.0
        clipped = {name: one * factor for name, one in step.edited_gradients.items()}
        for optimizer, groups in self.optimizers:
            optimizer.step(step.groups[groups], step.weights, clipped)
            for name, master in optimizer.masters.items():
                self._judge_move(name, step.weights[name], step.updated[name], master.detach(), factor)
        self._updates += 1

    def _judge_move(self, name: str, before: Tensor, after: Tensor, expected: Tensor, clip_factor: float) -> None:
        moved, wanted = (one.double() - before for one in (after, expected))
        distance, size = float((moved - wanted).norm()), float(wanted.norm())
        # A small move is lost in the rounding of the weight.
        rounding = 2 * FP32_SPACING * float(before.norm())
        if distance <= 1e-3 * size + rounding:
            self.verdict.note_difference("updates", distance / size if size > 1e3 * rounding else 0)
            return
        factor = float(moved.flatten() @ wanted.flatten()) / (size**2 or 1)
        is_scaled = (moved - factor * wanted).norm() <= 1e-2 * moved.norm()
        or_unclipped = ", or the gradients are not clipped" if clip_factor < 1 else ""
        if not moved.any():
            cause = "the weight is not updated at all"
        elif self.is_spread:
            cause = "the optimizer couples its tensors, though its couples_tensors is False (`drawbar conform` tells)"
        elif is_scaled:
            cause = f"it moves {factor:.3g} times as far, as with another learning rate{or_unclipped}"
        else:
            state = "the optimizer's state is wrong, or " if self._updates else ""
            formula = f"{state}the optimizer has another formula or other options{or_unclipped}"
            cause = cause_of_range(moved, wanted, 1e-3) or formula
        finding = f"differs from one process's by {distance / size:.2g} of its norm" if size else "should be none"
        raise FaultFound("update", f'the update of "{name}" {finding}', cause, name)


def _norm_of(gradients: Tensors) -> float:
    return math.hypot(*(float(one.double().norm()) for one in gradients.values()))


def _some_of(names: list[str]) -> str:
    return f'"{names[0]}"' + (f" and {len(names) - 1} more" if len(names) > 1 else "")
