"""`drawbar plan`, `"stage": "auto"`, the estimate's activations, and the advice when memory runs out."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import SGD, Regression, assert_close, config_for, seeded
from trainer_jobs import (
    LLAMA,
    SAMPLES,
    arguments,
    auto_config,
    check_evaluation_and_saving,
    hf,
    logged,
    reset_clients,
    saved,
    train_reference,
)

import drawbar
from drawbar._memory import automatic, command, estimate
from drawbar._memory.hollow import PeakCounter
from drawbar._memory.machine import parse_bytes

GB = 10**9
# It has 32 million parameters in each of its 2 blocks, and as many in its embedding and head together.
WIDE = {"hidden_size": 2000, "intermediate_size": 2667, "num_attention_heads": 20, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def fixed_process(monkeypatch):
    """This process has run other tests, so its size is left out."""
    monkeypatch.setattr(estimate, "resident_bytes", lambda: 0)
    yield
    reset_clients()


@pytest.fixture
def plan(tmp_path, capsys):
    hf.LlamaConfig(**WIDE, vocab_size=8000, use_cache=False).save_pretrained(tmp_path)

    def run(memory, config=None, **options):
        (tmp_path / "start.json").write_text(json.dumps(config))
        start = str(tmp_path / "start.json") if config else ""
        request = command.Request(str(tmp_path), start, memory, "", "", 4, 1, 16, 0, 0, 0, 0)._replace(**options)
        status = command.main(request)
        out, table = capsys.readouterr()
        assert status == (0 if out else 2)
        return out and json.loads(out), table

    return run


def test_a_smaller_budget_changes_only_what_leaves_the_result_alone(plan):
    """On 4 ranks, AdamW in fp32 takes 7 bytes for each of 96 million parameters at stage 2, and 4 with NVMe."""
    start = {"train_batch_size": 8, "gradient_clipping": 0.5, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}
    roomy, table = plan("10GB", start | {"gradient_accumulation_steps": 2})
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    assert roomy == start | batch | {"zero_optimization": {"stage": 2}}
    assert "weights        0.38 GB" in table
    assert "optimizer      0.19 GB" in table
    tight = plan("0.7GB", start)[0]
    assert tight["zero_optimization"]["offload_optimizer"] == {"device": "nvme", "nvme_path": "drawbar-swap"}
    assert tight | {"zero_optimization": {"stage": 2}} == roomy


def test_the_least_budget_that_an_error_names_has_a_plan(plan):
    config, error = plan("200MB", tokens=2048, batch=8)
    assert config == ""
    least = error.partition("The least that would is ")[2].partition(",")[0]
    config = plan(least, tokens=2048, batch=8)[0]
    assert (config["train_micro_batch_size_per_gpu"], config["train_batch_size"]) == (1, 8)
    assert config["activation_checkpointing"] == {"enabled": True}
    assert plan(f"{parse_bytes(least) / GB - 0.02}GB", tokens=2048, batch=8)[0] == ""


def test_a_plan_takes_the_way_of_the_mesh_that_its_job_needs(plan, tmp_path):
    # Stage 1 exchanges once a step anyway, so hybrid sharding is for a budget that stage 1 does not fit.
    assert plan("2GB", hosts=2, batch=64, tokens=1024)[0]["zero_optimization"] == {"stage": 1}
    zero = plan("1.55GB", hosts=2, batch=64, tokens=1024)[0]["zero_optimization"]
    assert zero == {"stage": 2, "zero_hpz_partition_size": 2}
    small = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 1000}
    hf.LlamaConfig(**small, num_hidden_layers=16, max_position_embeddings=1 << 15).save_pretrained(tmp_path)
    assert plan("0.8GB", tokens=1 << 15)[0]["sequence_parallel_size"] == 4
    hf.MixtralConfig(**small, num_hidden_layers=2, num_key_value_heads=4, num_local_experts=32).save_pretrained(
        tmp_path
    )
    assert plan("10GB", hosts=2)[0]["expert_parallel"] == {"enabled": True, "autoep_size": 4}


def test_lora_a_4_bit_base_and_a_gpu_count(plan):
    pytest.importorskip("bitsandbytes")
    # The blocks take half a byte for each weight, and a sixteenth for its scale. The adapters take 2 MB.
    assert "weights        0.17 GB" in plan("10GB", lora_rank=8, is_4_bit=1)[1]
    config, table = plan("2.35GB", is_on_gpu=1)
    assert config["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert "process        1.61 GB" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [({"memory": "1.5"}, "a number and a unit"), ({"memory": "1GB", "model": "/"}, "/: cannot read a model's config")],
)
def test_bad_input_is_an_error(plan, options, message):
    assert message in plan(**options)[1]


def test_a_4_bit_t5_has_a_plan_and_too_many_tokens_are_an_error(plan, tmp_path):
    hf.T5Config(
        d_model=64, d_ff=64, num_layers=1, decoder_start_token_id=0, architectures=["T5ForConditionalGeneration"]
    ).save_pretrained(tmp_path)
    assert plan("10GB", lora_rank=2, is_4_bit=1)[0]
    hf.BertConfig(num_hidden_layers=1, architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    assert "lower --tokens" in plan("10GB", tokens=513)[1]


def test_the_estimate_has_an_lstms_gates():
    """Backward needs four gates, the cell and the output of each position."""
    batch = {"input": torch.zeros(20, 32, 64)}
    assert (
        drawbar.estimate_memory(torch.nn.LSTM(64, 64), config_for(0), 3, batch).activations > 6 * batch["input"].nbytes
    )


def test_the_command_prints_only_the_config(tmp_path):
    if dist.get_rank() == 0:
        LLAMA.save_pretrained(tmp_path)
        options = "--ranks=2", "--memory=3GiB", "--tokens=8", "--batch=6", "--dtype=bf16"
        printed = subprocess.check_output([sys.executable, "-m", "drawbar", "plan", tmp_path, *options], text=True)
        assert json.loads(printed).items() >= {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}}.items()


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_estimate_has_the_activations_of_a_real_pass(monkeypatch, is_fused, recomputes):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 6, "num_attention_heads": 2}
    model = seeded(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=500, use_cache=False)))
    rows = seeded(lambda: torch.randint(500, (2, 256)))
    config = config_for(2, optimizer=SGD, fused_layers=is_fused, activation_checkpointing={"enabled": recomputes})
    del config["zero_optimization"]["reduce_bucket_size"]
    expected = drawbar.estimate_memory(model, config, 3, {"input_ids": rows, "labels": rows}).activations
    engine = drawbar.initialize(model=model, config=config)[0]
    # The counter now watches the plugin's own operations, on real values.
    monkeypatch.setattr(PeakCounter, "_result_of", lambda _, operation, args, kwargs, __: operation(*args, **kwargs))
    with PeakCounter([]) as counter:
        engine.backward(engine(input_ids=rows, labels=rows).loss)
    assert expected == pytest.approx(counter.peak, rel=0.1)


@pytest.mark.parametrize(("budget", "stage"), [(10 * GB, 1), (0, 3)])
def test_trainer_trains_and_saves_at_the_stage_that_fits(shared_folder, monkeypatch, budget, stage):
    """With accumulation, stage 1 is the fastest, since it reduces once in a step."""
    monkeypatch.setattr(automatic, "_budget", lambda job: budget)
    reference = saved(
        shared_folder, hf.AutoModelForCausalLM, deep := type(LLAMA)(**LLAMA.to_dict() | {"num_hidden_layers": 8})
    )
    expected = train_reference(reference)
    config = auto_config("auto")
    config["zero_optimization"] |= {"planned_tokens": 8, "stage3_gather_16bit_weights_on_model_save": False}
    args = arguments(shared_folder, config)
    model = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base", config=deep)
    trainer = hf.Trainer(model, args, train_dataset=SAMPLES, eval_dataset=SAMPLES[-6:])
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    assert_close(logged(trainer, "loss"), expected)
    assert b"drawbar" not in pickle.dumps(args.deepspeed_plugin.zero_stage)
    check_evaluation_and_saving(trainer, reference, shared_folder)


def test_auto_leaves_half_of_the_memory_to_activations_that_it_cannot_tell(monkeypatch):
    def stage_within(budget):
        monkeypatch.setattr(automatic, "_budget", lambda job: budget)
        return drawbar.initialize(model=Regression(500, 20), config=config_for("auto"))[0].zero_optimization_stage()

    needed = drawbar.estimate_memory(Regression(500, 20), config_for(2), 3).total
    assert (stage_within(2.2 * needed), stage_within(2 * needed)) == (2, 3)


def test_a_lack_of_memory_names_the_settings_that_would_help():
    model = Regression()
    model.forward = lambda: torch.empty(1 << 60, dtype=torch.uint8)
    engine = drawbar.initialize(model=model, config=config_for(2))[0]
    with pytest.raises(RuntimeError, match=r'(?s)allocate.*"activation_checkpointing".*"stage": 3.*drawbar plan'):
        engine()
