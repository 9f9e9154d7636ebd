"""Gradients. Differentiable ops take theirs from the reference; a backward pass through any other op raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torch_ferrum import interrupts
from torch_ferrum.ops.op import Op

_library = torch.library.Library("ferrum_autograd", "DEF")
# An op, so that torch.compile can trace a backward graph that nobody may ever run.
_library.define("refuse(str op, Tensor grad) -> Tensor")


def _refuse(op: str, grad: Tensor) -> Tensor:
    raise RuntimeError(f"ferrum.{op} has no backward pass")


_library.impl("refuse", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("ferrum_autograd::refuse", lambda op, grad: grad.new_empty(()), lib=_library)


class _NoBackward(torch.autograd.Function):
    """Marks `target` as computed from `sources` by an op without a gradient."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, op: str, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(target)
        ctx.op, ctx.shapes = op, [source.shape for source in sources]
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refusal = torch.ops.ferrum_autograd.refuse(ctx.op, grad)
        return refusal.expand(grad.shape), None, *(refusal.expand(shape) for shape in ctx.shapes)


class _ReferenceBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, kernel: Callable[[], Any], *args: Any) -> Any:
        ctx.op, ctx.scalars = op, [None if at in op.tensors else value for at, value in enumerate(args)]
        ctx.save_for_backward(*(args[at] for at in op.tensors))
        return kernel()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        args, needed = list(ctx.scalars), ctx.needs_input_grad[2:]
        differentiate_again = torch.is_grad_enabled()
        with torch.enable_grad():
            for at, tensor in zip(ctx.op.tensors, ctx.saved_tensors, strict=True):
                # The view keeps the gradients apart when one tensor is passed twice.
                is_float = tensor is not None and tensor.is_floating_point()
                args[at] = tensor.float().view_as(tensor) if is_float else tensor
            results = ctx.op.reference(*args)
        outputs = [results] if isinstance(results, Tensor) else results
        live = [(output, grad.float()) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        inputs = [value for value, need in zip(args, needed, strict=True) if need]
        live_outputs, live_grads = zip(*live, strict=True)
        found = iter(torch.autograd.grad(live_outputs, inputs, live_grads, create_graph=differentiate_again))
        return None, None, *(next(found) if need else None for need in needed)


def refuse_tangents(op: Op, args: tuple) -> None:
    """Torch would take a dropped tangent for a derivative of zero."""
    if any(args[at] is not None and unpack_dual(args[at]).tangent is not None for at in op.tensors):
        raise RuntimeError(f"ferrum.{op.name} has no forward-mode derivative")


def track(op: Op, differentiable: bool, kernel: Callable[[], Any], args: tuple) -> Any:
    """Runs `kernel`, the op below autograd, for arguments of which some require grad."""
    if differentiable:
        return _ReferenceBackward.apply(op, kernel, *args)
    sources = [args[at] for at in op.tensors if args[at] is not None and args[at].requires_grad]
    op.check(*args)
    for at in op.written:
        if args[at] is not None and args[at].is_floating_point():
            # Before the write, so that torch's refusal to overwrite a leaf leaves it intact.
            _NoBackward.apply(args[at], op.name, *(source for source in sources if source is not args[at]))
    with interrupts.no_grad():
        result = kernel()

    def marked(output: Tensor | None) -> Tensor | None:
        is_float = output is not None and output.is_floating_point()
        return _NoBackward.apply(output, op.name, *sources) if is_float else output

    return tuple(map(marked, result)) if isinstance(result, tuple) else marked(result)
