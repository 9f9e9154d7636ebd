"""Keeps Inductor from sending a write to the wrong part of a tensor.

Inductor rebuilds each written argument of a custom op from its base and the storage offsets seen while tracing. Three
of its faults make those offsets silently wrong. Two are repaired here; the third, fixed in later torch, is refused.
"""

import functools
from typing import Any

import torch

from torch_ferrum.torch_internals import schema, without_dispatch_modes

_TRACED = "ferrum_traced_offset"


@functools.cache
def protect_writes() -> None:
    """Registers the repairs. Importing Inductor takes seconds, so this waits until a mutating op is traced."""
    with without_dispatch_modes():
        from torch_ferrum.inductor_internals import (
            CallFunctionVarArgs,
            post_grad_patterns,
            register_graph_pattern,
            register_lowering,
        )

    register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)(_traced_offset)
    mutation = CallFunctionVarArgs(torch.ops.higher_order.auto_functionalized_v2)
    register_graph_pattern(mutation, pass_dict=post_grad_patterns[-1])(_restore_copies)


def _traced_offset(view: Any) -> Any:
    """Inductor has no lowering of its own, and its fallback answers 0: a write to `x[1]` would land on `x[0]`."""
    from torch_ferrum.inductor_internals import virtualized

    meta = virtualized.graph.current_node.meta
    offset = meta.get(_TRACED, meta["val"])
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def _restore_copies(match: Any, op: Any, **arguments: Any) -> None:
    """Inductor replaces a written `x[1:].clone()` by `x[1:]`, but still takes it to start at offset 0."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    (node,) = match.nodes
    if getattr(op, "namespace", None) != "ferrum" or "eager_input_vals" not in node.meta:
        return
    bases, traced_arguments = list(arguments["_all_bases"]), node.meta["eager_input_vals"][1]
    for name, offset in arguments.items():
        # Torch 2.14 works a symbolic offset out anew, from the replacement.
        if name.endswith("_storage_offset") and isinstance(offset, torch.fx.Node):
            offset.meta[_TRACED] = offset.meta["val"] = traced_arguments[name]
    for index, traced in enumerate(traced_arguments["_all_bases"]):
        value = bases[index].meta["val"]
        if not statically_known_true(value.storage_offset() == traced.storage_offset()):
            with node.graph.inserting_before(node):
                bases[index] = node.graph.call_function(torch.ops.aten.clone.default, (bases[index],))
            with value.fake_mode:
                bases[index].meta["val"] = value.clone()
        elif torch.__version__ < "2.13" and not statically_known_true(value.storage_offset() == 0):
            _refuse_offset_counted_twice(op, arguments, index)
    node.update_kwarg("_all_bases", bases)


def _refuse_offset_counted_twice(op: Any, arguments: dict[str, Any], index: int) -> None:
    """Before torch 2.13, Inductor adds an input's own offset again when it rebuilds a view of it or copies it."""
    may_be_copied = len(arguments["_all_bases"][index].users) > 2  # besides this op and the write back
    for name in (argument.name for argument in schema(op).arguments):
        if arguments.get(f"_{name}_base_index") == index and (may_be_copied or f"_{name}_storage_offset" in arguments):
            raise RuntimeError(
                f"{op}: {name} must not be part of an input that starts inside its storage, as `x[1:]` does: "
                "Inductor would write to the wrong place. Pass the whole tensor or a clone, or use torch 2.13 or later"
            )
