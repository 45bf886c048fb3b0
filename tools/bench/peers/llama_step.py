"""Times transformers' Llama under PyTorch or DeepSpeed, or under Drawbar if `drawbar as-deepspeed` runs this.

With "+lora" after a name from llamas.json, only adapters of rank 8 train.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import training
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.integrations import HfDeepSpeedConfig


def make_model(sizes: dict[str, int], has_adapters: bool, config: dict[str, Any] | None) -> Any:
    # At stage 3, transformers makes the model under zero.Init for as long as this object lives.
    _announcement = config and HfDeepSpeedConfig(config)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, use_cache=False))
    if not has_adapters:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def loss(model: Any, tokens: torch.Tensor, _targets: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def workload(llama: dict[str, Any], has_adapters: bool) -> training.Workload:
    make = partial(make_model, llama["config"], has_adapters)
    return training.Workload(make, loss, llama["context"], llama["batch"], rate=1e-4, warm_up_steps=2)


if __name__ == "__main__":
    llamas = json.loads(Path(__file__).with_name("llamas.json").read_text())
    training.main({name + end: workload(llamas[name], bool(end)) for name in llamas for end in ("", "+lora")})
