"""Recognizes a module by its structure and by running it on made-up weights. Its class and names do not matter."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_ferrum.nn.stand_ins import MLP, Norm, Projection, StandIn, is_hooked
from torch_ferrum.ops.activation import ACTIVATIONS, gated_activation_reference


def install(module: Module) -> str | None:
    """Gives the module a stand-in if one fits, and returns its kind. An MLP's projections must have had their turn."""
    is_plain = all(type(each) is torch.nn.Parameter for each in module.parameters(recurse=False))
    if is_plain and "forward" not in vars(module) and not is_hooked(module):
        with _probing():
            found = _match_mlp(module) if module._modules else _match_leaf(module)
        if found:
            module.forward = found
    return type(module.forward).__name__ if isinstance(module.forward, StandIn) else None


def gate_of_experts(module: Any) -> str | None:
    """The activation of one of transformers' experts modules, if `mixture_of_experts` computes the same."""
    extras = ("has_bias", "is_transposed", "has_post_expert_norm")
    is_plain = module.has_gate and not any(getattr(module, name, False) for name in extras)
    if not is_plain or not getattr(module, "is_concatenated", True):
        return None
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    with _probing():
        x = _probe(module.gate_up_proj.shape[1]).flatten(0, 1)
        actual = _outcome(module, lambda: module._apply_gate(x.clone()))
    return next((name for name in ACTIVATIONS if _agrees(actual, gated_activation_reference(x, name))), None)


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    """The same made-up values each time, which leave the program's random numbers as they were."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        yield


def _probe(width: int) -> Tensor:
    """Small rows show an epsilon, and large ones a clamp."""
    return (torch.randn(2, 3, width, dtype=torch.float32) + 0.5) * torch.tensor([1e-3, 1, 100])[:, None].float()


def _outcome(module: Module, run: Callable[[], Any]) -> Any:
    training = {each: each.training for each in module.modules()}
    try:
        module.eval()
        return run()
    except Exception:  # it takes other arguments or shapes, so it is something else
        return None
    finally:
        for each, was_training in training.items():
            each.training = was_training


def _agrees(actual: Any, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= 2e-6 * expected.abs().amax(-1, keepdim=True)).all())


def _match_leaf(module: Module) -> StandIn | None:
    shapes = {name: each.shape for name, each in module.named_parameters()}
    if not shapes.get("weight") or shapes.keys() - {"weight", "bias"} or module._buffers:
        return None
    if type(module).forward is torch.nn.Linear.forward:
        return Projection(module, transposed=False)
    width, *outputs = shapes["weight"]
    if len(outputs) > 1 or (outputs and "bias" not in shapes):
        return None
    given, x = {name: torch.randn(shape, dtype=torch.float32) for name, shape in shapes.items()}, _probe(width)
    actual = _outcome(module, lambda: torch.func.functional_call(module, given, (x.clone(),)))
    if actual is None:
        return None
    if outputs:  # as in GPT-2
        return Projection(module, transposed=True) if _agrees(actual, x @ given["weight"] + given["bias"]) else None
    for name, eps in vars(module).items():
        if isinstance(eps, float) and eps >= 0:
            if _agrees(actual, F.layer_norm(x, (width,), given["weight"], given.get("bias"), eps)):
                return Norm(module, name, centered=True)
            if "bias" not in given and _agrees(actual, F.rms_norm(x, (width,), given["weight"], eps)):
                return Norm(module, name, centered=False)
    return None


def _of_rank_one(outputs: int, inputs: int) -> Callable[[Tensor], Tensor]:
    """A random projection that costs little whatever its size."""
    column, row = torch.randn(inputs, 1, dtype=torch.float32) / inputs**0.5, torch.randn(outputs, dtype=torch.float32)
    return lambda x: (x @ column) * row


def _match_mlp(module: Module) -> StandIn | None:
    """Two or three projections, and nothing else that has weights."""
    parts = {child: child.forward for child in module.children() if isinstance(child.forward, Projection)}
    weights = {each for part in parts for each in part.parameters()}
    if len(parts) not in (2, 3) or set(module.parameters()) != weights or any(map(is_hooked, module.modules())):
        return None
    made_up = {part: _of_rank_one(*projection.weight.shape) for part, projection in parts.items()}

    @functools.cache
    def tried(width: int) -> tuple[Tensor, Any]:
        x = _probe(width)
        with contextlib.ExitStack() as patches:
            for part, function in made_up.items():
                patches.enter_context(mock.patch.dict(vars(part), forward=function))
            return x, _outcome(module, lambda: module(x.clone()))

    for (*first, last), activation in itertools.product(itertools.permutations(parts), ACTIVATIONS):
        (width, *others), inner = {parts[each].weight.shape[1] for each in first}, parts[last].weight.shape[1]
        sizes = [len(parts[each].weight) for each in first]
        if others or sizes not in ([inner], [2 * inner], [inner, inner]):
            continue
        (x, actual), gated = tried(width), sum(sizes) > inner
        hidden = torch.cat([made_up[each](x) for each in first], -1)
        hidden = gated_activation_reference(hidden, activation) if gated else ACTIVATIONS[activation](hidden)
        if _agrees(actual, made_up[last](hidden)) and (len(first) == 1 or _stack(*(parts[each] for each in first))):
            return MLP(module, activation, gated, [parts[each] for each in first], last, [*module._modules.values()])
    return None


def _stack(gate: Projection, up: Projection) -> bool:
    """Moves the two weights into one allocation, if one product can then do for both."""
    if gate.transposed or up.transposed or gate.module.bias is not None or up.module.bias is not None:
        return False
    if (gate.weight.dtype, gate.weight.device) != (up.weight.dtype, up.weight.device):
        return False
    gate.weight.data, up.weight.data = torch.cat([gate.weight, up.weight]).chunk(2)
    return True
