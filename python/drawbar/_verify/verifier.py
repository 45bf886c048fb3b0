"""Collects each step from all ranks for rank 0 to judge, and tells all of them the verdict."""

import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._engine.dtypes import is_packed
from drawbar._memory.machine import free_bytes
from drawbar._mesh.cuts import Cut, cut_of, whole_shape
from drawbar._mesh.mesh import Shape
from drawbar._parallel.agreement import on_all_ranks
from drawbar._parallel.distributed import from_all_ranks
from drawbar._parallel.layers import EmbeddingBag1D, MoE
from drawbar._verify.judge import Judge, Step
from drawbar._verify.pieces import join_pieces
from drawbar._verify.plain_model import Packed, PlainModel, Tensors
from drawbar._verify.plain_optimizer import PlainOptimizer, class_for
from drawbar._verify.recorder import Recorder, fingerprint_of
from drawbar._verify.verdict import Fault, FaultFound, Verdict
from drawbar._zero.guard import is_sharded

if TYPE_CHECKING:
    from drawbar._engine.engine import Engine

# So many steps in a row may have no gradient to compare. A loss scale that starts high takes more to settle.
MOST_IDLE_STEPS, MOST_IDLE_STEPS_WITH_SCALE = 5, 40
# Rank 0 holds two weights, four gradients, a master, the optimizer's state and the updated weight, mostly in fp32.
TRAINED_BYTES, FROZEN_BYTES = 40, 8


class Verifier:
    """All ranks make the same calls."""

    def __init__(self, engine: "Engine", forwards: dict[nn.Module, Any], steps: int) -> None:
        self._engine, self._forwards, self._steps = engine, forwards, steps
        self.recorder, self.verdict = Recorder(), Verdict(ranks=_C.world_size())
        self._judge: Judge | None = None
        self._after_backward: Tensors | None = None
        self._is_new = True  # the copies must be made, or made again
        self._idle_steps = 0

    def start_anew(self) -> None:
        self.recorder, self._after_backward, self._is_new = Recorder(), None, True

    def drop_gradients(self) -> None:
        self._after_backward = None
        for call in self.recorder.calls:
            call.gradients.clear()

    def after_backward(self, is_last: bool) -> None:
        self._after_backward = self._gradients() if is_last and not self._obstacle() else None

    def check(self, update: Callable[[], None]) -> None:
        """Runs a step's update, and judges the step."""
        engine = self._engine
        engine._native.wait_for_ranks()
        if obstacle := self._obstacle() or from_all_ranks(self._lack_of_memory())[0]:
            self.verdict.fault, self.verdict.is_final = obstacle, True
            return update()
        step, states = self._collect(), self._states() if self._is_new else None
        packed = self._sharded_packed() if self._is_new else []
        # The copy of the optimizer starts from the options that it has before the update.
        self._on_first_rank(lambda: None if states is None else self._make_judge(step, states, packed))
        update()
        step.norm, step.was_skipped = engine.get_global_grad_norm(), not engine.was_step_applied()
        step.updated = self._whole(self._trained(), engine._native.master_weight)
        unsharded = {engine._name_of(p): p for p in engine.module.parameters() if not is_sharded(p)}
        copies = from_all_ranks({(name, cut_of(p)): fingerprint_of([p]) for name, p in unsharded.items()})
        self._on_first_rank(lambda: self._judge_step(step, copies))
        judged = on_all_ranks(engine._native, "the verdict", self.verdict.to_json)[0]
        vars(self.verdict).update(vars(Verdict.from_json(judged)))
        self.recorder, self._after_backward, self._is_new = Recorder(), None, False

    def _obstacle(self) -> Fault | None:
        engine = self._engine
        if engine._layout.size() > 1 or any(isinstance(one, MoE | EmbeddingBag1D) for one in engine.module.modules()):
            finding = "the model is spread over the ranks by an mpu, MoE or EmbeddingBag1D, so no process can copy it"
            return Fault("setup", finding, "verify it without those")
        return None

    def _lack_of_memory(self) -> Fault | None:
        engine = self._engine
        needed = sum(
            whole_shape(p).numel() * (TRAINED_BYTES if engine._trains(p) else FROZEN_BYTES)
            for p in engine.module.parameters()
        )
        if not self._is_new or needed <= (free := free_bytes()):
            return None
        finding = f"rank 0 needs {needed / 1e9:.3g} GB for its plain copy, and its host has {free / 1e9:.3g} GB free"
        return Fault("setup", finding, "verify the job with fewer layers, or on a larger host")

    def _trained(self) -> dict[str, Tensor]:
        engine = self._engine
        return {engine._name_of(p): p for group in engine._native.group_parameters() for p in group}

    def _whole(self, parameters: dict[str, Tensor], gather: Callable[[str], Tensor]) -> Tensors:
        """Only rank 0 keeps the results."""
        results = ((name, gather(name)) for name in parameters)
        return {name: one.to("cpu", copy=True) for name, one in results if _C.rank() == 0}

    def _gradients(self) -> Tensors:
        native = self._engine._native
        native.has_gradients()
        return self._whole({name: p for name, p in self._trained().items() if native.has_gradient(p)}, native.gradient)

    def _collect(self) -> Step:
        engine, trained = self._engine, self._trained()
        edited, weights = self._gradients(), self._whole(trained, engine._native.master_weight)

        def keep(names: list[str], values: Tensor) -> None:
            weights.update({names[0]: values.to("cpu", copy=True)} if _C.rank() == 0 else {})

        frozen = {engine._name_of(p) for p in engine.module.parameters() if not is_packed(p)} - trained.keys()
        engine._native.for_each_weight(keep, engine._model.tensors().keys() - frozen | trained.keys())
        outside = {name for name, p in trained.items() if id(p) in self.recorder.used_outside}
        calls, used_outside = zip(
            *from_all_ranks(([c for c in self.recorder.calls if c.gradients], outside)), strict=True
        )
        if engine._mesh.own_pieces:
            join_pieces(list(calls), engine._mesh.shape)
        groups = engine.basic_optimizer.param_groups if engine.basic_optimizer else []
        return Step(
            calls=list(calls),
            used_outside=set().union(*used_outside, engine._model.outside),
            trained={name for name, p in trained.items() if p.requires_grad},
            weights={name: weights[name] for name in engine._model.names.values() if name in weights},
            gradients=edited if self._after_backward is None else self._after_backward,
            edited_gradients=edited,
            groups=[pytree.tree_map_only(Tensor, Tensor.clone, {**group, "params": None}) for group in groups],
            loss_scale=engine._native.next_loss_scale(),
        )

    def _states(self) -> dict[str, dict[str, Any]]:
        """A resumed run has a state already."""
        state = self._engine.basic_optimizer.state if self._engine.basic_optimizer else {}
        found = ((name, self._with_wholes(name, p, state.get(p) or {})) for name, p in self._trained().items())
        copies = ((name, pytree.tree_map_only(Tensor, lambda one: one.clone().cpu(), own)) for name, own in found)
        return {name: own for name, own in copies if _C.rank() == 0}

    def _with_wholes(self, name: str, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """A plugin's state for each element of a cut parameter is cut too."""
        own = dict(state)
        is_cut = cut_of(parameter) and not self._engine._foreign
        parts = [key for key, value in own.items() if is_cut and getattr(value, "shape", None) == parameter.shape]
        return own | {key: self._engine._native.optimizer_state(name, key) for key in parts}

    def _sharded_packed(self) -> Packed:
        """Rank 0 cannot copy these by itself."""
        model, found = self._engine._model, []
        tensors = model.tensors()
        sharded = {
            name for name, one in tensors.items() if is_sharded(one) and (is_packed(one) or name in model.scales)
        }

        def keep(names: list[str], values: Tensor) -> None:
            found.extend([(tensors[names[0]], values)] if _C.rank() == 0 else [])

        self._engine._native.for_each_weight(keep, tensors.keys() - sharded)
        return found

    def _make_judge(self, step: Step, states: dict[str, dict[str, Any]], packed: Packed) -> None:
        engine, config = self._engine, self._engine._config
        dtypes = {p.dtype for p in engine.module.parameters() if not is_packed(p)} | {engine._native.compute_type()}
        suspects = ['"fused_layers": false'] if engine._fused and engine._fused.report() else []
        suspects += ["no activation checkpointing"] if _is_checkpointed(engine) else []
        mesh, sums = engine._mesh, config.get("gradient_allreduce_op") == "sum"
        if mesh.shape != Shape() and any(
            getattr(one, "p", getattr(one, "attention_dropout", 0)) for one in engine.module.modules()
        ):
            suspects += ["no dropout, which draws other masks on a mesh"]
        ranks_in_mean = mesh.shape.ranks_per_sample if sums else _C.world_size()
        last_block = mesh.sequence.blocks[-1] if mesh.sequence else None
        self._judge = Judge(
            model=PlainModel(engine.module, engine._model.names, self._forwards, engine.device, packed, last_block),
            optimizers=self._plain_optimizers(step, states),
            verdict=self.verdict,
            spacing=max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float32}),
            rank_divisor=ranks_in_mean // (mesh.shape.sequence if mesh.own_pieces else 1),
            accumulation=engine.gradient_accumulation_steps(),
            clipping=engine.gradient_clipping(),
            suspects=f" (try {' and '.join(suspects)})" if suspects else "",
            is_spread=bool(engine._foreign and not engine._foreign.couples_tensors and _C.world_size() > 1),
        )

    def _plain_optimizers(self, step: Step, states: dict[str, dict[str, Any]]) -> list[tuple[PlainOptimizer, slice]]:
        engine, config = self._engine, self._engine._config
        if engine._foreign:
            weights = {name: step.weights[name] for name in self._trained()}
            return [
                (
                    PlainOptimizer.of_own_class(engine._foreign.optimizer, engine._model.names, weights, states),
                    slice(None),
                )
            ]
        # The config's own groups come after the program's.
        plugins = [kind for _, kind, _ in engine._grouping.groups]
        plugins += [group.get("type") for group in config.get("optimizer.groups") or ()]
        found = []
        for number, (plugin, parameters) in enumerate(zip(plugins, engine._native.group_parameters(), strict=True)):
            plugin, options = (
                plugin or config.get("optimizer.type"),
                json.loads(engine._native.optimizer_options(number)),
            )
            weights = {name: step.weights[name] for name in map(engine._name_of, parameters)}
            if (kind := class_for(plugin, options)) is None:
                self.verdict.leave_out(
                    f"the updates of the optimizer {plugin}, for which torch has no class with these options"
                )
            elif weights:
                found.append((PlainOptimizer.of_plugin(kind, options, weights, states), slice(number, number + 1)))
        return found

    def _judge_step(self, step: Step, copies: list[dict[tuple[str, Cut | None], str]]) -> None:
        assert self._judge
        has_compared = self._judge.judge(step)
        self._idle_steps = 0 if has_compared else self._idle_steps + 1
        first_holders: dict[tuple[str, Cut | None], int] = {}
        for rank, key in ((rank, key) for rank, own in enumerate(copies) for key in own):
            if copies[rank][key] != copies[first := first_holders.setdefault(key, rank)][key]:
                cause = "the updated weights have not reached every rank"
                raise FaultFound(
                    "copies", f'ranks {first} and {rank} have different values of "{key[0]}"', cause, key[0]
                )
        inputs = [[call.fingerprint for call in own] for own in step.calls]
        for one, other in itertools.combinations(range(0, len(inputs), self._engine._mesh.shape.ranks_per_sample), 2):
            if inputs[one] == inputs[other] and any(inputs[one]):
                cause = "the loader does not share the samples out; use the engine's, or a DistributedSampler"
                raise FaultFound("samples", f"ranks {one} and {other} get the same samples", cause)
        self.verdict.steps += has_compared
        self.verdict.is_final = self.verdict.steps >= self._steps
        if self._idle_steps < (MOST_IDLE_STEPS if step.loss_scale == 1 else MOST_IDLE_STEPS_WITH_SCALE):
            return
        if step.was_skipped:
            finding = f"{self._idle_steps} steps have been skipped, since their gradients held inf or NaN"
            raise FaultFound("gradient", finding, "the data, the loss, the learning rate or fp16's range")
        finding = f"in {self._idle_steps} steps, every gradient was zero, or of a parameter used outside engine(...)"
        raise FaultFound("setup", finding, "verify it with a loss that depends on the engine's outputs alone")

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        if _C.rank() > 0 or self.verdict.fault:
            return
        try:
            return work()
        except FaultFound as found:
            self.verdict.fault = found.fault
            found.fault.step = self._engine.global_steps
        except Exception as error:
            finding = f"the plain copy of the model or the optimizer has failed: {type(error).__name__}: {error}"
            self.verdict.fault = Fault("setup", finding, "make them work after copy.deepcopy, in one process")
        self.verdict.is_final = True


def _is_checkpointed(engine: "Engine") -> bool:
    is_switched_on = (vars(one).get("gradient_checkpointing") is True for one in engine.module.modules())
    return bool(engine._config.get("activation_checkpointing.enabled")) or any(is_switched_on)
