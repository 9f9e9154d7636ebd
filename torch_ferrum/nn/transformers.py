"""Moves a loaded transformers model onto ferrum ops, in place."""

import collections
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn import recognition, stand_ins
from torch_ferrum.ops.rope import MAX_HEAD_SIZE

IMPLEMENTATION = "ferrum"


@dataclass(repr=False)
class Report:
    replaced: dict[str, str] = field(default_factory=dict)
    """What each module was recognized as, by its name."""
    left: dict[str, str] = field(default_factory=dict)
    """The class of each other module that has parameters of its own."""

    def __repr__(self) -> str:
        counts = {title: collections.Counter(kinds.values()) for title, kinds in vars(self).items()}
        lists = {
            title: ", ".join(f"{count} {kind}" for kind, count in found.items()) for title, found in counts.items()
        }
        return "\n".join(f"{title}: {text or 'nothing'}" for title, text in lists.items())


def accelerate(model: torch.nn.Module) -> Report:
    """Puts the model's norms, projections, MLPs, experts and attention on ferrum ops, and says which.

    Modules are recognized by their structure and by what they compute; any other is left alone. Parameters, their names
    and their values stay as they are.
    """
    report = Report()
    for name, module in reversed(list(model.named_modules())):  # an MLP's projections come before it
        if kind := recognition.install(module):
            report.replaced[name] = kind
        elif next(module.parameters(recurse=False), None) is not None:
            report.left[name] = type(module).__name__
    for name, module in model.named_modules():
        if hasattr(module, "set_attn_implementation") and _switch_attention(module):
            report.replaced[f"{name}.config".lstrip(".")] = "attention implementation"
        for part in _switch_experts(module, name) if hasattr(module, "set_experts_implementation") else ():
            report.replaced[part] = "experts"
            report.left.pop(part, None)
    return report


def _switch_experts(model: Any, name: str) -> list[str]:
    """Returns the names of the modules. Those of one config share an implementation, so all must fit."""
    from transformers.integrations.moe import ExpertsInterface

    modules = model.named_modules(prefix=name)
    experts = {path: each for path, each in modules if hasattr(each, "has_gate") and each.config is model.config}
    gates = {each: recognition.gate_of_experts(each) for each in experts.values()}
    if not gates or None in gates.values():
        return []
    for each, activation in gates.items():
        each.ferrum_activation = activation
    ExpertsInterface.register(IMPLEMENTATION, _experts)
    model.set_experts_implementation({"": IMPLEMENTATION})
    return list(experts) if model.config._experts_implementation == IMPLEMENTATION else []


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    stacks = (module.gate_up_proj, module.down_proj)
    is_trained = torch.is_grad_enabled() and top_k_weights.requires_grad
    if is_trained or not hasattr(module, "ferrum_activation") or not stand_ins.can_run(hidden_states, *stacks):
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    return ops.mixture_of_experts(hidden_states, top_k_index, top_k_weights, *stacks, module.ferrum_activation)


def _switch_attention(model: Any) -> bool:
    """Only from SDPA, whose arguments we mirror: a model on another implementation may need more."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        AttentionInterface.register(IMPLEMENTATION, _attention)
        # Without a mask function, transformers would pass no mask at all.
        AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
        model.set_attn_implementation({"": IMPLEMENTATION})
    return model.config._attn_implementation == IMPLEMENTATION


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    queries, mask, is_causal = query.shape[2], attention_mask, options.get("is_causal")
    causal = bool(
        queries > 1 and mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    is_plain = not options.get("dropout") and all(
        options.get(name) is None for name in ("position_bias", "softcap", "cache")
    )
    fits = key.shape == value.shape and len(key) == len(query) and key.shape[3] <= MAX_HEAD_SIZE
    fits = fits and (not causal or queries <= key.shape[2])
    fits = fits and (
        mask is None or (mask.dim() == 4 and mask.dtype in (torch.bool, query.dtype) and mask.shape[3] == key.shape[2])
    )
    if not (is_plain and fits and stand_ins.can_run(query, key, value)):
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if causal:  # SDPA aligns the first query with the first key; the keys after are a static cache's unused ones
        key, value = key[:, :, :queries], value[:, :, :queries]
    return ops.flash_attention(query, key, value, causal, options.get("scaling"), None, mask).transpose(1, 2), None
