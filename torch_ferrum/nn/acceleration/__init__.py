"""Moves a loaded model onto ferrum ops, in place."""

import collections
from dataclasses import dataclass, field

import torch

from torch_ferrum.nn.acceleration import stacking, stand_ins, transformers


@dataclass(repr=False)
class Report:
    replaced: dict[str, str] = field(default_factory=dict)
    """What each module was recognized as, by its name."""
    left: dict[str, str] = field(default_factory=dict)
    """The class of each other module that has parameters of its own, outside the fused layers."""

    def __repr__(self) -> str:
        counts = {title: collections.Counter(kinds.values()) for title, kinds in vars(self).items()}
        lists = {
            title: ", ".join(f"{count} {kind}" for kind, count in found.items()) for title, found in counts.items()
        }
        return "\n".join(f"{title}: {text or 'nothing'}" for title, text in lists.items())


def accelerate(model: torch.nn.Module, always: bool = False, skip_padding: bool = False) -> Report:
    """Puts the model's layers, norms, projections, MLPs, experts and attention on ferrum ops, and says which.

    A module is replaced only if its code proves the match, and only for as long as what that code reads stays the same.
    Parameters, their names and their values stay as they are. Torch's op stays where ours would be slower,
    unless `always` is set. With `skip_padding`, an encoder's layers may give zeros at the positions of padding.
    """
    report, users = Report(), stacking.addresses(model)
    fused: set[torch.nn.Module] = set()
    for name, module in model.named_modules():
        kind = stand_ins.install(module, users, always, skip_padding)
        # The parts of a layer get stand-ins too, for the calls that its program cannot take.
        if kind and not (kind == stand_ins.LAYER and module in fused):
            report.replaced[name] = kind
        elif module not in fused and next(module.parameters(recurse=False), None) is not None:
            report.left[name] = type(module).__name__
        if kind == stand_ins.LAYER:
            fused.update(module.modules())
    generates = transformers.can_generate(model)
    for name, module in model.named_modules():
        if hasattr(module, "set_attn_implementation") and transformers.switch_attention(module, always, generates):
            report.replaced[f"{name}.config".lstrip(".")] = "attention implementation"
        for part in transformers.switch_experts(module, name) if hasattr(module, "set_experts_implementation") else ():
            report.replaced[part] = "experts"
            report.left.pop(part, None)
    return report
