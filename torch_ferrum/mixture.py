"""What the back ends share of `mixture_of_experts`: its matrix products, and the order of a GPU's launches.

A *pair* is a token and one of its experts, numbered as in `ids`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.quant.layout import TILE, gated_width


@dataclass(frozen=True)
class ClampedSwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most `limit`, and up within it on both sides."""

    alpha: float
    limit: float


class Projection(NamedTuple):
    """A matrix for each expert. Here and in `MixtureCall`, a tensor is a `Spec` for a planner."""

    stack: Any
    layout: str | None
    bias: Any
    order: Any = None


class ExpertProduct(NamedTuple):
    """Row p of `out` is its row of x times `stack[ids[p]]`. x has a row for each pair, or else for each token.

    Its launch takes out, x, stack, bias, norm_weight and the routes. Pairs of no expert stay unwritten.
    """

    out: Spec
    x: Spec
    stack: Spec
    layout: str | None
    bias: Spec | None
    ids: Spec
    norm_weight: Spec | None
    eps: float
    gate: str | ClampedSwiGLU | None
    """The activation, if the stack has both the gate and the up projections."""
    is_down: bool


class MixtureCall(NamedTuple):
    """The op's arguments."""

    x: Any
    ids: Any
    weights: Any
    gate_up: Any
    down: Any
    activation: str
    residual: Any
    norm_weight: Any
    eps: float
    gate_up_layout: str | None
    down_layout: str | None
    gate_up_bias: Any
    down_bias: Any
    alpha: float
    limit: float
    gate_up_order: Any
    up: Any
    up_layout: str | None
    up_bias: Any
    up_order: Any
    activations: str

    @property
    def gate(self) -> str | ClampedSwiGLU:
        is_clamped = self.activation == "clamped_swiglu"
        return ClampedSwiGLU(float(self.alpha), float(self.limit)) if is_clamped else self.activation

    @property
    def inner_width(self) -> int:
        if self.up is None:
            return gated_width(self.gate_up.shape[1], self.gate_up_layout)
        return self.up.shape[1] * (TILE if self.up_layout else 1)

    @property
    def projections(self) -> dict[str, Projection]:
        """`gate_up`, `down`, and `up` if it is apart."""
        given = {
            "gate_up": Projection(self.gate_up, self.gate_up_layout, self.gate_up_bias, self.gate_up_order),
            "down": Projection(self.down, self.down_layout, self.down_bias),
            "up": Projection(self.up, self.up_layout, self.up_bias, self.up_order),
        }
        return {name: each for name, each in given.items() if each.stack is not None}

    @property
    def shares_rows(self) -> bool:
        """Whether just one product reads x, and as it is. Then that product may apply the norm."""
        return self.up is None and self.gate_up_order is None

    def rows_for_pairs(self, columns: int, dtype: torch.dtype | None = None) -> Spec:
        return Spec.dense((self.ids.numel, columns), dtype or self.x.dtype, self.x.device)

    def products(self, parts: Spec, fuses_norm: bool) -> list[ExpertProduct]:
        """One for each of `projections`. `parts` is the output of `down`."""
        hidden, norm_weight = self.rows_for_pairs(self.inner_width), self.norm_weight if fuses_norm else None
        x = Spec.dense(self.x.shape, self.x.dtype, self.x.device) if self.norm_weight and not fuses_norm else self.x

        def product(name: str, own: Projection) -> ExpertProduct:
            if name == "down":
                return ExpertProduct(parts, hidden, *own[:3], self.ids, None, self.eps, None, is_down=True)
            rows, gate = self.rows_for_pairs(x.shape[1]) if own.order else x.matrix(), None if self.up else self.gate
            return ExpertProduct(hidden, rows, *own[:3], self.ids, norm_weight, self.eps, gate, is_down=False)

        return [product(name, own) for name, own in self.projections.items()]


class Planners(NamedTuple):
    """A back end's kernels around the products."""

    rms_norm: Callable[[Spec, Spec, Spec, float], Launch]
    reorder: Callable[[Spec, Spec, Spec, Spec], Launch]
    """Of out, x, ids and order: gives each pair its token's row, in its expert's order of columns."""
    gated_activation: Callable[[Spec, Spec, str | ClampedSwiGLU, Spec], Launch]


def in_turn(
    call: MixtureCall,
    planners: Planners,
    products: Sequence[ExpertProduct],
    launches: Sequence[Launch],
    sort: Callable[[Tensor], Tensor] | None,
    combine: Launch,
) -> Launch:
    """The whole op from the `launches` of `products`. Their routes are what `sort` makes of the ids, or the ids."""
    hidden, normed = products[0].out, Spec.dense(call.x.shape, call.x.dtype, call.x.device)
    new_hidden, new_parts, new_normed = hidden.allocator(), products[1].out.allocator(), normed.allocator()
    norms_first = call.norm_weight and not products[0].norm_weight
    norm = planners.rms_norm(normed, call.x, call.norm_weight, call.eps) if norms_first else None
    gate = planners.gated_activation(hidden, hidden, call.gate, hidden) if call.up else None
    reordered = call.rows_for_pairs(call.x.shape[1])
    orders = (call.gate_up_order, call.up_order)
    reorders = [order and planners.reorder(reordered, normed if norm else call.x, call.ids, order) for order in orders]

    def rows(at: int, x: Tensor, ids: Tensor, order: Tensor | None) -> Tensor:
        if order is None:
            return x
        reorders[at](result := reordered.empty(), x, ids, order)
        return result

    def run(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *others: Tensor | None) -> None:
        gate_up, down, residual, norm_weight, gate_up_bias, down_bias, gate_up_order, up, up_bias, up_order = others
        if norm:
            norm(result := new_normed(), x, norm_weight)
            x, norm_weight = result, None
        routes = sort(ids) if sort else ids
        launches[0](hidden := new_hidden(), rows(0, x, ids, gate_up_order), gate_up, gate_up_bias, norm_weight, routes)
        if gate:
            launches[2](ups := new_hidden(), rows(1, x, ids, up_order), up, up_bias, None, routes)
            gates, hidden = hidden, new_hidden()
            gate(hidden, gates, ups)
        launches[1](parts := new_parts(), hidden, down, down_bias, None, routes)
        combine(out, parts, ids, weights, residual)

    return run
