"""Finds the sites of a model, puts the fused forms in front of its own code, and reports what has run."""

import functools
import weakref
from collections import Counter
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._fused import attention, layers, loss, trl_head
from drawbar._fused.known import PATCHED, unknown_release
from drawbar._fused.site import FUSED, Site, remove_methods, set_method, sites

_UNKNOWN_CLASS = "an unknown class"


class FusedLayers:
    """Runs the model's layers fused, where possible, while this object lives. Classes, parameters and hooks stay."""

    def __init__(self, model: nn.Module, config: _C.Config) -> None:
        self._operations = functools.cache(lambda eps=1e-5: _C.FusedOperations(config, eps))
        self._sites: list[Site] = []
        self._heads_of_trl: list[nn.Module] = []  # TRL reads their weights, and does not call them
        for module in model.modules():
            self._add(module)
            if hasattr(type(module), "set_use_kernels"):
                set_method(module, "set_use_kernels", layers.set_use_kernels)
            _owners[id(module)] = self
        # A swapped method refers to its module, and that cycle would delay freeing the model.
        weakref.finalize(self, _release, weakref.ref(model))

    def report(self) -> str:
        """Says which sites have run fused so far, and why the others have not."""
        counts: Counter[tuple[str, str]] = Counter()
        for site in self._sites:
            idle = set() if site.module in self._heads_of_trl else {"not called, or compiled"}
            for outcome in site.outcomes or idle:
                is_partial = outcome != FUSED and FUSED in site.outcomes
                counts[site.kind, f"in some calls: {outcome}" if is_partial else outcome] += 1
        rows = sorted(counts.items(), key=lambda row: str(row[0]).lower())
        fused = ", ".join(f"{count} {kind}" for (kind, outcome), count in rows if outcome == FUSED)
        rest = ", ".join(f"{count} {kind} ({outcome})" for (kind, outcome), count in rows if outcome != FUSED)
        return f"ran fused: {fused or 'nothing'}" + (f"; not fused: {rest}" if rest else "")

    def _add(self, module: Any) -> None:
        name = f"{type(module).__module__}.{type(module).__qualname__}"
        if name in layers.FORMS:
            kind, form = layers.FORMS[name]
            refusal = unknown_release("transformers") if name.startswith("transformers.") else ""
            if site := self._add_site(kind, module, refusal or (PATCHED if layers.is_patched(module) else "")):
                layers.swap_forward(site, form)
        elif attention.is_attention(module):
            self._add_site("attention", module, unknown_release("transformers") or attention.register_for(module))
        elif loss.has_causal_loss(module):
            refusal = unknown_release("transformers") or loss.swap_loss(module)
            if not trl_head.has_trl_head(module):
                self._add_site("loss head", module, refusal)
                return
            self._heads_of_trl.append(module.lm_head)
            if site := self._add_site("loss head", module, trl_head.register()):
                # TRL's head receives only the weight, so the site is keyed by that too.
                sites[id(module.lm_head.weight)] = site
        elif isinstance(module, nn.Linear):
            self._add_site("linear", module, _UNKNOWN_CLASS)
        elif name.endswith(("RMSNorm", "LayerNorm")):
            self._add_site("RMSNorm" if name.endswith("RMSNorm") else "LayerNorm", module, _UNKNOWN_CLASS)

    def _add_site(self, kind: str, module: nn.Module, refusal: str) -> Site | None:
        """Records a site for the report. Returns it if it can run fused, and else None."""
        self._sites.append(site := Site(kind, module, self._operations))
        if refusal:
            site.outcomes.add(refusal)
            return None
        sites[id(module)] = site
        return site


# Maps a module's id to the FusedLayers that has fused it. If engines share a module, the newest one owns it.
_owners: weakref.WeakValueDictionary[int, FusedLayers] = weakref.WeakValueDictionary()


def unfuse(model: nn.Module) -> None:
    """Removes the fused forms that any earlier engine has installed in the model."""
    for owner in *model.modules(), *model.parameters():
        sites.pop(id(owner), None)
    for module in model.modules():
        remove_methods(module)


def _release(reference: "weakref.ref[nn.Module]") -> None:
    for module in model.modules() if (model := reference()) is not None else ():
        if id(module) not in _owners:
            remove_methods(module)
