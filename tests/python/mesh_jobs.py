"""Small models of transformers on a mesh of 4 ranks, and the same in one PyTorch process."""

import functools

import torch
import torch.distributed as dist
from support import SGD, assert_close, mean_over_ranks, seeded
from trainer_jobs import hf

import drawbar

WAYS = {
    "hybrid": {},
    "sequence": {"sequence_parallel_size": 2},
    "tensor": {"tensor_parallel": {"autotp_size": 2}},
    "expert": {"expert_parallel": {"enabled": True, "autoep_size": 2}},
}
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
FAMILIES = {
    "llama": hf.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "qwen3_moe": hf.Qwen3MoeConfig(**SIZES, **HEADS, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
    "mixtral": hf.MixtralConfig(**SIZES, **HEADS, num_local_experts=4, output_router_logits=True, sliding_window=4),
    "deepseek": hf.DeepseekV3Config(
        **SIZES,
        **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 4},
        **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 8},
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    ),
    "ergo": hf.ErgoConfig(**SIZES, **HEADS, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
    "beam": hf.BeamConfig(**SIZES, **HEADS, layer_types=["sliding_attention", "full_attention"], sliding_window=4),
    "phi3": hf.Phi3Config(**SIZES, **HEADS, pad_token_id=0, bos_token_id=1, eos_token_id=2),
}
LORA = {"target_modules": ["q_proj", "v_proj", "o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
ROWS, LENGTH, STEPS = 8, 11, 3  # no size divides the length
TOLERANCE = 1e-5


def make(family, adapts=None, **options):
    """`adapts` has the options of LoRA."""

    def build():
        model = hf.AutoModelForCausalLM.from_config(
            type(FAMILIES[family]).from_dict(FAMILIES[family].to_dict()), **options
        )
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.2)
        if adapts is None:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **adapts))

    return seeded(build)


@functools.cache
def batches(layout="padded"):
    """The labels are at the rows' ends, so a sequence's first piece has none. The rows have unequal numbers."""
    tokens = seeded(lambda: torch.randint(3, 37, (STEPS, ROWS, LENGTH)), 1)
    lengths, time = seeded(lambda: torch.randint(8, LENGTH + 1, (STEPS, ROWS, 1)), 2), torch.arange(LENGTH)
    if layout == "packed":
        positions = torch.where(time < lengths - 4, time, time - lengths + 4)
        columns = {"position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    else:
        columns = {
            "attention_mask": (time < lengths).long(),
            "labels": tokens.masked_fill((time < 7) | (time >= lengths), -100),
        }
    columns["input_ids"] = tokens
    return [{key: values[step] for key, values in columns.items()} | {"use_cache": False} for step in range(STEPS)]


def micro_batches(batch, count):
    return [
        {key: value.chunk(count)[index] if torch.is_tensor(value) else value for key, value in batch.items()}
        for index in range(count)
    ]


def config_for(ways, stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 1024} | (
        {"stage3_param_persistence_threshold": 20} if stage == 3 else {}
    )
    zero |= {"zero_hpz_partition_size": 2} if "hybrid" in ways else {}
    keys = {key: value for way in ways for key, value in WAYS[way].items()}
    return {
        "train_batch_size": ROWS,
        "gradient_clipping": 0.5,
        "zero_optimization": zero,
        "optimizer": SGD,
        **keys,
        **more,
    }


def start(model, ways, stage, make_optimizer=None, **more):
    config = config_for(ways, stage, **more)
    optimizer = make_optimizer and config.pop("optimizer") and make_optimizer(model.parameters())
    return drawbar.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, given):
    """Returns each step's loss and norm."""
    steps, figures = engine.gradient_accumulation_steps(), []
    for batch in given:
        own = micro_batches(batch, engine.dp_world_size * steps)[
            dist.get_rank(engine.data_parallel_group) :: engine.dp_world_size
        ]
        total = 0
        for micro_batch in own:
            total += engine.backward(engine(**micro_batch).loss).detach()
            engine.step()
        figures.append([mean_over_ranks(total), engine.get_global_grad_norm()])
    return figures


def train_alone(model, given, parts, make_optimizer=None):
    """A step's loss is the mean over `parts` micro-batches."""
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, figures = make_optimizer(trained) if make_optimizer else torch.optim.SGD(trained, **SGD["params"]), []
    for batch in given:
        optimizer.zero_grad()
        loss = sum(model(**one).loss for one in micro_batches(batch, parts)) / parts
        loss.backward()
        figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, 0.5).item()])
        optimizer.step()
    return figures


def assert_weights(engine, expected, tolerance=TOLERANCE):
    """All ranks fail together, so that none waits for the others."""
    state = [engine.full_state_dict(torch.float32)]
    dist.broadcast_object_list(state)
    assert_close(state[0], dict(expected), tolerance)


def check(build, ways, stage, given=None, make_optimizer=None, **more):
    """Holds the losses, the norms and the weights to those of one process. Returns the engine and the reference."""
    engine, reference, given = start(build(), ways, stage, make_optimizer, **more), build(), given or batches()
    expected = train_alone(
        reference, given, engine.dp_world_size * engine.gradient_accumulation_steps(), make_optimizer
    )
    torch.testing.assert_close(train(engine, given), expected, rtol=TOLERANCE, atol=0)
    assert_weights(engine, reference.state_dict())
    return engine, reference
