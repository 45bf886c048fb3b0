"""The engine of a job that runs under `drawbar verify`. It records what the program does, and halts at the verdict."""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drawbar._checkpoint.files import replace_file
from drawbar._engine.engine import Engine
from drawbar._verify.verdict import FILE_VARIABLE, STEPS_VARIABLE, Verdict
from drawbar._verify.verifier import Verifier

# These write, or delete older checkpoints, before they call the engine.
_SAVES_OF_CLIENTS = {
    "transformers.trainer": ("Trainer", "_save_checkpoint", "save_model"),
    "accelerate.accelerator": ("Accelerator", "save_state", "save_model"),
}

_engines: "weakref.WeakSet[VerifiedEngine]" = weakref.WeakSet()


def publish(verdict: Verdict) -> None:
    """After a final verdict, the rank does nothing more until the command ends it."""
    replace_file(Path(os.environ[FILE_VARIABLE]), lambda file: file.write_text(verdict.to_json()))
    if verdict.is_final:
        sys.stdout.flush()
        time.sleep(60)
        os._exit(1)


def end_before_save(*_: Any, **__: Any) -> None:
    """Takes the place of every save. One that comes before the first update is left out."""
    for verdict in (engine._verifier.verdict for engine in _engines if engine._verifier.verdict.steps):
        verdict.leave_out("further steps, since the job was about to save")
        verdict.is_final = True
        publish(verdict)


class VerifiedEngine(Engine):
    def __init__(self, module: nn.Module, *args: Any) -> None:
        before = {one: vars(one).get("forward") for one in module.modules()}
        super().__init__(module, *args)
        replaced = {one: own for one, own in before.items() if vars(one).get("forward") is not own}
        self._verifier = Verifier(self, replaced, int(os.environ[STEPS_VARIABLE]))
        self._has_pending_gradients = False  # `.grad` stands for some, so zero_grad drops them
        self._ends_step_early = False
        _engines.add(self)
        _watch_process()

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or self.basic_optimizer is None:
            return super()._call_module(args, kwargs)
        recorder = self._verifier.recorder
        call = recorder.begin_call(self.module, self.device, args, kwargs)
        return recorder.end_call(call, super()._call_module(args, kwargs))

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        if not isinstance(loss, Tensor):
            return super().backward(loss, retain_graph, scale_wrt_gas)
        loss = loss if loss.requires_grad else loss.detach().requires_grad_()
        # Whatever the engine has multiplied the loss by is taken out again, since that is being checked.
        at_loss: list[Tensor] = []
        divisor = self.gradient_accumulation_steps() if scale_wrt_gas else 1
        divisor *= self._mesh.times_counted(loss, self._end_of_forward)
        with loss.register_hook(at_loss.append), _recording([loss], lambda: 1 / float(at_loss[0]), self, divisor):
            return super().backward(loss, retain_graph, scale_wrt_gas)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._has_pending_gradients:
            self._verifier.drop_gradients()
        super().zero_grad(set_to_none)

    def discard_gradients(self) -> None:
        self._verifier.drop_gradients()
        super().discard_gradients()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> tuple[str | None, dict[str, Any] | None]:
        self._verifier.start_anew()
        return super().load_checkpoint(*args, **kwargs)

    def _step_for_optimizer(self) -> None:
        self._ends_step_early = True
        try:
            super()._step_for_optimizer()
        finally:
            self._ends_step_early = False

    def _end_micro_batch(self) -> None:
        self._has_pending_gradients = False
        is_last = self._ends_step_early or self.is_gradient_accumulation_boundary()
        if self.managed_gradient_accumulation() and not is_last:
            return super()._end_micro_batch()
        self._follow_optimizer()
        self._verifier.check(super()._end_micro_batch)
        if sum(engine.basic_optimizer is not None for engine in _engines) > 1:
            self._verifier.verdict.leave_out("the job's other engines, beyond the steps that they have made so far")
        publish(self._verifier.verdict)

    save_checkpoint = save_16bit_model = save_fp16_model = save_weights = end_before_save  # type: ignore[assignment]


@contextlib.contextmanager
def _recording(
    roots: list[Tensor], to_loss: Callable[[], float], driver: VerifiedEngine | None = None, divisor: int = 1
) -> Iterator[None]:
    """Any backward counts for each engine that it passes through, and each divides by its own accumulation steps."""
    engines = [engine for engine in _engines if engine.basic_optimizer is not None and engine._native_or_none]

    def factor_for(engine: VerifiedEngine) -> float:
        own_divisor = divisor if engine is driver else engine.gradient_accumulation_steps()
        # Under fp16, the program has multiplied a loss of its own by the loss scale.
        return to_loss() / own_divisor / (1 if driver else engine._native.next_loss_scale())

    with contextlib.ExitStack() as recorders:
        arrivals = [
            recorders.enter_context(engine._verifier.recorder.backward(roots, functools.partial(factor_for, engine)))
            for engine in engines
        ]
        yield
    for engine, arrived in zip(engines, arrivals, strict=True):
        if arrived or engine is driver:
            engine._has_pending_gradients = engine._native.has_gradients()
            # In a loop of torch's kind, any backward may be the last before optimizer.step().
            engine._verifier.after_backward(driver is None or engine.is_gradient_accumulation_boundary())


def _watch_process() -> None:
    """Catches a loss's own backward, and the saves of the clients that have been imported."""
    for module, (name, *methods) in _SAVES_OF_CLIENTS.items():
        for method in methods if module in sys.modules else ():
            setattr(getattr(sys.modules[module], name), method, end_before_save)
    if hasattr(backward := torch.autograd.backward, "is_recorded"):
        return

    @functools.wraps(backward)
    def recorded(tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Reentrant checkpointing runs a backward within another.
        is_nested = torch._C._current_graph_task_id() != -1
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        with contextlib.nullcontext() if is_nested else _recording(roots, lambda: 1):
            backward(tensors, *args, **kwargs)

    vars(recorded)["is_recorded"] = True
    torch.autograd.backward = recorded
