"""Finds the sites of a model, puts the fused forms in front of its own code, and reports what has run."""

import functools
import weakref
from collections import Counter
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._errors import InputError
from drawbar._fused import attention, layers, loss, trl_head
from drawbar._fused.families import BLOCK, TOKENWISE, Plugin, entry_of
from drawbar._fused.known import PATCHED, RELEASES, unknown_release
from drawbar._fused.savings import Savings
from drawbar._fused.site import FUSED, Form, Site, remove_methods, set_method, sites

_UNKNOWN_CLASS = "an unknown class"


class FusedLayers:
    """Runs the model's layers fused, where possible, while this object lives. Classes, parameters and hooks stay."""

    def __init__(
        self,
        model: nn.Module,
        config: _C.Config,
        is_on_cpu: bool,
        is_recomputed: bool,
        head_axis: _C.Axis | None,
        operations: Any = None,
    ) -> None:
        """Off a CPU, only the savings on padded batches apply, and third parties' plugins.

        The ranks of `head_axis` have the same samples, and share out the rows of the head.
        """
        self._config, self._is_on_cpu = config, is_on_cpu
        self._operations = functools.cache(lambda eps=1e-5: (operations or _C.FusedOperations)(config, eps))
        self._plugin_forms: dict[type, Form] = {}
        self._sites: list[Site] = []
        self._heads_of_trl: list[nn.Module] = []  # TRL reads their weights, and does not call them
        # A swapped method refers to its module, and that cycle would delay freeing the model.
        weakref.finalize(self, _release, weakref.ref(model))
        for module in model.modules():
            self._add(module)
            if hasattr(type(module), "set_use_kernels"):
                set_method(module, "set_use_kernels", layers.set_use_kernels)
            _owners[id(module)] = self
        self.savings = Savings(model, self._operations, is_recomputed, head_axis)

    def notes(self) -> list[str]:
        """Returns the lines that tell the user what has been fused and skipped so far."""
        fused = self.report() if self._is_on_cpu or self._plugin_forms else "they run only on a CPU"
        return [f"fused layers: {fused}", *([f"batches: {savings}"] if (savings := self.savings.report()) else [])]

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
        kind, entry = type(module), entry_of(type(module))
        _check_entry(module, entry)
        if isinstance(entry, Plugin):
            if kind not in self._plugin_forms:
                self._plugin_forms[kind] = layers.plugin_form(entry, self._config)
            self._add_layer(entry.name, module, self._plugin_forms[kind])
        elif loss.has_causal_loss(module):
            self._add_loss(module)
        elif not self._is_on_cpu:
            return
        elif entry in layers.FORMS:
            self._add_layer(layers.FORMS[entry][0], module, layers.FORMS[entry][1])
        elif attention.is_attention(module):
            self._add_site("attention", module, unknown_release("transformers") or attention.register_for(module))
        elif isinstance(module, nn.Linear):
            self._add_site("linear", module, _UNKNOWN_CLASS)
        elif kind.__name__.endswith(("RMSNorm", "LayerNorm")):
            self._add_site("RMSNorm" if kind.__name__.endswith("RMSNorm") else "LayerNorm", module, _UNKNOWN_CLASS)

    def _add_layer(self, kind: str, layer: nn.Module, form: Form) -> None:
        package = type(layer).__module__.partition(".")[0]
        refusal = unknown_release(package) if package in RELEASES else ""
        if site := self._add_site(kind, layer, refusal or (PATCHED if layers.is_patched(layer) else "")):
            layers.swap_forward(site, form)

    def _add_loss(self, model: Any) -> None:
        refusal = unknown_release("transformers") or loss.swap_loss(model)
        if not trl_head.has_trl_head(model):
            self._add_site("loss head", model, refusal)
            if not self._is_on_cpu and type(model.lm_head) is nn.Linear:
                self._add_layer("linear", model.lm_head, layers.FORMS["linear"][1])
        elif self._is_on_cpu:  # On a GPU, TRL itself leaves out the rows without a label.
            self._heads_of_trl.append(model.lm_head)
            if site := self._add_site("loss head", model, trl_head.register()):
                # TRL's head receives only the weight, so the site is keyed by that too.
                sites[id(model.lm_head.weight)] = site

    def _add_site(self, kind: str, module: nn.Module, refusal: str) -> Site | None:
        """Records a site for the report. Returns it if it can run fused, and else None."""
        self._sites.append(site := Site(kind, module, self._operations))
        if refusal:
            site.outcomes.add(refusal)
            return None
        sites[id(module)] = site
        return site


def _check_entry(module: nn.Module, entry: str | Plugin | None) -> None:
    subject = f'drawbar.fused.FAMILIES["{type(module).__module__}"]["{type(module).__qualname__}"] is {entry!r}'
    words = (BLOCK, TOKENWISE, *layers.FORMS)
    if not isinstance(entry, Plugin) and entry not in (None, *words):
        raise InputError(f"{subject}; use a Plugin, or one of {', '.join(words)}")
    for name in entry.tensors if isinstance(entry, Plugin) else layers.ATTRIBUTES.get(entry or "", ()):
        if not hasattr(module, name):
            raise InputError(f'{subject}, but that class has no attribute "{name}"; correct the entry, or remove it')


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
