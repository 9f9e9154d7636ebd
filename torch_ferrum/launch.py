"""The contract between the op layer and the back ends.

A back end has one *planner* per op, named after it. The planner gets the op's outputs and then its arguments, with a
`Spec` in place of each tensor, and returns a `Launch`. It sees nothing but the cache key, so its result can be reused.
The key includes `invariance.is_batch_invariant()`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_ferrum import torch_internals

ALIGNMENT = 16
MAX_SCORES = 2**25

Launch = Callable[..., None]
"""Runs the kernels. Takes the outputs, then the tensor arguments in schema order, with None for absent ones."""


class Spec(NamedTuple):
    """All that a planner may know about a tensor. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Spec":
        """A fresh contiguous tensor, such as a workspace."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype, device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def allocator(self) -> Callable[[], torch.Tensor]:
        """`empty`, at its quickest."""
        return torch_internals.allocator(self.shape, self.strides, self.dtype, self.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first one to just past the last, gaps included."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.numel else 0

    def matrix(self) -> "Spec":
        """The same memory as [rows, last dimension]. The op's layouts say which arguments allow this."""
        (rows,), ((row_stride,),) = coalesce(self.shape[:-1], self.strides[:-1])
        width = self.shape[-1] if self.shape else 1
        return self._replace(shape=(rows, width), strides=(row_stride, self.strides[-1] if width > 1 else 1))

    def transposed(self, first: int, second: int) -> "Spec":
        order = {first: second, second: first}
        axes = [order.get(axis, axis) for axis in range(len(self.shape))]
        return self._replace(shape=tuple(self.shape[at] for at in axes), strides=tuple(self.strides[at] for at in axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Spec":
        kept = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(kept)) + kept)


def coalesce(shape: Sequence[int], *strides: Sequence[int]) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """Merges neighbouring dimensions that every given layout steps through evenly. At least one dimension remains."""
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for size, *step in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == tuple(size * each for each in step):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(tuple(step))
    if not sizes or 0 in sizes:
        return (math.prod(sizes),), ((0,),) * len(strides)
    return tuple(sizes), tuple(zip(*steps, strict=True))


class ConvSteps(NamedTuple):
    """A value for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def in_three_dimensions(
    specs: Sequence[Spec], stride: list[int], padding: list[int], dilation: list[int]
) -> tuple[list[Spec], ConvSteps]:
    """A convolution's tensors and steps, with axes of size 1 in front of fewer than three spatial ones."""
    rank = len(specs[0].shape) - 2

    def widened(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
        return (*values[:-rank], *[filler] * (3 - rank), *values[-rank:])

    tensors = [spec._replace(shape=widened(spec.shape, 1), strides=widened(spec.strides, 0)) for spec in specs]
    steps = zip((stride, padding, dilation), (1, 0, 1), strict=True)
    return tensors, ConvSteps(*(widened(tuple(values) * (rank // len(values)), filler) for values, filler in steps))


def score_scale(q: Spec, scale: float | None) -> float:
    """The factor on attention's scores."""
    return float(q.shape[-1] ** -0.5 if scale is None else scale)


def key_reach(causal: bool, window: int | None, lookahead: int, most: int) -> tuple[int, int]:
    """The window and lookahead that say the same as attention's options. `most` exceeds every length."""
    return min(window or most, most), min(lookahead, most) if causal else most


def token_major(out: Spec, *others: Spec | None) -> list[Any]:
    """Attention's tensors as `[batch, tokens, heads, ...]`. If `out` is packed, they become a batch of one."""
    if len(out.shape) == 4:
        return [spec and spec.transposed(1, 2) for spec in (out, *others)]
    return [spec and spec._replace(shape=(1, *spec.shape), strides=(0, *spec.strides)) for spec in (out, *others)]


def in_memory_order(target: Spec, source: Spec) -> tuple[Spec, Spec]:
    """Both with the target's shape, in as few dimensions as possible, and with its smallest stride last."""
    order = sorted(range(len(target.shape)), key=lambda axis: -target.strides[axis])
    layouts = (target.shape, target.strides, source.broadcast_to(target.shape).strides)
    shape, strides = coalesce(*([values[axis] for axis in order] for values in layouts))
    return target._replace(shape=shape, strides=strides[0]), source._replace(shape=shape, strides=strides[1])


@dataclass(frozen=True)
class Candidates:
    """What a planner returns in place of a launch when there is more than one way to run."""

    problem: str
    """Names the problems that share a tuning result, with row counts bucketed."""
    options: Mapping[str, Callable[[], Launch]]
    default: str
    """Runs unless a saved result names another."""
    fallback: str
    """Trusted: the others must agree with it."""


def bucket(rows: int) -> int:
    """The next power of two."""
    return 1 << max(rows - 1, 0).bit_length()


def share_addresses(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the tensors' `data_ptr` values can be compared. On MPS, each is a buffer's handle plus an offset."""
    return not first.is_mps or first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def skip(*tensors: torch.Tensor | None) -> None:
    """The launch for an empty problem."""


class Staging(NamedTuple):
    """A tensor as the caller has it, and as a kernel needs it."""

    given: Spec
    needed: Spec


def through_copies(
    launch: Launch,
    plan_copy: Callable[[Spec, Spec], Callable[..., object]],
    staged: Mapping[int, Staging],
    *,
    read: Collection[int],
    written: Collection[int],
) -> Launch:
    """Runs `launch` on copies of the tensors at the positions `staged`. A copy takes its target, then its source."""
    allocators = [(at, each.needed.allocator()) for at, each in staged.items()]
    inward = [(at, plan_copy(each.needed, each.given)) for at, each in staged.items() if at in read]
    outward = [(at, plan_copy(each.given, each.needed)) for at, each in staged.items() if at in written]

    def run(*tensors: torch.Tensor | None) -> None:
        copies = list(tensors)
        for at, allocate in allocators:
            copies[at] = allocate()
        for at, copy in inward:
            copy(copies[at], tensors[at])
        launch(*copies)
        for at, copy in outward:
            copy(tensors[at], copies[at])

    return run


def moving_safely(
    plan_copy: Callable[..., Launch], src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int
) -> Launch:
    """`copy_slice` for a parallel copy, which must go through a buffer when the two ranges overlap."""
    if length == 0:
        return skip
    size, buffer = src.dtype.itemsize, Spec.dense((length,), src.dtype, src.device)
    direct = plan_copy(src, src_offset, dst, dst_offset, length)

    def run(source: torch.Tensor, target: torch.Tensor) -> None:
        distance = target.data_ptr() - source.data_ptr() + (dst_offset - src_offset) * size
        if abs(distance) >= length * size or not share_addresses(source, target):
            direct(source, target)
        else:
            plan_copy(src, src_offset, buffer, 0, length)(source, held := buffer.empty())
            plan_copy(buffer, 0, dst, dst_offset, length)(held, target)

    return run


class RopeOptions(NamedTuple):
    """The scalars that `qk_norm_rope` and `decode_attention` share."""

    eps: float = 0.0
    interleaved: bool = False
    parts: str = "qkv"
    v_norm: bool = False
    q_growth: float = 0.0
    q_growth_step: int = 1

    @property
    def kv_parts(self) -> int:
        """How many runs of KV heads follow the queries. The last holds the values."""
        return len(self.parts) - 1


def in_slabs(
    plan: Callable[[Spec, int, int], tuple[Launch, Launch]], tokens: int, groups: int, device: torch.device
) -> Launch:
    """`indexer_select` on as many tokens at a time as fit in a bounded workspace of scores.

    `plan` takes that and a range of tokens, and returns the launches that score the groups and that pick among them.
    """
    height = min(max(MAX_SCORES // max(groups, 1), 1), tokens)
    workspace = Spec.dense((height, max(groups, 1)), torch.float32, device)
    slabs = [plan(workspace, start, min(start + height, tokens)) for start in range(0, tokens, height)]
    allocate = workspace.allocator()

    def run(picked: torch.Tensor, lengths: torch.Tensor, q: torch.Tensor, pooled: torch.Tensor, *batch: Any) -> None:
        scores = allocate()
        for score, pick in slabs:
            score(scores, q, pooled, *batch)
            pick(picked, lengths, scores, *batch)

    return run
