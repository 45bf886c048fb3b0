"""The fused layers are on by default, so a program can do all that it can do without them."""

import copy
import gc
import inspect
import io
import random
import weakref

import pytest
import torch
import transformers as hf
from support import BATCH, assert_close, fused_report, own_share, seeded, start
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = hf.LlamaConfig(**SIZES, num_key_value_heads=1, mlp_bias=True, initializer_range=0.2, use_cache=False)
GPT2 = hf.GPT2Config(vocab_size=37, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2, use_cache=False)
TOKENS = seeded(lambda: torch.randint(1, 37, (BATCH, 7)))
MASK = (torch.arange(7) >= torch.arange(BATCH)[:, None]).long()
INPUTS = {"input_ids": TOKENS, "labels": TOKENS, "attention_mask": MASK}
ROWS = seeded(lambda: torch.randn(5, 4))


def language_model(config=LLAMA):
    model = seeded(lambda: hf.AutoModelForCausalLM.from_config(copy.deepcopy(config)))
    model.loss_type = "ForCausalLM"  # GPT-2 has none, and torch.compile cannot trace the warning about that
    return model.eval()


def perceptron():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU(inplace=True), nn.Linear(6, 3)))


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], **options)


def second_derivatives(model):
    first = gradients(model(**INPUTS).loss, model, create_graph=True)
    return gradients(sum(one.square().sum() for one in first), model)


def batched_gradients(model):
    logits = model(**INPUTS).logits[-1, -1, :3]
    return gradients(logits, model, grad_outputs=torch.eye(3), is_grads_batched=True)


def functional_gradients(model):
    def loss(weights):
        return torch.func.functional_call(model, weights, (), INPUTS).loss

    return torch.func.grad(loss)({name: p.detach() for name, p in model.named_parameters()})


def forward_mode(model):
    with forward_ad.dual_level():
        embedded = model.get_input_embeddings()(TOKENS)
        dual = forward_ad.make_dual(embedded, embedded.flip(0))
        return forward_ad.unpack_dual(model(inputs_embeds=dual, labels=TOKENS).loss).tangent


def compiled(model):
    return gradients(torch.compile(model, fullgraph=True, backend="aot_eager")(**INPUTS).loss, model)


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**INPUTS).logits


def counted_flops(model):
    with FlopCounterMode(display=False) as counter:
        gradients(model(**INPUTS).loss, model)
    return counter.get_total_flops()


def checkpointed_under_a_mode(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with BaseTorchFunctionMode():
        loss = seeded(lambda: model(**INPUTS).loss)
    return gradients(loss, model)


def checkpointed_while_hooks_come_and_go(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    losses = [seeded(lambda: model(**INPUTS).loss)]
    with ModuleTracker():
        losses.append(seeded(lambda: model(**INPUTS).loss))
    losses.append(seeded(lambda: model(**INPUTS).loss))
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    return gradients(sum(losses), model)


def checkpointed_with_a_hook_that_scales(model):
    model(**INPUTS)
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    for name, module in model.named_modules():
        if name.endswith(("act", "act_fn")):
            module.register_forward_hook(lambda _, __, output: 2 * output)
    seeded(lambda: model(**INPUTS).loss).backward()
    return [p.grad for p in model.parameters()]


def hooked(model):
    seen = []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: seen.append(len(name)))
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _, __, output: 2 * output)
            module.register_full_backward_hook(lambda _, __, given: seen.append(given[0].sum()))
    return gradients(model(**INPUTS).loss, model), seen


def changed_logits(model):
    output = model(**INPUTS)
    of_logits = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    output.logits.div_(2)
    return of_logits, gradients(output.loss + output.logits.mean(), model)


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
@pytest.mark.parametrize(
    "program",
    [
        *(second_derivatives, batched_gradients, functional_gradients, forward_mode, compiled, under_autocast),
        *(counted_flops, checkpointed_under_a_mode, hooked, changed_logits),
        *(checkpointed_while_hooks_come_and_go, checkpointed_with_a_hook_that_scales),
    ],
)
def test_a_program_gives_what_it_gives_unfused(program, config):
    engine = start(language_model(config), 0)
    # LibTorch's fast attention has neither second derivatives nor tangents.
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(program(engine.module), program(language_model(config)), rtol=2e-4, atol=2e-4)
    if program in (second_derivatives, batched_gradients, changed_logits):
        assert "attention" in fused_report(engine).partition(";")[0]


@pytest.mark.parametrize("stage", [0, 3])
def test_a_gradient_penalty_trains_with_a_frozen_layer(stage):
    def loss(model):
        rows = ROWS.clone().requires_grad_()
        return torch.autograd.grad(model(rows).square().sum(), rows, create_graph=True)[0].square().mean()

    model, reference = perceptron(), perceptron()
    for one in model, reference:
        one[0].weight.requires_grad_(False)
    engine = start(model, stage)
    engine.backward(loss(engine))
    engine.step()
    assert_close(engine.get_global_grad_norm(), nn.utils.get_total_norm(gradients(loss(reference), reference)).item())
    assert fused_report(engine) == "ran fused: 1 LayerNorm, 2 linear"


def pickled(model):
    torch.save(model, file := io.BytesIO())
    assert b"drawbar" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        *(pickled, copy.deepcopy, torch.jit.script, torch.fx.symbolic_trace),
        lambda model: torch.jit.trace(model, ROWS),
        lambda model: torch.export.export(model, (ROWS,)).module(),
        lambda model: torch.func.vmap(model),
    ],
    ids=["pickle", "deepcopy", "script", "fx", "trace", "export", "vmap"],
)
def test_a_model_can_be_converted(convert):
    engine = start(perceptron(), 0)
    assert_close(convert(engine.module)(ROWS.flip(0)), perceptron()(ROWS.flip(0)), 1e-6)


@pytest.mark.parametrize("convert", [pickled, copy.deepcopy])
def test_a_copy_has_its_own_weights_and_can_be_fused_again(convert):
    engine = start(language_model(), 0)
    twin = convert(engine.module)
    twin.model.norm.weight.data.zero_()
    second = start(twin, 0)
    assert_close(second(**INPUTS).loss, torch.tensor(37.0).log())
    assert "not fused" not in fused_report(second)
    assert inspect.signature(twin.lm_head.forward) == inspect.signature(nn.Linear(1, 1).forward)


def test_a_shallow_copy_of_a_layer_has_its_own_attributes():
    engine = start(perceptron(), 0)
    twin = copy.copy(engine.module[1])
    twin.eps = 100
    rows = ROWS[:, :1] * torch.arange(6)
    assert_close(twin(rows), nn.functional.layer_norm(rows, [6], eps=100), 1e-6)


def test_logits_keep_their_values_after_the_step():
    engine, inputs = start(language_model(), 3), own_share(INPUTS)
    output = engine(**inputs)
    engine.backward(output.loss)
    engine.step()
    assert type(output.logits) is torch.Tensor
    assert_close(output.logits, language_model()(**inputs).logits, 1e-5)


def test_a_later_engine_switches_them_off_and_the_model_is_freed_with_its_engine():
    model = perceptron()
    first = start(model, 0)
    assert "Runner" in first(ROWS).grad_fn.name()
    assert start(model, 0, fused_layers=False)(ROWS).grad_fn.name() == "AddmmBackward0"
    del first
    engine = start(model, 0)
    layer = weakref.ref(model[0])
    gc.collect()
    gc.disable()
    try:
        del engine, model
        assert layer() is None
    finally:
        gc.enable()


def test_memory_does_not_grow_with_the_number_of_lengths():
    def resident_mib_after(lengths):
        for length in lengths:
            gradients(engine(torch.ones(length, 4)).square().sum(), engine)
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) // 256

    engine = start(perceptron(), 0)
    lengths = random.Random(0).choices(range(2, 200), k=300)
    before = resident_mib_after(lengths[:20])
    assert resident_mib_after(lengths) - before < 30
