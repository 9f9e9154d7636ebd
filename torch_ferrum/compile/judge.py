"""Asks a device's back end whether a rewrite would beat Inductor."""

from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ferrum import inductor_internals as inductor
from torch_ferrum.compile.graph import hint, is_float, value
from torch_ferrum.launch import Spec
from torch_ferrum.ops import backends


def spec(node: Node) -> Spec:
    """The tensor in the call that is being compiled."""
    fake = value(node)
    return Spec(tuple(map(hint, fake.shape)), tuple(map(hint, fake.stride())), fake.dtype, fake.device)


def can_take(*nodes: Node) -> bool:
    """Whether these are tensors of known sizes and one float dtype, on a device that has kernels."""
    if not all(map(is_float, nodes)) or any(free_unbacked_symbols(value(node)) for node in nodes):
        return False
    (_, device), *others = {(value(node).dtype, value(node).device) for node in nodes}
    return not others and not backends.objection(device) and all(spec(node).numel for node in nodes)


class Judge(NamedTuple):
    always: bool

    def approves(self, op: str, *tensors: Spec, **facts: Any) -> bool:
        """`op` names a function of the back end's `advantage` module."""
        rule = getattr(backends.module(tensors[0].device, "advantage"), op)
        return self.always or rule(*tensors, captured=inductor.config.triton.cudagraphs, **facts)
