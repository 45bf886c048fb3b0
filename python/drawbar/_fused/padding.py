"""Decides whether a model's blocks can skip a batch's padding, and if so hands them its packing."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from drawbar._fused import attention, loss
from drawbar._fused.families import BLOCK, entry_of
from drawbar._fused.known import has_original_forward, module_of
from drawbar._fused.labels import NO_LABELS, arguments_of, running_labels, signature_of
from drawbar._fused.packing import KEYWORD, Packing, is_cache
from drawbar._fused.site import Site, attempt, hooks_of
from drawbar._mesh.exchange import PIECES, is_exchange

NO_PADDING = "a batch without padding"
# transformers collects hidden states and routers' logits with hooks, which then stay on the model.
_COLLECTING_HOOKS = "transformers.utils.output_capturing"


def blocks_of(backbone: nn.Module) -> nn.ModuleList | None:
    """Returns the backbone's list of blocks, if it has just one, and the table of families has them all."""
    # The packing reaches the blocks as a keyword. BERT takes none before transformers 5.
    if not any(one.kind is one.VAR_KEYWORD for one in signature_of(type(backbone).forward).values()):
        return None
    lists = [one for one in backbone.modules() if isinstance(one, nn.ModuleList) and len(one) > 0]
    found = [one for one in lists if all(entry_of(type(block)) == BLOCK for block in one)]
    return found[0] if len(found) == 1 else None


def backbone_forward(backbone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(backbone).forward
    packing = attempt(backbone, _packing_for, args, kwargs)
    if packing is None:
        return forward(backbone, *args, **kwargs)
    output = forward(backbone, *args, **kwargs, **{KEYWORD: packing})
    if routed := getattr(output, "router_logits", None):
        output.router_logits = tuple(packing.unpack(one.unsqueeze(0)).flatten(0, 1) for one in routed)
    return output


def _packing_for(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packing | str:
    backbone: Any = site.module
    given, config = arguments_of(backbone, args, kwargs), backbone.config
    mask = given.get("attention_mask")
    if mask is None:
        return NO_PADDING
    if PIECES in kwargs:
        return "its sequences are cut over ranks"
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if (
        type(mask) is not Tensor
        or tokens is None
        or mask.shape != tokens.shape[:2]
        or any(map(is_cache, given.values()))
    ):
        return "a cache, or a mask of another shape than the tokens"
    # A loss that the program computes by itself may read any position.
    if (labels := running_labels(backbone)) is None or labels.is_read.shape != mask.shape:
        return NO_LABELS
    if not labels.arguments.get("fused_lm_head") and not loss.has_usual_loss(labels.model):
        return "the model has its own loss_function"
    if getattr(config, "add_cross_attention", False) or getattr(config, "chunk_size_feed_forward", 0):
        return "cross-attention or a chunked feed-forward layer"
    if (blocks := blocks_of(backbone)) is None:
        return "a block of an unknown class"
    if refusal := attention.register_for(backbone):
        return f"attention: {refusal}"
    if obstacle := next(_obstacles_in(labels.model, blocks), ""):
        return obstacle

    wants_hidden_states = kwargs.get("output_hidden_states", config.output_hidden_states)
    is_watched = wants_hidden_states or len(blocks) != config.num_hidden_layers
    is_token = mask.to(tokens.device).bool()
    is_kept = is_token | labels.is_read.to(tokens.device)
    # The position before a token predicts it, so a further loss of the program's may well read that.
    is_kept[:, :-1] |= is_token[:, 1:]
    packing = Packing(is_kept, None if is_watched else blocks[-1])
    return packing if 0 < len(packing.positions) < mask.numel() else NO_PADDING


def _obstacles_in(model: Any, blocks: nn.ModuleList) -> Iterator[str]:
    """Finds the code that may read the padding or mix tokens, or that would see the packed row.

    The embeddings run before the packing, and a hook on the model itself gets only what the program gets.
    """
    harmless = {model, *model.get_input_embeddings().modules()}
    family, kinds = type(blocks[0]).__module__, set()
    yield from (f"{type(block).__name__} is newer than the engine" for block in blocks if "forward" not in vars(block))
    for layer in (layer for layer in model.modules() if layer not in harmless):
        kind = type(layer)
        if kind not in kinds and kind.__module__ != family and entry_of(kind) is None:
            yield f"{kind.__name__} is of an unknown class"
        kinds.add(kind)
        if any(getattr(hook, "__module__", "") != _COLLECTING_HOOKS for hook in hooks_of(layer)):
            yield f"a hook on {kind.__name__}"
        if is_replaced(layer) or layer._compiled_call_impl is not None:
            yield f"{kind.__name__} is patched or compiled"
        # Some variants of peft's LoRA take statistics over the batch.
        if not all("Dora" in type(one).__name__ for one in vars(layer).get("lora_variant", {}).values()):
            yield "a variant of LoRA"
    kinds.add(type(model))
    yield from (f"{kind.__name__} is patched or compiled" for kind in kinds if not has_original_forward(kind))


def is_replaced(layer: nn.Module) -> bool:
    """True if this one layer has a forward that is neither its class's, Drawbar's, nor a kernel from the Hub."""
    own = vars(layer).get("forward")
    if (
        own is None
        or is_exchange(own)
        or getattr(own, "__func__", None) is type(layer).forward
        or hasattr(type(layer), "kernel_layer_name")
    ):
        return False
    # ZeRO-3 hides its forward from torch.compile.
    is_hidden = module_of(own).startswith("torch._dynamo") and getattr(own, "_torchdynamo_disable", False)
    return not module_of(own.__wrapped__ if is_hidden else own).startswith("drawbar.")
