"""Tensor parallelism, by a model's own `tp_plan`.

A layer that is cut by its inputs gives a partial sum, and the ranks add those up. Since the backward of that is a sum
too (see drawbar/axis.hpp), nothing else needs an exchange: not a layer that is cut by its outputs, nor a norm that
lies between the two. LoRA's factor that is cut has exchanges of its own, so its base still works once peft unloads it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from drawbar import _C
from drawbar._errors import InputError
from drawbar._mesh.cuts import Cut, Cuts, Plan, whole_size
from drawbar._mesh.exchange import Exchange

KEY = "tensor_parallel.autotp_size"


class Style(NamedTuple):
    dim: int  # of the weight
    meets_whole: bool  # the model wants all of the layer's output, or gives it all of its input


_STYLES = {
    "colwise": Style(0, False),
    "rowwise": Style(1, False),
    **dict.fromkeys(["colwise_gather_output", "colwise_rep"], Style(0, True)),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep"], Style(1, True)),
}
# A module of these styles stays whole, and does not keep its neighbours from being cut.
_COPIED = "replicate", "embedding_", "mla_kv_a_proj", "moe_tp_experts", "ep_", "sequence_parallel"


class TensorCuts:
    def __init__(self, model: nn.Module, rank: int, size: int) -> None:
        """Finds the layers to cut, and raises if one cannot be. It changes nothing."""
        self._rank, self._size = rank, size
        self._layers: list[tuple[nn.Module, Style]] = []
        self.plan: Plan = {}
        for name, module in model.named_modules():
            if type(module).__name__ == "PrefixEncoder":
                self._refuse(name, "makes keys and values for all heads; use LoRA or prompt tuning, or ZeRO-3")
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        heads = {_head_of(module) for module in model.modules()}
        for name, (parent, key, style) in _entries(model).items():
            layer = getattr(parent, key)
            if isinstance(layer, Tensor):
                self._cut_vector(name, parent, key)
            # The head may be tied to the embedding, so the ranks share out its rows and not its weight.
            elif layer not in heads and not (style.meets_whole and any(uses[id(p)] > 1 for p in layer.parameters())):
                self._cut_heads(parent, style)
                self._cut_layer(name, layer, style)
        if not self._layers:
            raise InputError(
                f'"{KEY}" is {size}, but {type(model).__name__} has no tp_plan that names its linear layers; give it '
                'one, such as tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, or use ZeRO-3'
            )

    def connect(self, model: nn.Module, axis: _C.Axis) -> None:
        for module in model.modules():
            if hasattr(type(module), "_tp_plan") and hasattr(vars(module).get("config"), "num_attention_heads"):
                _GatherAttentions(axis).run_after(module)
        for layer, style in self._layers:
            if style.dim == 1:
                _SumOutput(axis).run_after(layer)
            if style.meets_whole:
                _SplitInput(axis).run_before(layer) if style.dim == 1 else _GatherOutput(axis).run_after(layer)

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise InputError(f'"{KEY}" is {self._size}, but "{name}" {why}')

    def _cut_heads(self, parent: nn.Module, style: Style) -> None:
        config = vars(parent).get("config") if type(parent).__name__.endswith("Attention") else None
        for key in () if style.meets_whole else ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(config, key, None)) and heads % self._size:
                self._refuse(key, f"of {type(parent).__name__} is {heads}; use a size that divides that")
        # A norm of the queries or keys may have a row for each head, which the plans leave out.
        for norm in parent.children() if config and not style.meets_whole else ():
            if type(norm).__name__.endswith("Norm") and any(p.dim() == 2 for p in norm.parameters()):
                self.plan[norm] = Cuts(dict.fromkeys(dict(norm.named_parameters()), Cut(0, self._rank, self._size)))

    def _cut_vector(self, name: str, module: nn.Module, key: str) -> None:
        """Takes a parameter that has a value for each head."""
        if module.get_parameter(key).dim() != 1:
            self._refuse(name, "is a bare matrix, which Drawbar cannot cut; use ZeRO-3")
        self.plan.setdefault(module, Cuts()).parameters[key] = Cut(0, self._rank, self._size)

    def _cut_layer(self, name: str, layer: Any, style: Style) -> None:
        if type(layer).__module__ != "peft.tuners.lora.layer":
            return self._cut_linear(name, layer, style)
        if getattr(layer, "lora_variant", None) or any(factor.bias is not None for factor in layer.lora_B.values()):
            self._refuse(name, "has a variant of LoRA, such as DoRA or a bias; use plain LoRA, or ZeRO-3")
        for linear in layer.base_layer, *(layer.lora_A if style.dim == 1 else layer.lora_B).values():
            self._cut_linear(name, linear, style)

    def _cut_linear(self, name: str, layer: Any, style: Style) -> None:
        if (kind := type(layer)) is not nn.Linear or "weight" not in layer._parameters:
            self._refuse(
                name,
                f"is a {kind.__module__}.{kind.__name__}, and only torch's plain Linear can be cut, with or without "
                "LoRA; use ZeRO-3",
            )
        self._layers.append((layer, style))
        dim = style.dim
        attribute = ("out_features", "in_features")[dim]
        if (features := whole_size(layer, attribute)) % self._size:
            self._refuse(name, f"has {features} {attribute}; use a size that divides that")
        keys = ["weight", "bias"] if dim == 0 and layer.bias is not None else ["weight"]
        self.plan[layer] = Cuts(dict.fromkeys(keys, Cut(dim, self._rank, self._size)), {attribute: self._size})


def _head_of(module: nn.Module) -> object:
    return module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None  # type: ignore[operator]


def _entries(model: nn.Module) -> dict[str, tuple[nn.Module, str, Style]]:
    """Returns each layer or parameter that a plan cuts by its name, with its parent and its key in that.

    The children of one module fit together, so all stay whole if one has a style that is not known here.
    """
    found = {name: (parent, key, style) for name, parent, key, style in _planned(model)}
    unknown = {parent for parent, _, style in found.values() if style not in _STYLES and not style.startswith(_COPIED)}
    known = {
        (parent, key): (name, _STYLES[style])
        for name, (parent, key, style) in found.items()
        if style in _STYLES and parent not in unknown and "experts" not in name.split(".")
    }
    return {name: (parent, key, style) for (parent, key), (name, style) in known.items()}


def _planned(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, str]]:
    for prefix, owner in model.named_modules():
        plans = (vars(owner).get(name, getattr(type(owner), name, None)) for name in ("tp_plan", "_tp_plan"))
        plan = next((plan for plan in plans if isinstance(plan, dict)), None)
        if not plan:
            continue
        # Each pattern is a group, so the match tells which it is. A star stands for a number.
        patterns = re.compile("|".join("(" + re.escape(key).replace(r"\*", r"\d+") + ")" for key in plan))
        for path, parent in owner.named_modules():
            for key in *parent._modules, *parent._parameters:
                name = f"{path}.{key}".lstrip(".").replace("_orig_mod.", "")
                if (match := patterns.fullmatch(name)) and match.lastindex and getattr(parent, key) is not None:
                    yield f"{prefix}.{name}".lstrip("."), parent, key, list(plan.values())[match.lastindex - 1]


@dataclass(eq=False)
class _SumOutput(Exchange):
    axis: _C.Axis

    def __call__(self, layer: Any, _args: Any, _kwargs: Any, output: Tensor) -> Tensor:
        # Every rank has added the whole bias.
        if (bias := layer.bias) is not None:
            output = output.sub(bias.to(output.dtype), alpha=1 - 1 / self.axis.size)
        return self.axis.sum(output)


@dataclass(eq=False)
class _GatherOutput(Exchange):
    axis: _C.Axis

    def __call__(self, layer: Any, _args: Any, _kwargs: Any, output: Tensor) -> Tensor:
        return self.axis.gather(output, output.dim() - 1, [output.shape[-1]] * self.axis.size)


@dataclass(eq=False)
class _GatherAttentions(Exchange):
    """Gives `output_attentions` all heads."""

    axis: _C.Axis

    def __call__(self, model: Any, _args: Any, _kwargs: Any, output: Any) -> None:
        if isinstance(output, dict) and output.get("attentions"):
            own = model.config.num_attention_heads // self.axis.size
            output["attentions"] = tuple(
                self.axis.gather(one, 1, [own] * self.axis.size) if one is not None and one.shape[1] == own else one
                for one in output["attentions"]
            )


@dataclass(eq=False)
class _SplitInput(Exchange):
    axis: _C.Axis

    def __call__(self, layer: Any, args: Any, kwargs: Any) -> Any:
        return (args[0].chunk(self.axis.size, -1)[self.axis.rank], *args[1:]), kwargs
