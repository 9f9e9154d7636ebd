"""Every private name of Dynamo and Inductor that the package uses. Importing this takes seconds.

None has a public path. If a release lacks one, the feature that needs it raises, as `torch_internals` describes.
The functions from `before_removing_no_ops` on change Inductor for the whole process; `ops/inductor` calls each once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_ferrum.torch_internals import find, schema

config = find("torch._inductor.config:")
compile_fx = find("torch._inductor.compile_fx:compile_fx")
compile_fx_inner = find("torch._inductor.compile_fx:compile_fx_inner")
decompositions = find("torch._inductor.decomposition:select_decomp_table")
reset_cudagraph_trees = find("torch._inductor.cudagraph_trees:reset_cudagraph_trees")
CustomGraphPass = find("torch._inductor.custom_graph_pass:CustomGraphPass")
hash_of_files = find("torch._inductor.custom_graph_pass:get_hash_for_files")
patch_aot_config = find("torch._functorch.config:patch")
force_stride_order = find("torch._inductor.inductor_prims:force_stride_order")

TensorifyState = find("torch._dynamo.symbolic_convert:TensorifyState")
TensorifyScalarRestartAnalysis = find("torch._dynamo.exc:TensorifyScalarRestartAnalysis")
detect_fake_mode = find("torch._guards:detect_fake_mode")
enable_python_dispatcher = find("torch._dispatch.python:enable_python_dispatcher")

_PyCodeCache = find("torch._inductor.codecache:PyCodeCache")
_post_grad = find("torch._inductor.fx_passes.post_grad:")
_patterns = find("torch._inductor.pattern_matcher:")
_functionalization = find("torch._higher_order_ops.auto_functionalize:")
_register_lowering = find("torch._inductor.lowering:register_lowering")
_scheduler = find("torch._inductor.scheduler:")
_virtualized = find("torch._inductor.virtualized:V")
_FallbackKernel = find("torch._inductor.ir:FallbackKernel")
_InductorWrapper = find("torch:_TorchCompileInductorWrapper")

WRITE = _functionalization.auto_functionalized_v2
"""A mutating custom op in a functional graph. It returns the op's results, then the new value of each written base."""


def _aten(*names: str) -> tuple[Any, ...]:
    return tuple(op for name in names if (op := find(f"torch:ops.aten.{name}", False)))


UNSAFE_VIEWS = _aten("_unsafe_view")
INDEXED_UPDATES = _aten("index_put", "_unsafe_index_put")
FUSED_ATTENTION = _aten(
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def settings_of(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's settings for these arguments of `torch.compile`."""
    return _InductorWrapper(mode, options, None).config


def is_erased(node: Node) -> bool:
    return node._erased


def generated_modules(compiled: Any) -> set[ModuleType]:
    """The Python that Inductor wrote for a result of `compile_fx_inner`. It may have been loaded more than once."""
    return {module for module in _PyCodeCache.modules if module.key == compiled.cache_key}


def has_generated_kernels(compiled: Any) -> bool:
    return compiled.metrics_deltas.generated_kernel_count > 0


def wrap_call(compiled: Any, wrapper: Callable[[Any, list[Any]], Any]) -> None:
    """Has each call of the compiled graph go to `wrapper`, with the function that runs it and its inputs."""
    compiled.current_callable = functools.partial(wrapper, compiled.current_callable)


def add_to_cache_key(name: str, value: str) -> None:
    if config.unsafe_marked_cacheable_functions.get(name) != value:
        # Assigned anew: torch keeps a copy of its settings for the key, and misses a change in place.
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: value}


def written_bases(write: Node) -> Any:
    return write.kwargs["_all_bases"]


class Written(NamedTuple):
    name: str
    base: Node
    is_strided: bool
    """Whether the argument is rebuilt from the base by `as_strided`."""


def written_arguments(write: Node) -> list[Written]:
    names = [argument.name for argument in schema(write.args[0]).arguments if argument.is_write]
    return [
        Written(name, written_bases(write)[index], f"_{name}_storage_offset" in write.kwargs)
        for name in names
        if (index := write.kwargs[f"_{name}_base_index"]) is not None
    ]


def before_removing_no_ops(prepare: Callable[[Graph], None]) -> None:
    """Runs `prepare` on every graph before Inductor's first simplification, and again before later ones.

    The public hook is one setting, which a user's own pass would replace.
    """
    remove = _post_grad.remove_noop_ops

    @functools.wraps(remove)
    def prepared(graph: Graph) -> None:
        prepare(graph)
        remove(graph)

    _post_grad.remove_noop_ops = prepared


def after_removing_no_ops(op: Any, rewrite: Callable[[Node], None]) -> None:
    """Runs `rewrite` on each call of `op` after the last simplification, and before updates become writes."""
    register = _patterns.register_graph_pattern(
        _patterns.CallFunctionVarArgs(op), pass_dict=_post_grad.pass_patterns[-1]
    )
    register(lambda match, *args, **kwargs: rewrite(*match.nodes))


def after_restoring_writes(finish: Callable[[Graph], None]) -> None:
    """Runs `finish` on every graph once its mutating ops are plain calls again, just before it is lowered."""
    restore = _post_grad.decompose_auto_functionalized

    @functools.wraps(restore)
    def finished(graph: Graph) -> None:
        restore(graph)
        finish(graph)

    _post_grad.decompose_auto_functionalized = finished


def written_values(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call writes to."""
    declared = schema(op).arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
    return [given[each.name] for each in declared if each.is_write and given.get(each.name) is not None]


def accept_present_strides(call: Node) -> None:
    """Otherwise Inductor copies each argument of a custom op whose strides are not those of the first trace."""
    call.meta["eager_input_vals"] = torch.fx.map_arg((call.args, call.kwargs), lambda node: node.meta["val"])


def lower_storage_offsets() -> None:
    """Inductor has no lowering of its own, and its fallback answers 0: a write to `x[1]` would land on `x[0]`."""

    @_register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def traced_offset(view: Any) -> Any:
        offset = _virtualized.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def read_before_writes(namespace: str) -> None:
    """Inductor computes a pointwise result late, and stores those that read a written buffer just *after* the op."""
    create = _FallbackKernel.create.__func__

    def after_readers(kind: type, op: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(op, "namespace", None) == namespace:
            for target in written_values(op, args, kwargs):
                target.realize()
                _store_readers(target.get_name())
        return create(kind, op, *args, **kwargs)

    _FallbackKernel.create = classmethod(after_readers)


def _store_readers(name: str) -> None:
    _virtualized.graph.mark_buffer_mutated(name)
    if (buffer := _virtualized.graph.name_to_buffer.get(name)) is not None:
        for aliased in buffer.get_inputs_that_alias_output():  # a view in a dtype of another size has its own name
            _store_readers(aliased)


def refresh_written_views(allows_slices: Callable[[Tensor], bool]) -> None:
    """Torch describes a written view by the layout that it was made with, though its base may have been laid anew.

    A view is described as a slice only if `allows_slices` accepts its base, and otherwise by its strides.
    """
    torchs = _functionalization
    is_alias, as_slice, describe = torchs.is_alias, torchs.try_use_slice, torchs.write_view_information_to_args

    def now(tensor: Any) -> Tensor:
        return tensor.from_functional() if hasattr(tensor, "from_functional") else tensor

    def refreshed(names: list[str], types: Any, kwargs: dict[str, Any], *args: Any) -> None:
        describe(names, types, kwargs, *args)
        for name in names:
            if f"_{name}_storage_offset" in kwargs:
                view = now(kwargs[name])
                kwargs.update({f"_{name}_stride": view.stride(), f"_{name}_storage_offset": view.storage_offset()})

    torchs.is_alias = lambda base, view: is_alias(now(base), now(view))
    torchs.try_use_slice = lambda base, view: as_slice(now(base), now(view)) if allows_slices(now(base)) else None
    torchs.write_view_information_to_args = refreshed


def keep_order_when_fusing() -> None:
    """To fuse CPU loops of different shapes, Inductor analyses them anew, and forgets which writes they must follow."""
    analyse = _scheduler.SchedulerNode.recompute_size_and_body

    @functools.wraps(analyse)
    def remembering(node: Any, *args: Any, **kwargs: Any) -> None:
        order = [dep for dep in node.read_writes.reads if isinstance(dep, _scheduler.WeakDep | _scheduler.StarDep)]
        analyse(node, *args, **kwargs)
        accesses = functools.reduce(lambda found, dep: found.with_read(dep), order, node.read_writes)
        node.set_read_writes(accesses.rename(node.mutation_renames))

    _scheduler.SchedulerNode.recompute_size_and_body = remembering
