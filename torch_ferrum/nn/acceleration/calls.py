"""Whether an eager call can go to one of our ops, whether it should, and the shortest way there."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ferrum import tuning
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Spec
from torch_ferrum.ops import backends, checks
from torch_ferrum.ops.op import PLAN_LIMIT
from torch_ferrum.ops.registry import OPS
from torch_ferrum.recording.host_reads import NoHostReads
from torch_ferrum.torch_internals import (
    forward_ad_level,
    function_modes_are_harmless,
    has_function_mode,
    is_transformed,
    is_watched,
)

PLAIN = {Tensor, torch.nn.Parameter}
_verdicts: dict[tuple[Any, ...], bool] = tuning.choice_cache()


def can_run(x: Any, others: Iterable[Any]) -> bool:
    """Otherwise the module's own code runs: for derivatives, vmap, autocast, and tensors that our ops do not take."""
    if not is_dynamo_compiling() and has_function_mode() and not function_modes_are_harmless(NoHostReads):
        return False  # it may change what torch's functions do
    is_tracked = torch.is_grad_enabled()
    if type(x) not in PLAIN or (is_tracked and x.requires_grad):
        return False
    kind, dtype = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type, x.dtype
    for each in others:
        if type(each) not in PLAIN or each.dtype is not dtype or (is_tracked and each.requires_grad):
            return False
    is_supported = dtype in checks.FLOATS and (kind == "cpu" or _has_kernels(x.device))
    return is_supported and not torch.is_autocast_enabled(kind) and forward_ad_level() < 0 and not is_transformed()


def _has_kernels(device: torch.device) -> bool:
    return not (backends.objection if is_dynamo_compiling() else _objection)(device)


_objection = functools.cache(backends.objection)


def beats_one_op(device: torch.device) -> bool:
    """Whether a stand-in pays where torch has a single op. A device without kernels may yet be left for one with."""
    return bool(backends.objection(device)) or backends.module(device, "advantage").BEATS_ONE_EAGER_OP


def wins(op: str, x: Tensor, other: Tensor | None = None, **facts: bool) -> bool:
    """Asks the function `eager_<op>` of the back end's `advantage`. Torch's ops are not batch-invariant."""
    key = (op, x.shape, x.dtype, x.device, other is None or (other.shape, other.stride()), *facts.values())
    verdict = _verdicts.get(key)
    if verdict is None:
        if len(_verdicts) >= PLAN_LIMIT:
            _verdicts.clear()
        rule = getattr(backends.module(x.device, "advantage"), f"eager_{op}")
        tensors = [each for each in (x, other) if each is not None]
        if not (are_ordinary(tensors) and all(each.ndim and each.numel() for each in tensors)):
            return False
        verdict = _verdicts[key] = rule(*map(Spec.of, tensors), **facts)
    return verdict or is_batch_invariant()


def unless_refused(op: Callable[..., Any], *args: Any) -> Any:
    """None if the op refuses its arguments. Torch may take them, by broadcasting or as sparse tensors, say."""
    try:
        return op(*args)
    except (ValueError, TypeError, NotImplementedError) as error:
        if "ferrum" not in str(error):
            raise
    return None


def attempt(op: str, *args: Any) -> Any:
    """`unless_refused`, for arguments that have passed `can_run`.

    The dispatcher would take a third of the call's time, so it is left out where it would only pass the call on.
    """
    is_direct = not (is_dynamo_compiling() or is_watched()) and are_ordinary(args)
    return unless_refused(OPS[op].run if is_direct else getattr(torch.ops.ferrum, op).default, *args)


def are_ordinary(values: Iterable[Any]) -> bool:
    """Whether each tensor among them is no more than its memory."""
    for each in values:
        if type(each) in PLAIN:
            if each.layout is not torch.strided or each.is_nested or each.is_neg():
                return False
        elif isinstance(each, Tensor):
            return False
    return True
