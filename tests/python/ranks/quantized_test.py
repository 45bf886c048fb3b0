"""LoRA on a base that bitsandbytes has quantized gives one process's results, with the base sharded as bytes."""

import copy
import functools
import gc
import subprocess
from pathlib import Path

import bitsandbytes as bits
import pytest
import torch
import torch.distributed as dist
from processes import PACKAGE
from safetensors.torch import load_file
from support import (
    SGD,
    assert_close,
    config_for,
    fused_report,
    on_first_rank,
    savings,
    seeded,
    sgd,
    train,
    train_alone,
)
from torch import nn
from trainer_jobs import BATCHES, LLAMA, hf, logged, saved, sft_trainer, train_reference
from verifying import verdict_of

import drawbar
from drawbar._zero.guard import is_sharded

import peft  # isort: skip

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "nf4": NF4,
    "fp4, nested, in bf16": {
        "load_in_4bit": True,
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_quant_storage": "bfloat16",
    },
    "nf4 in fp32": NF4 | {"bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}
LORA = functools.partial(peft.LoraConfig, r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False)


@pytest.fixture
def quantized(shared_folder):
    """Returns a function that loads the base, or another one, and adds adapters."""
    saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    other = seeded(lambda: hf.AutoModelForCausalLM.from_config(LLAMA), 1)
    other.save_pretrained(shared_folder / "other", is_main_process=dist.get_rank() == 0)
    dist.barrier()

    def load(kind, name="base"):
        config = hf.BitsAndBytesConfig(**FORMATS[kind])
        base = hf.AutoModelForCausalLM.from_pretrained(shared_folder / name, quantization_config=config)
        return seeded(lambda: peft.get_peft_model(base, LORA())).train()

    return load


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def start(model, stage, **more):
    config = config_for(stage, optimizer=SGD)
    config["zero_optimization"] |= more.pop("zero", {})
    return drawbar.initialize(model=model, model_parameters=trained(model), config=config | more)[0]


def first_layer(model):
    return model.get_base_model().model.layers[0].mlp.up_proj


def bytes_of(state):
    return {name: values.flatten().view(torch.uint8) for name, values in state.items() if "lora" not in name}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_sharded_base_trains_resumes_and_merges_as_in_one_process(kind, fused, quantized, shared_folder):
    reference = quantized(kind)
    expected = train_alone(reference, sgd(trained(reference)), BATCHES[:4])
    nvme = {"offload_param": {"device": "nvme", "nvme_path": str(shared_folder / "swap")}} if fused else {}
    engine = start(quantized(kind), 3, fused_layers=fused, zero=nvme, activation_checkpointing={"enabled": not fused})
    layer = first_layer(engine.module)
    assert is_sharded(layer.weight)
    assert is_sharded(layer.state.SCB if kind == "int8" else layer.weight.quant_state.absmax)
    losses = train(engine, BATCHES[:2])
    if fused and kind != "int8":
        assert fused_report(engine).startswith("ran fused: 14 4-bit linear")
    engine.save_checkpoint(shared_folder / "run")

    # The scales come with the checkpoint too, so another base does not matter.
    for stage in 1, 3:
        engine = start(quantized(kind, "other"), stage, fused_layers=fused)
        engine.load_checkpoint(shared_folder / "run")
        assert_close(losses + train(engine, BATCHES[2:4]), expected)
    if (state := engine.full_state_dict()) is not None:
        assert_close(bytes_of(state), bytes_of(reference.state_dict()), 0)
    merged, expected = engine.module.merge_and_unload(), reference.merge_and_unload()
    assert_close(merged(**BATCHES[4]).loss, expected(**BATCHES[4]).loss, 1e-3)


def test_rank_0s_scales_win_with_its_weights(quantized):
    reference = quantized("nf4")
    engine = start(quantized("nf4", "other" if dist.get_rank() else "base"), 2)
    assert_close(train(engine, BATCHES[:2]), train_alone(reference, sgd(trained(reference)), BATCHES[:2]))


def test_a_checkpoint_without_scales_loads_strictly(quantized, shared_folder, monkeypatch):
    with monkeypatch.context() as earlier_release:
        for module in drawbar._engine.model, drawbar._zero.units:
            earlier_release.setattr(module, "scales_of", lambda _: ())
        engine = start(quantized("nf4"), 2)
        train(engine, BATCHES[:1])
        engine.save_checkpoint(shared_folder / "run")
    resumed = start(quantized("nf4"), 3)
    resumed.load_checkpoint(shared_folder / "run")
    assert_close(train(resumed, BATCHES[1:3]), train(engine, BATCHES[1:3]))


def test_an_export_casts_no_packed_weight_and_no_scale(quantized, shared_folder):
    expected = bytes_of(quantized("fp4, nested, in bf16").state_dict())
    start(quantized("fp4, nested, in bf16"), 3).save_checkpoint(shared_folder / "run")
    command = [PACKAGE / "bin/drawbar", "export", shared_folder / "run", shared_folder / "out", "--dtype=fp16"]
    on_first_rank(lambda: subprocess.run(command, check=True, env={}))
    found = bytes_of(load_file(shared_folder / "out/model.safetensors"))
    names = [name for name in expected if name.endswith(("up_proj.weight", "absmax"))]
    assert len(names) > 10
    assert all(found[name].equal(expected[name]) for name in names)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_sharded_base_can_be_copied_run_while_gathered_and_verified(kind, quantized):
    expected = quantized(kind)(**BATCHES[0]).loss
    engine = start(quantized(kind), 3)
    assert_close(copy.deepcopy(engine.module)(**BATCHES[0]).loss, expected)
    with drawbar.GatheredParameters(engine.parameters()), torch.no_grad():
        assert_close(engine(**BATCHES[0]).loss, expected)
    assert_close(engine(**BATCHES[0]).loss, expected)
    assert drawbar._C.is_lazy(first_layer(engine.module).weight)
    verdict = verdict_of(lambda: train(start(quantized(kind), 3), BATCHES))
    assert verdict.holds, str(verdict)


def test_no_tensor_keeps_the_models_file_mapped(quantized, shared_folder):
    deep = seeded(
        lambda: hf.AutoModelForCausalLM.from_config(type(LLAMA)(**LLAMA.to_dict() | {"num_hidden_layers": 8}))
    )
    deep.save_pretrained(shared_folder / "deep", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    quantized("nf4", "deep").unload().save_pretrained(shared_folder / "packed", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    engine = start(quantized("nf4", "packed"), 3)
    gc.collect()
    assert is_sharded(first_layer(engine.module).weight)
    assert str(shared_folder / "packed") not in Path("/proc/self/maps").read_text()


def test_trl_trains_qlora_at_stage_3_and_saves_the_adapter(quantized, shared_folder):
    reference = quantized("nf4")
    expected = train_reference(reference)
    trainer = sft_trainer(shared_folder, 3, model=lambda: quantized("nf4"))
    trainer.train()
    assert_close(logged(trainer, "loss"), expected)
    assert is_sharded(first_layer(trainer.model).weight)
    assert savings(trainer.model_wrapped).startswith("skipped the padding")
    trainer.save_model(shared_folder / "tuned")
    dist.barrier()
    assert_close(
        load_file(shared_folder / "tuned/adapter_model.safetensors"), peft.get_peft_model_state_dict(reference)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("outputs", "inputs", "blocksize"), [(5, 2, 64), (7, 150, 64), (700, 4200, 128), (4200, 300, 64)]
)
@pytest.mark.parametrize(("code", "nested"), [("nf4", False), ("fp4", True)])
def test_the_fused_layer_equals_bitsandbytes_own(code, nested, outputs, inputs, blocksize, dtype):
    """The large ones take several tiles, in forward or in backward. In all, blocks span rows."""
    weight, bias, x, given = seeded(
        lambda: list(map(torch.randn, [(outputs, inputs), (outputs,), (2, 3, inputs), (2, 3, outputs)]))
    )
    packed, state = bits.functional.quantize_4bit(
        weight.to(dtype), blocksize=blocksize, compress_statistics=nested, quant_type=code
    )
    more = (state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize) if nested else None
    x, bias = (one.to(dtype).requires_grad_() for one in (x, bias))
    fused = drawbar._C.FusedOperations(drawbar._C.Config.parse("{}", "config"), 0)
    y = fused.linear_4bit(x, bias, packed.view(outputs, -1), state.code, state.absmax, blocksize, more)
    expected = nn.functional.linear(x.float(), bits.functional.dequantize_4bit(packed, state).float(), bias.float())
    tolerance = {
        "rtol": 0.01 if dtype == torch.bfloat16 else 1e-5,
        "atol": 1e-3 if dtype == torch.float32 else 0.02,
        "check_dtype": False,
    }
    torch.testing.assert_close(y, expected, **tolerance)
    of_expected = torch.autograd.grad(expected, (x, bias), given.to(dtype).float())
    # With a graph, the gradients come from the formula in LibTorch's operations.
    for creates_graph in False, dtype == torch.float32:
        found = torch.autograd.grad(y, (x, bias), given.to(dtype), retain_graph=True, create_graph=creates_graph)
        torch.testing.assert_close(found, of_expected, **tolerance)


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int16, torch.int32, torch.int64, torch.bool, torch.float8_e4m3fn, torch.float64]
)
def test_a_frozen_weight_of_any_dtype_is_sharded_and_saved_as_it_is(dtype, shared_folder):
    class Coded(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.codes = nn.Parameter(torch.randn(6, 6).mul(3).to(dtype), requires_grad=False)

        def forward(self, x):
            return super().forward(x @ self.codes.float() / 9)

    make = functools.partial(seeded, lambda: nn.Sequential(Coded(), Coded()))
    x = seeded(lambda: torch.randn(6, 6))
    engine = start(make(), 3)
    assert is_sharded(engine.module[0].codes)
    engine.save_checkpoint(shared_folder)
    other = start(make(1), 3)
    other.load_checkpoint(shared_folder)
    assert_close(other(x), make()(x), 1e-6)
