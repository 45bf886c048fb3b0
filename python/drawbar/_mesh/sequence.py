"""Sequence parallelism, as in Ulysses: the blocks of a transformer get a piece of each sequence.

Everything before the first block runs on the whole sequence. So the model itself makes the positions and the mask, for
padded, packed or windowed attention alike, and `attention.py` applies that mask to this rank's heads.
"""

import dis
import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._errors import Error, InputError
from drawbar._fused.attention import is_attention
from drawbar._fused.labels import arguments_of, signature_of
from drawbar._fused.packing import is_cache
from drawbar._mesh.attention import Pieces, intercept_attention
from drawbar._mesh.exchange import PIECES, Exchange
from drawbar._parallel.distributed import current_device

KEY = "sequence_parallel_size"
# A module with one of these words in the name of its class mixes tokens, or counts them, outside the attention.
_MIXERS = (
    *("Conv1d", "DeltaNet", "DogeAttention", "GRU", "Indexer", "LSTM", "Lightning", "LinearAttention"),
    *("Llama4TextAttention", "Mamba", "Mixer", "RNN", "Recurrent", "Rwkv", "ShortConv"),
)
INPUTS = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"


@dataclass(frozen=True)
class OwnPieces:
    """Says that the program cuts the samples itself, and gets the results for its piece."""

    also_in_evaluation: bool


class SequenceCuts:
    def __init__(self, model: nn.Module, size: int, tensor_size: int, own_pieces: OwnPieces | None) -> None:
        """Finds the blocks, and raises if the model cannot be cut. It changes nothing."""
        self._size, self._own_pieces = size, own_pieces
        self._backbone, self.blocks = self._find_blocks(model)
        config = self._backbone.config
        if config.num_attention_heads % (size * tensor_size):
            each = f" in each of {tensor_size} tensor-parallel ranks" if tensor_size > 1 else ""
            self._refuse(
                f"the model has {config.num_attention_heads // tensor_size} attention heads{each}",
                "use a size that divides that",
            )
        if not intercept_attention():
            self._refuse("this release of transformers is too old for that", "install transformers 5")

    def connect(self, model: nn.Module, axis: _C.Axis) -> None:
        if self._own_pieces:
            _JoinMask(axis, self._own_pieces).run_before(model)
        _Begin(axis, self._own_pieces).run_before(self._backbone)
        _End(len(self.blocks), self._own_pieces is not None).run_after(self._backbone)
        for block in self.blocks:
            _CutArguments().run_before(block)
        if not self._own_pieces:
            _Join().run_after(self.blocks[-1])

    def _refuse(self, why: str, fix: str = "remove the key") -> NoReturn:
        raise InputError(f'"{KEY}" is {self._size}, but {why}; {fix}')

    def _find_blocks(self, model: nn.Module) -> tuple[Any, list[nn.Module]]:
        models: list[Any] = [one for one in model.modules() if hasattr(type(one), "_supports_attention_backend")]
        # Of a model that also reads images, the text's tower is cut.
        text = models[0].config.get_text_config() if models else None
        backbone: Any = next((one for one in reversed(models) if one.config is text), model)
        for name, module in backbone.named_modules():
            if any(word in type(module).__name__ for word in _MIXERS):
                self._refuse(f'"{name or "model"}" is a {type(module).__name__}, which needs the whole sequence')
            if type(module).__name__.endswith("AltUp"):
                self._refuse(f'"{name}" is a {type(module).__name__}, whose hidden states do not start with the batch')
        lists = [one for one in backbone.modules() if isinstance(one, nn.ModuleList) and len(one) > 0]
        lists = [one for one in lists if all(any(map(is_attention, block.modules())) for block in one)]
        if not models or len(lists) != 1 or models[0].config.is_encoder_decoder:
            self._refuse(f"{type(backbone).__name__} is no transformer of transformers with one stack of blocks")
        blocks = list(lists[0])[: backbone.config.num_hidden_layers]
        for module in backbone, blocks[0], *filter(is_attention, blocks[0].modules()):
            if not backbone._supports_attention_backend:
                self._refuse(f"{type(module).__name__} does not use transformers' AttentionInterface")
            if not _uses_its_keywords(module):
                self._refuse(f"{type(module).__name__} does not pass its keywords on to the attention")
        for key in "add_cross_attention", "cross_attention_layers", "layerdrop":
            if getattr(backbone.config, key, None):
                self._refuse(f'the model has "{key}"')
        if hasattr(backbone, "_deepstack_process"):
            self._refuse(f"{type(backbone).__name__} adds its images' features between the blocks")
        return backbone, blocks


def _uses_its_keywords(module: nn.Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    keywords = inspect.getfullargspec(forward).varkw
    return any(keywords in instruction.argrepr.split(", ") for instruction in dis.get_instructions(forward))


def _tokens_to_cut(model: nn.Module, given: dict[str, Any], own_pieces: OwnPieces | None) -> Tensor | None:
    """Returns None if this forward is not cut. Each rank then computes all of what it is given."""
    is_generating = any(map(is_cache, given.values())) or (given.get("use_cache") and not model.training)
    if is_generating or (own_pieces and not model.training and not own_pieces.also_in_evaluation):
        return None
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


@dataclass(eq=False)
class _JoinMask(Exchange):
    """The model's loss for its routers reads the mask, and is that of the whole sequence."""

    axis: _C.Axis
    own_pieces: OwnPieces

    def __call__(self, model: Any, args: Any, kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if mask is None or _tokens_to_cut(model, arguments_of(model, args, kwargs), self.own_pieces) is None:
            return None
        return args, kwargs | {"attention_mask": self.axis.gather(mask, 1, self.axis.gather_numbers(mask.shape[1]))}


@dataclass(eq=False)
class _Begin(Exchange):
    axis: _C.Axis
    own_pieces: OwnPieces | None

    def __call__(self, backbone: Any, args: Any, kwargs: Any) -> Any:
        given = arguments_of(backbone, args, kwargs)
        if (tokens := _tokens_to_cut(backbone, given, self.own_pieces)) is None:
            return None
        if self.own_pieces:
            pieces = Pieces(self.axis, self.axis.gather_numbers(tokens.shape[1]))
            inputs = {name: given[name] for name in INPUTS if isinstance(given.get(name), Tensor)}
            given |= {name: pieces.join(one) for name, one in inputs.items() if not pieces.is_whole(one)}
        elif tokens.shape[1] >= self.axis.size and not given.get("output_attentions"):
            pieces = Pieces(self.axis, self.axis.lengths_of_pieces(tokens.shape[1]))
        else:
            return None
        # A cache would have only this rank's keys and values.
        return (), given | {"use_cache": False, PIECES: pieces}


class _CutArguments(Exchange):
    def __call__(self, block: Any, args: Any, kwargs: Any) -> Any:
        if (pieces := kwargs.get(PIECES)) is None:
            return None
        pieces.position_ids = kwargs.get("position_ids")
        names = list(signature_of(type(block).forward))[1:]
        # The first block's input is copied, so that the whole of it can be freed.
        first = pieces.cut(args[0]).clone() if args and pieces.is_whole(args[0]) else None
        own = [_piece_of(pieces, name, value) for name, value in zip(names, args, strict=False)]
        own[:1] = own[:1] if first is None else [first]
        return tuple(own), {name: _piece_of(pieces, name, value) for name, value in kwargs.items()}


def _piece_of(pieces: Pieces, name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_piece_of(pieces, name, one) for one in value)
    if name == "cache_position" and value is not None:
        return pieces.cut(value[None])[0]
    # The attention gets its mask and its bias whole.
    if not isinstance(value, Tensor) or "mask" in name or "bias" in name:
        return value
    # What multiplies the queries has their layout, [batch, heads, time, width].
    if value.dim() == 4 and name != "hidden_states" and pieces.is_whole(value[0]):
        return pieces.cut(value.transpose(1, 2)).transpose(1, 2)
    return pieces.cut(value) if pieces.is_whole(value) else value


class _Join(Exchange):
    def __call__(self, block: Any, _args: Any, kwargs: Any, output: Any) -> Any:
        if (pieces := kwargs.get(PIECES)) is None:
            return None
        return (pieces.join(output[0]), *output[1:]) if isinstance(output, tuple) else pieces.join(output)


def _share_random_state(axis: _C.Axis) -> None:
    """Dropout draws more numbers for a longer piece, and the group must go on to collate and sample alike."""
    random: Any = torch if (device := current_device()).type == "cpu" else torch.cuda
    own = random.get_rng_state().to(device)
    random.set_rng_state(axis.gather(own[None], 0, [1] * axis.size)[0].to("cpu", copy=True))


@dataclass(eq=False)
class _End(Exchange):
    """Joins what the model has collected from its blocks, such as the routers' logits for their loss."""

    blocks: int
    leaves_pieces: bool

    def __call__(self, backbone: Any, _args: Any, kwargs: Any, output: Any) -> Any:
        if (pieces := kwargs.get(PIECES)) is None:
            return None
        if pieces.attentions < self.blocks:
            raise Error(f'{type(backbone).__name__} does not pass its keywords on to its attention; remove "{KEY}"')
        if not isinstance(output, dict):
            raise Error(f'with "{KEY}", {type(backbone).__name__} cannot return a tuple; leave `return_dict` out')
        if backbone.training and not self.leaves_pieces:
            _share_random_state(pieces.axis)
        if (states := output.get("hidden_states")) and not self.leaves_pieces:
            output["hidden_states"] = tuple(one if pieces.is_whole(one) else pieces.join(one) for one in states)
        elif states:
            output["hidden_states"] = tuple(pieces.cut(one) if pieces.is_whole(one) else one for one in states)
        if routed := output.get("router_logits"):
            rows = pieces.lengths[pieces.axis.rank]
            output["router_logits"] = tuple(
                pieces.join(one.reshape(-1, rows, one.shape[-1])).flatten(0, 1) for one in routed
            )
        return output
