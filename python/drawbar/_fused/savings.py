"""Installs the savings on padded batches in a model, and reports what they have skipped."""

from collections.abc import Callable
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._fused import labels, late_logits, loss, packing, padding, trl_head
from drawbar._fused.known import PATCHED, has_original_forward, unknown_release
from drawbar._fused.site import FUSED, Site, set_forward, sites
from drawbar._zero.units import instance_forward

_PADDING, _ROWS = "the padding", "the head's rows without a label"


class Savings:
    def __init__(
        self,
        model: nn.Module,
        operations: Callable[..., _C.FusedOperations],
        is_recomputed: bool,
        head_axis: _C.Axis | None,
    ) -> None:
        """The model's layers have their sites already."""
        self._operations, self._is_recomputed, self._head_axis = operations, is_recomputed, head_axis
        self._sites: list[Site] = []
        for module in model.modules():
            if type(module).__name__.endswith(labels.TASKS) and hasattr(type(module), "base_model"):
                self._add(module)

    def report(self) -> str:
        """Says whether the padding and the head's rows without a label have been skipped, or why not."""
        phrases = [
            f"skipped {site.kind}" if outcome == FUSED else f"computed {site.kind} ({outcome})"
            for site in self._sites
            for outcome in sorted(site.outcomes - {padding.NO_PADDING, late_logits.NEARLY_ALL})
        ]
        return "; ".join(dict.fromkeys(phrases))

    def _add(self, model: Any) -> None:
        """Takes a model of transformers that computes a loss from labels."""
        # In transformers 4.57, Gemma 3 is its own `base_model`.
        backbone = getattr(model, "model", model) if model.base_model is model else model.base_model
        blocks = padding.blocks_of(backbone) if backbone is not model else None
        has_trl_head = trl_head.has_trl_head(model)
        # A program's subclass may read any position.
        is_known = type(model).__module__ == type(backbone).__module__ and has_original_forward(type(model))
        refusal = unknown_release("transformers") or (unknown_release("trl") if has_trl_head else "")
        if not refusal and (not is_known or (padding.is_replaced(model) and not has_trl_head)):
            refusal = "the model has a forward of its own"
        self._sites.append(site := Site(_PADDING, backbone, self._operations))
        if refusal:
            site.outcomes.add(refusal)
            return
        set_forward(model, labels.model_forward(instance_forward(model), self._head_axis))
        if loss.has_causal_loss(model):
            self._sites.append(rows := Site(_ROWS, model.lm_head, self._operations))
            rows.is_recomputed = self._is_recomputed
            for head in filter(None, [sites.get(id(model.lm_head)), sites.get(id(model)) if has_trl_head else None]):
                head.rows = rows
        if blocks is None or any(map(padding.is_replaced, (backbone, *blocks))):
            site.outcomes.add("its blocks are not in drawbar.fused.FAMILIES" if blocks is None else PATCHED)
            return
        sites[id(backbone)] = site
        set_forward(backbone, padding.backbone_forward)
        for layer in blocks.modules():
            if type(layer) is nn.Dropout and not padding.is_replaced(layer):
                set_forward(layer, packing.dropout_forward)
        for block in blocks:
            set_forward(block, packing.block_forward)
