"""Says what the classes of each model family compute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Plugin:
    """A layer's forward as an operation of a layer plugin, which gets the layer's input and then its `tensors`."""

    name: str
    operation: str
    tensors: Sequence[str] = ()  # the names of the layer's parameters or buffers
    params: Mapping[str, Any] = field(default_factory=dict)  # the plugin's options


# A block mixes tokens only in its attention, and a tokenwise layer not at all. Neither has a fused form.
BLOCK, TOKENWISE = "block", "tokenwise"


def _in_transformers(name: str) -> str:
    return f"transformers.models.{name}.modeling_{name}"


def _like_llama(prefix: str) -> dict[str, str | Plugin]:
    return {f"{prefix}DecoderLayer": BLOCK, f"{prefix}RMSNorm": "rms_norm", f"{prefix}MLP": "swiglu"}


# Maps the name of a Python module to the classes in it, and each of those to what it computes.
FAMILIES: dict[str, dict[str, str | Plugin]] = {
    "torch.nn.modules.activation": dict.fromkeys(["GELU", "ReLU", "SiLU", "Tanh"], TOKENWISE),
    "torch.nn.modules.container": dict.fromkeys(["ModuleDict", "ModuleList", "ParameterDict", "Sequential"], TOKENWISE),
    "torch.nn.modules.dropout": {"Dropout": TOKENWISE},
    "torch.nn.modules.linear": {"Linear": "linear", "Identity": TOKENWISE},
    "torch.nn.modules.normalization": {"LayerNorm": "layer_norm", "RMSNorm": TOKENWISE},
    "torch.nn.modules.sparse": {"Embedding": TOKENWISE},
    "bitsandbytes.nn.modules": {"Linear4bit": "linear_4bit"},
    "peft.tuners.lora.bnb": {"Linear4bit": TOKENWISE},
    "peft.tuners.lora.dora": {"DoraLinearLayer": TOKENWISE},
    "peft.tuners.lora.layer": {"Linear": TOKENWISE},
    "peft.utils.other": {"ModulesToSaveWrapper": TOKENWISE},
    "transformers.activations": {
        "GELUActivation": TOKENWISE,
        "GELUTanh": "gelu_tanh",
        "NewGELUActivation": "gelu_tanh",
        "SiLUActivation": TOKENWISE,
    },
    "transformers.pytorch_utils": {"Conv1D": "conv1d"},
    _in_transformers("bert"): {"BertLayer": BLOCK},
    _in_transformers("gemma3"): {"Gemma3DecoderLayer": BLOCK, "Gemma3RMSNorm": "zero_centered_rms_norm"},
    _in_transformers("gpt2"): {"GPT2Block": BLOCK},
    _in_transformers("llama"): _like_llama("Llama"),
    _in_transformers("mistral"): _like_llama("Mistral"),
    _in_transformers("qwen2"): _like_llama("Qwen2"),
    _in_transformers("qwen3"): _like_llama("Qwen3"),
    _in_transformers("qwen3_moe"): _like_llama("Qwen3Moe"),
    _in_transformers("roberta"): {"RobertaLayer": BLOCK},
    _in_transformers("smollm3"): _like_llama("SmolLM3"),
    _in_transformers("xlm_roberta"): {"XLMRobertaLayer": BLOCK},
}


def entry_of(kind: type) -> str | Plugin | None:
    """Returns what the table says of this very class. A subclass may compute something else."""
    return FAMILIES.get(kind.__module__, {}).get(kind.__qualname__)
