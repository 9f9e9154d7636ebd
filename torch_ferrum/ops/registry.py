"""Registers ops with torch's dispatcher."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import interrupts, tuning
from torch_ferrum.launch import Launch
from torch_ferrum.ops import autograd, backends, checks
from torch_ferrum.ops.layout import Layout
from torch_ferrum.ops.op import Op
from torch_ferrum.torch_internals import any_requires_grad, below_autograd, forward_ad_level, without_dispatch_modes

OPS: dict[str, Op] = {}
"""Every registered overload, by names like `gemm` and `gemm.out`."""

_library = torch.library.Library("ferrum", "DEF")
_DEVICE_KEYS = [getattr(torch.DispatchKey, device.upper()) for device in backends.PACKAGES]


def define(
    schema: str,
    check: Callable[..., Any],
    reference: Callable[..., Any],
    layouts: Mapping[str, Layout],
    *,
    differentiable: bool = False,
    handles_overlap: bool = False,
    other_layouts: Callable[..., Launch] | None = None,
    absent_outputs: int = 0,
    composite: Callable[..., Launch] | None = None,
) -> Callable[..., Any]:
    """Defines `torch.ops.ferrum.<name>` and returns the overload.

    `check` raises on bad arguments and returns empty outputs. `reference` is the op in plain PyTorch, in any float
    dtype. `layouts` names the arguments that kernels take in a layout other than dense. With `handles_overlap`, the
    kernels themselves cope with a written argument that overlaps another. `other_layouts` is a planner for all
    devices, which takes the place of copying the arguments to dense ones. The planner and its launch get None for
    each of the `absent_outputs`, which only another overload returns. An op that only saves time has a `composite`:
    a planner made of other ops' planners, for the back ends that have none of their own.
    """
    op = Op(schema, check, reference, layouts, handles_overlap, other_layouts, absent_outputs, composite)
    name = schema.partition("(")[0]
    OPS[name] = op
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops.ferrum, op.name), op.overload)
    for key in _DEVICE_KEYS:
        _library.impl(name, op.run, key.name)
    _library.impl(name, _autograd_kernel(op, overload, differentiable), "Autograd", with_keyset=True)
    torch.library.register_fake(f"ferrum::{name}", _fake_kernel(op), lib=_library)
    return overload


def define_with_out(
    name: str,
    arguments: str,
    output_shape: Callable[..., tuple[int, ...]],
    reference: Callable[..., Tensor],
    layouts: Mapping[str, Layout],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Defines a differentiable op whose result has the dtype of its first argument, and its `out` overload.

    `output_shape` raises on bad arguments.
    """

    @functools.wraps(output_shape)  # its module names the op's family
    def check(x: Tensor, *args: Any) -> Tensor:
        return x.new_empty(output_shape(x, *args))

    @functools.wraps(output_shape)
    def check_out(out: Tensor, x: Tensor, *args: Any) -> None:
        checks.tensor("out", out, output_shape(x, *args), x.dtype)

    def reference_out(out: Tensor, *args: Any) -> None:
        out.copy_(reference(*args))

    return (
        define(f"{name}({arguments}) -> Tensor", check, reference, layouts, differentiable=True),
        define(f"{name}.out({arguments}, *, Tensor(a!) out) -> ()", check_out, reference_out, layouts),
    )


def _fake_kernel(op: Op) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if op.written:
            with without_dispatch_modes():
                from torch_ferrum.ops import inductor  # takes seconds, so it waits until a write is traced
            inductor.join_cache_key()
        return op.check(*args, **kwargs)

    return kernel


def _next(keys: Any) -> Any:
    """The dispatch keys that are left after the running kernel's own."""
    return keys.remove(keys.highestPriorityTypeId())


def _autograd_kernel(op: Op, overload: Any, differentiable: bool) -> Callable[..., Any]:
    device_is_next: dict[int, bool] = {}

    def redispatch(keys: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        with below_autograd():
            return overload.redispatch(_next(keys), *args, **kwargs)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_ad_level() >= 0:
            autograd.refuse_tangents(op, op.bind(args, **kwargs))
        if torch.is_grad_enabled() and any_requires_grad(*args, **kwargs):
            untracked = functools.partial(redispatch, keys, args, kwargs)
            return autograd.track(op, differentiable, untracked, op.bind(args, **kwargs))
        # For plain tensors, a second trip through the dispatcher would double the cost of a call.
        direct = device_is_next.get(bits := keys.raw_repr())
        if direct is None:
            direct = device_is_next[bits] = _next(keys).highestPriorityTypeId() in _DEVICE_KEYS
        return op.run(*args, **kwargs) if direct else redispatch(keys, args, kwargs)

    return kernel


@interrupts.contextmanager
def serving_cpu(device_type: str) -> Iterator[None]:
    """Sends CPU tensors to another device's back end, in all threads. For tests in an interpreter or an emulator."""

    def serve(package: str) -> None:
        backends.PACKAGES["cpu"] = package
        tuning.forget_choices()

    with interrupts.finishing(functools.partial(serve, backends.PACKAGES["cpu"])):
        serve(backends.PACKAGES[device_type])
        yield


triton_on_cpu = functools.partial(serving_cpu, "cuda")
"""For tests under `TRITON_INTERPRET=1`."""
