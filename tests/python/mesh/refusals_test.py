"""What a mesh refuses, on all ranks and by name."""

import peft
import pytest
import torch.distributed as dist
from mesh_jobs import HEADS, SIZES, WAYS, batches, hf, make, start
from support import Regression

import drawbar

FOUR_EXPERTS = {"expert_parallel": {"enabled": True, "autoep_size": 4}}
CASES = {
    '"sequence_parallel_size" is 3, which does not divide the 4 ranks': (Regression, {"sequence_parallel_size": 3}),
    "the 2 ranks that tensor parallelism leaves": (
        Regression,
        {"sequence_parallel_size": 4, "tensor_parallel": {"autotp_size": 2}},
    ),
    'mics_shard_size" is 3': (Regression, {"zero_optimization": {"stage": 3, "mics_shard_size": 3}}),
    '"num_key_value_heads" of LlamaAttention is 2': (lambda: make("llama"), {"tensor_parallel": {"autotp_size": 4}}),
    "has 2 attention heads": (
        lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, num_attention_heads=2)),
        {"sequence_parallel_size": 4},
    ),
    "has 6 experts": (lambda: hf.MixtralModel(hf.MixtralConfig(**SIZES, **HEADS, num_local_experts=6)), FOUR_EXPERTS),
    "LlamaForCausalLM has no experts": (lambda: make("llama"), FOUR_EXPERTS),
    "Regression has no tp_plan": (Regression, {"tensor_parallel": {"autotp_size": 2}}),
    "Regression is no transformer": (Regression, {"sequence_parallel_size": 2}),
    "is a Lfm2ShortConv": (
        lambda: hf.Lfm2Model(hf.Lfm2Config(**SIZES, **HEADS, full_attn_idxs=[1])),
        {"sequence_parallel_size": 2},
    ),
    "NemotronDecoderLayer does not pass its keywords on": (
        lambda: hf.NemotronModel(hf.NemotronConfig(**SIZES, **HEADS)),
        {"sequence_parallel_size": 2},
    ),
    "peft.tuners.ia3.layer.Linear": (lambda: peft.get_peft_model(make("llama"), peft.IA3Config()), WAYS["tensor"]),
    "makes keys and values for all heads": (
        lambda: peft.get_peft_model(make("llama"), peft.PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=2)),
        WAYS["tensor"],
    ),
    "a variant of LoRA": (lambda: make("llama", {"use_dora": True}), {"tensor_parallel": {"autotp_size": 2}}),
}


@pytest.mark.parametrize("message", CASES)
def test_a_size_or_a_model_that_does_not_fit(message):
    build, keys = CASES[message]
    with pytest.raises(drawbar.InputError, match=message):
        start(build(), [], 0, **keys)


@pytest.mark.parametrize("way", ["sequence", "tensor"])
@pytest.mark.parametrize("change", [lambda rows: rows[:, 1:], lambda rows: rows.flip(0)], ids=["shape", "values"])
def test_ranks_of_a_group_with_different_samples(way, change):
    engine, rows = start(make("llama"), [way], 3), batches()[0]["input_ids"]
    with pytest.raises(drawbar.InputError, match="have got different samples"):
        engine(change(rows) if dist.get_rank() % 2 else rows)
    engine.backward(engine(rows, labels=rows).loss)
