"""What `torch.compile(backend="ferrum")` calls."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_ferrum import inductor_internals as inductor
from torch_ferrum.compile import draws
from torch_ferrum.compile.graph import hint
from torch_ferrum.compile.judge import Judge
from torch_ferrum.compile.rewrites import Rewrites

ALWAYS = "ferrum.always"
_HOOK = "joint_custom_pre_pass"
_SMALL_ELEMENTS = 2**12


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_constant(node: Node) -> bool:
    """Whether a float is a norm's `eps`, or comes from the `math` module, as in a GELU that is written out."""
    sums = [user for user in node.users if _name(user) == "add" and "mean" in map(_name, user.all_input_nodes)]
    is_eps = any(_name(root) in ("rsqrt", "sqrt") for total in sums for root in total.users)
    return is_eps or any(each.op == "placeholder" and "_math_" in each.name for each in node.all_input_nodes)


def _fix_constants(graph: Graph) -> None:
    """With dynamic shapes, Dynamo makes a tensor of each float. This has it trace again with the constants fixed."""
    floats = {node: each for node in graph.nodes if isinstance(each := node.meta.get("example_value"), torch.SymFloat)}
    symbols = {str(name) for node in filter(_is_constant, floats) for name in floats[node].node.expr.free_symbols}
    if loose := [symbol for symbol in symbols if not inductor.TensorifyState.should_specialize(symbol)]:
        for symbol in loose:
            inductor.TensorifyState.specialize(symbol)
        raise inductor.TensorifyScalarRestartAnalysis


def _settings_for_fewer_launches(graph: Graph) -> dict[str, Any]:
    """Where all tensors are small, only launches cost time, and an unrolled reduction adds one."""
    tensors = [each for node in graph.nodes if isinstance(each := node.meta.get("example_value"), torch.Tensor)]
    if any(math.prod(hint(size) or _SMALL_ELEMENTS for size in each.shape) > _SMALL_ELEMENTS for each in tensors):
        return {}
    return {"unroll_reductions_threshold": 1}  # it cannot share a kernel with the next reduction


class CompileBackend:
    __name__ = "ferrum"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        inner_compile: Any = None,
        **compiler_arguments: Any,
    ) -> Any:
        _fix_constants(module.graph)
        options = dict(options or {})
        judge = Judge(always=bool(options.pop(ALWAYS, False)))
        settings = draws.SETTINGS | _settings_for_fewer_launches(module.graph)
        settings |= inductor.settings_of(mode, options)
        earlier = settings.get(_HOOK, getattr(inductor.config, _HOOK)) or []
        settings[_HOOK] = Rewrites(judge, earlier if isinstance(earlier, Sequence) else [earlier])
        inner = functools.partial(draws.compile_in_order, inner_compile or inductor.compile_fx_inner)
        compiler_arguments.setdefault("decompositions", draws.decompositions_for(settings))
        return inductor.compile_fx(module, inputs, inner, config_patches=settings, **compiler_arguments)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        inductor.reset_cudagraph_trees()


backend = CompileBackend()
