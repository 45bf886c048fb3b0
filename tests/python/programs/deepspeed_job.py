"""A small job that runs alike on DeepSpeed and on the stand-in. DeepSpeed has written tests/fixtures/deepspeed with it.

    torchrun --nproc-per-node RANKS deepspeed_job.py FOLDER VARIANT...

A variant is a stage with words for what else it has, such as 2-fp16. Each gets a subfolder with a checkpoint after
three updates, and `expected.pt` with what DeepSpeed had then and how it went on. Two words do nothing here: "on4" says
that it ran on 4 ranks instead of 2, and "universal" that it went through DeepSpeed's ds_to_universal afterwards.
"""

import argparse
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

BATCH, WORDS, WIDTH = 12, 11, 6
CLIENT_STATE = {"epoch": 7, "args": argparse.Namespace(out=Path("run")), "best": torch.tensor([0.5])}


class Model(nn.Module):
    """It has tied and frozen weights, a buffer that changes, and sizes that no number of ranks divides."""

    def __init__(self, ep_size):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.frozen = nn.Linear(WIDTH, 7, bias=False).requires_grad_(False)
        self.hidden = nn.Linear(7, WIDTH)
        self.moe = (
            MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, ep_size, drop_tokens=False, use_rts=False) if ep_size else None
        )
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, tokens):
        self.calls += 1
        states = self.hidden(self.frozen(self.embedding(tokens)).tanh()) * (1 + self.calls / 8)
        if self.moe:
            states = states + self.moe(states)[0]
        return F.cross_entropy(self.head(states).float().flatten(0, 1), (3 * tokens.flatten() + 1) % WORDS)


def start(variant, stage=None, seed=0, ep_size=2, **more):
    own_stage, *words = variant.split("-")
    stage = int(own_stage) if stage is None else stage
    torch.manual_seed(seed)
    model = Model(ep_size if "moe" in words else 0)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "sub_group_size": 20, "reduce_bucket_size": 500}
    zero |= {"round_robin_gradients": "robin" in words, "elastic_checkpoint": "elastic" in words}
    zero |= {"parameter_alignment": True} if "aligned" in words and not is_drawbar() else {}
    zero |= {"offload_optimizer": {"device": "cpu"}} if "offload" in words else {}
    config = {"train_batch_size": BATCH, "gradient_clipping": 0, "zero_optimization": zero, **more}
    config |= {"zero_allow_untested_optimizer": True, "bf16": {"enabled": "bf16" in words}}
    config["fp16"] = {"enabled": "fp16" in words, "initial_scale_power": 10, "loss_scale_window": 4, "hysteresis": 1}
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1], "name": "matrices"}]
    groups += [{"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0, "name": "biases"}]
    if "moe" in words:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    if kind := next(
        (kind for word, kind in (("sgd", torch.optim.SGD), ("rms", torch.optim.RMSprop)) if word in words), None
    ):
        optimizer = kind(groups, lr=0.02, momentum=0.9, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    options = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1} | (
        {} if {"fused", "offload"} & {*words} else {"torch_adam": True}
    )
    config["optimizer"] = {"type": "AdamW", "params": options}
    schedule = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 2, "total_num_steps": 12}
    config["scheduler"] = {"type": "WarmupDecayLR", "params": schedule}
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def is_drawbar():
    return hasattr(deepspeed, "__drawbar_version__")


def train(engine, steps):
    """Returns each step's loss, learning rate and loss scale. In fp16 the second step overflows."""
    records = []
    for _ in range(steps):
        tokens = torch.randint(WORDS, (BATCH, 4), generator=torch.Generator().manual_seed(engine.global_steps))
        scale = float(engine.optimizer.loss_scale) if is_drawbar() and engine.fp16_enabled() else 1.0
        if engine.fp16_enabled() and not is_drawbar():
            scale = float(getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale)
        rate = engine.get_lr()[0]
        loss = engine(tokens.chunk(dist.get_world_size())[dist.get_rank()])
        engine.backward(loss * (1e6 if engine.fp16_enabled() and engine.global_steps == 1 else 1))
        engine.step()
        dist.all_reduce(total := loss.detach().double())
        records.append({"loss": total.item() / dist.get_world_size(), "lr": rate, "scale": scale})
    return records


def masters_and_state(engine, keys):
    named = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    return {
        name: {"master": safe_get_full_fp32_param(p), **{key: safe_get_full_optimizer_state(p, key) for key in keys}}
        for name, p in named
    }


def write(folder, variant):
    engine = start(variant)
    train(engine, 4 if "fp16" in variant else 3)
    engine.save_checkpoint(folder, client_state=CLIENT_STATE)
    keys = ["momentum_buffer"] if "sgd" in variant or "rms" in variant else ["exp_avg", "exp_avg_sq"]
    # DeepSpeed has no way to read these without ZeRO, and gives wrong ones for these options.
    is_readable = variant[0] != "0" and not {"moe", "robin", "offload"} & {*variant.split("-")}
    if is_readable and variant[0] != "3":
        # DeepSpeed links its views of the state when only the first group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = masters_and_state(engine, keys) if is_readable else None
    expected = {"state": state, "steps": engine.global_steps, "records": train(engine, 4)}
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")
        for script in folder.glob("zero_to_*.py"):
            script.unlink()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    # DeepSpeed would refuse fp16 on a CPU that has no instructions for it.
    accelerator = deepspeed.get_accelerator()
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float, torch.half, torch.bfloat16]
    for name in sys.argv[2:]:
        write(Path(sys.argv[1], name), name)
