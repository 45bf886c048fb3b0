"""Optimizers, checkpoints and a program's own access to the weights, on a mesh."""

import functools
import io

import pytest
import torch
from mesh_jobs import SGD, assert_weights, batches, check, make, start, train, train_alone
from safetensors.torch import load_file
from support import assert_close

import drawbar
from drawbar._engine.fragments import safe_set_full_grad

MOE = functools.partial(make, "qwen3_moe")
MODEL = MOE()
CUT = ["tensor", "expert"]
# The first six need whole tensors, rows, blocks or sums.
OPTIMIZERS = [
    "Muon",
    "Adafactor",
    "AdamW8bit",
    "SOAP",
    "Lamb",
    "Prodigy",
    "AdamW",
    "Lion",
    "Adagrad",
    "ScheduleFreeAdamW",
]


def step_with_given_gradients(engine, seed):
    """Some optimizers magnify rounding, so every layout gets the very same gradients."""
    engine.backward(engine(**batches()[0]).loss)
    torch.manual_seed(seed)
    for own, whole in zip(engine.parameters(), MODEL.parameters(), strict=True):
        safe_set_full_grad(own, torch.randn(whole.shape).round(decimals=1))
    engine.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_treats_a_cut_tensor_as_a_whole_one_and_resumes_under_other_layouts(name, shared_folder):
    """The reference is data parallelism, which the optimizer's own tests hold to its formula."""
    options = {
        "optimizer": {"type": name, "params": {"lr": 1e4 if name == "Prodigy" else 0.01}},
        "gradient_clipping": 0,
    }
    whole = start(MOE(), [], 1, **options)
    for step, (ways, stage) in enumerate([(CUT, 3), (["expert", "hybrid"], 2), (["tensor", "sequence"], 0)]):
        engine = start(MOE(), ways, stage, **options)
        engine.load_checkpoint(shared_folder)
        for one in engine, whole:
            step_with_given_gradients(one, step)
        engine.save_checkpoint(shared_folder)
    state = [whole.full_state_dict()]
    torch.distributed.broadcast_object_list(state)
    assert (state[0]["lm_head.weight"] - MODEL.lm_head.weight).abs().max() > 1e-3
    assert_weights(engine, state[0], 1e-6)


def test_adafactor_is_torchs_and_shows_the_state_of_whole_tensors():
    engine, reference = start(MOE(), CUT, 2, optimizer={"type": "Adafactor", "params": {"lr": 0.01}}), MOE()
    alone = torch.optim.Adafactor(reference.parameters(), lr=0.01)
    assert_close(train(engine, batches()), train_alone(reference, batches(), 2, lambda _: alone), 1e-4)
    for name in "self_attn.q_proj.weight", "self_attn.o_proj.weight", "mlp.experts.down_proj":
        own, theirs = (model.get_parameter(f"model.layers.0.{name}") for model in (engine.module, reference))
        torch.testing.assert_close(
            engine.optimizer.state[own]["col_var"].clone(), alone.state[theirs]["col_var"], rtol=1e-3, atol=0
        )


class NormalizedSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            average = (
                self.state[parameter].setdefault("average", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.5)
            )
            parameter -= 0.05 * average / (average.norm(dim=-1, keepdim=True) + 0.01)


@pytest.mark.parametrize("couples_tensors", [False, True])
def test_an_optimizer_in_python_gets_whole_tensors(couples_tensors, monkeypatch):
    monkeypatch.setattr(NormalizedSGD, "couples_tensors", couples_tensors, raising=False)
    check(MOE, CUT, 3, make_optimizer=NormalizedSGD)


def test_an_export_has_the_models_own_names_and_shapes(shared_folder):
    engine, reference = check(MOE, CUT, 1)
    engine.save_16bit_model(shared_folder)
    engine.save_weights(shared_folder / "weights.safetensors")
    assert_close(torch.load(shared_folder / "pytorch_model.bin"), dict(reference.state_dict()), 1e-5)
    assert_close(load_file(shared_folder / "weights.safetensors"), dict(reference.state_dict()), 1e-5)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_state_dict_of_parts_loads_but_cannot_be_saved_and_a_whole_one_loads_too(stage, tmp_path):
    engine, first = start(MOE(), CUT, stage), MOE().state_dict()
    own = {name: value.clone() for name, value in engine.module.state_dict().items()}
    with pytest.raises(drawbar.Error, match="only this rank's part"):
        torch.save(own, io.BytesIO())
    for state in own, first:
        train(engine, batches()[:1])
        engine.load_module_state_dict({"module": state})
        assert_weights(engine, first, 0)


@pytest.mark.parametrize("zero", [{}, {"offload_param": "nvme", "offload_optimizer": "nvme"}], ids=["memory", "nvme"])
def test_under_hybrid_sharding_a_change_reaches_the_shards_that_other_groups_update(zero, tmp_path):
    zero = {key: {"device": device, "nvme_path": str(tmp_path)} for key, device in zero.items()}
    zero |= {"stage": 3, "mics_shard_size": 2, "stage3_param_persistence_threshold": 0}
    engine, reference = start(make("llama"), [], 3, zero_optimization=zero), make("llama")
    for model in engine.module, reference:
        with drawbar.zero.GatheredParameters(model.parameters()), torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.5)
    assert_close(train(engine, batches()), train_alone(reference, batches(), 4), 1e-4)


def test_a_layer_is_unfrozen_and_a_second_engine_takes_the_cut_model():
    engines = []
    for ways in [], CUT:
        model, options = MOE(), {"optimizer": {"type": "Adafactor"}, "train_micro_batch_size_per_gpu": 2}
        model.model.layers[0].requires_grad_(False)
        engine = start(model, ways, 3, **options)
        train(engine, batches()[:1])
        model.requires_grad_(True)
        train(engine, batches()[1:2])
        engines.append(start(model, ways, 2, **options | {"optimizer": SGD}))
    assert_close(*(train(engine, batches()[2:]) for engine in engines), 1e-4)
    with pytest.raises(drawbar.InputError, match="has cut this model in another way"):
        start(model, [], 0)
