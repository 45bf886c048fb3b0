"""The program's side of a curriculum: its own schedules, and how the sequence length reaches its model."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from drawbar._config.resolved import ResolvedKeys
from drawbar._data.sequences import cut_sequences, token_shape, tokens_among
from drawbar._errors import InputError
from drawbar._zero.units import has_forward

Schedule = Callable[[int], int]
LENGTH = "curriculum_seqlen"


class Curricula:
    def __init__(self, config: ResolvedKeys, model: nn.Module) -> None:
        blocks = dict(config.get("data_efficiency.data_sampling.curriculum_learning.curriculum_metrics", {}))
        if by_step := config.get("curriculum_learning"):
            blocks[by_step["curriculum_type"]] = by_step
        self._schedules: dict[str, Schedule | None] = {
            name: None for name, block in blocks.items() if block["schedule_type"] == "custom"
        }
        arguments = inspect.signature(model.forward).parameters
        kinds = [one.kind for one in arguments.values()]
        self._positional = [name for name, one in arguments.items() if one.kind <= one.POSITIONAL_OR_KEYWORD]
        self._has_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        self._has_length = bool(by_step) and by_step["curriculum_type"] == "seqlen"
        # A wrapper may pass the length on to a module within.
        self._takes_length = LENGTH in arguments or (
            self._has_length and inspect.Parameter.VAR_KEYWORD in kinds and any(map(_reads_length, model.modules()))
        )
        self._is_applied_by_engine = False
        self.is_applied_by_program = False

    def late_bound(self) -> dict[str, Schedule]:
        """Returns functions for the C++ engine, which call the schedules that the program sets later."""
        return {name: functools.partial(self._difficulty, name) for name in self._schedules}

    def set_schedules(self, schedules: Mapping[str, Schedule]) -> None:
        for name in schedules.keys() - self._schedules.keys():
            raise InputError(f'the config has no curriculum "{name}" whose "schedule_type" is "custom"')
        self._schedules.update(schedules)

    def apply_length(self, args: tuple[Any, ...], kwargs: dict[str, Any], length: int | None) -> tuple[Any, ...]:
        """Passes the length to a forward that takes it, or cuts the batch. Changes `kwargs`, and returns `args`."""
        if length is None:
            return args
        if self._takes_length:
            kwargs.setdefault(LENGTH, length)
            self._is_applied_by_engine = True
            return args
        names = [*self._positional, *(f"*{number}" for number in range(len(args)))][: len(args)]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        if (tokens := tokens_among(arguments, may_guess=not self.is_applied_by_program)) is None:
            return args
        self._is_applied_by_engine = True
        # A program that has cut the batch itself may have left one more token, as the last one's label.
        if self.is_applied_by_program and token_shape(tokens, arguments[tokens])[-1] == length + 1:
            return args
        arguments |= cut_sequences(arguments, tokens, length, self._has_decoder)
        kwargs.update({name: arguments[name] for name in kwargs})
        return tuple(arguments[name] for name in names)

    def refuse_unused_length(self) -> None:
        if self._has_length and not self._is_applied_by_engine and not self.is_applied_by_program:
            raise InputError(
                '"curriculum_learning" has found no tokens to cut; pass them to the engine as `input_ids`, give the '
                "forward an argument `curriculum_seqlen`, or cut each batch to engine.curriculum_seqlen()"
            )

    def _difficulty(self, name: str, step: int) -> int:
        if (schedule := self._schedules[name]) is None:
            raise InputError(f'the curriculum "{name}" has no schedule; call set_custom_curriculum_learning_schedule')
        return int(schedule(step))


def _reads_length(module: nn.Module) -> bool:
    """True if the forward names the length, as an argument or as a key of its keyword arguments."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None) if has_forward(module) else None
    return code is not None and LENGTH in (*code.co_varnames, *code.co_consts)
