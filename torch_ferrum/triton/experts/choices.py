"""The kernels and tile shapes that suit a mixture. They depend on the token count only through its bucket."""

from collections.abc import Callable, Sequence

import torch

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import bucket
from torch_ferrum.quant.layout import BLOCK, Layout
from torch_ferrum.triton.experts import eight_bit
from torch_ferrum.triton.experts.by_pair import AnyVector, ByPair
from torch_ferrum.triton.experts.eight_bit import ExpertEightBit
from torch_ferrum.triton.experts.grouped import AnyTile, Grouped
from torch_ferrum.triton.experts.hopper import ExpertHopper
from torch_ferrum.triton.experts.narrow import ExpertNarrow
from torch_ferrum.triton.experts.operands import SPAN
from torch_ferrum.triton.experts.persistent import ExpertPersistent
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.sorted_rows import MAX_WIDTH, SortedRows
from torch_ferrum.triton.experts.tiled import ExpertTile
from torch_ferrum.triton.gemm import vector
from torch_ferrum.triton.quantized import staging
from torch_ferrum.triton.quantized import vector as quantized
from torch_ferrum.triton.quantized.eight_bit.choices import can_round
from torch_ferrum.triton.quantized.eight_bit.product import EightBit
from torch_ferrum.triton.quantized.narrow import RUN
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import in_aligned_rows

Config = ByPair | Grouped | SortedRows

_MOST_PAIRS = 1024
_PAIRS_PER_EXPERT = {"float32": 2, "packed": 1 / 2, "16 bits": 1 / 8}
"""Up to which `ByPair` wins. Pairs that share an expert each read it, which costs less than sorting only while that
is rare. Without tensor cores, a group's idle rows cost time too."""
_MOST_LOOKED_UP_BYTES = 128 << 20
"""`ByPair` decodes a codebook more slowly than `SortedRows`, which beyond these has made up for its sort."""
_LEAST_ROUNDED_SHARE = {8: 64, 4: 128}
"""By the weights' bits: the pairs for each expert from which the 8-bit tensor cores make up for the rounding."""


def configs(products: Sequence[ExpertGemm]) -> list[Config]:
    """The default first, the fallback last."""
    first, (tokens, top_k) = products[0], products[0].ids.shape
    pairs = bucket(tokens) * top_k
    offered: list[Config] = [*_packed(products, pairs), *_grouped(products, pairs)]
    if sorted_rows := _sorted_rows(products, pairs):
        offered.insert(_narrow_wins(first, pairs), sorted_rows)
    if pairs <= _MOST_PAIRS and not is_batch_invariant():  # these, and the narrow ones, share K among threads
        by_pair = list(map(ByPair, *map(_vectors, products)))
        kind = "float32" if first.x.dtype == torch.float32 else "packed" if first.layout else "16 bits"
        is_slow = sorted_rows and pairs * _looked_up_bytes(products) > _MOST_LOOKED_UP_BYTES
        wins = tokens == 1 or (pairs <= _PAIRS_PER_EXPERT[kind] * first.experts and not is_slow)
        offered = [*by_pair, *offered] if wins else [*offered, *by_pair]
    return [*offered, Grouped(16, *[ExpertTile(64, 32, warps=4, stages=2)] * len(products))]


def rounding_config(products: Sequence[ExpertGemm], activations: str) -> SortedRows | None:
    """For the 8-bit tensor cores, if every product may use them and that is faster. Few rows are never rounded."""
    first, (tokens, top_k) = products[0], products[0].ids.shape
    layouts = [each.packed.layout for each in products if each.packed]
    if is_batch_invariant() or sum(can_round(each, first.x, activations) for each in layouts) < len(products):
        return None
    share = bucket(tokens) * top_k // first.experts
    if share < max(_LEAST_ROUNDED_SHARE[each.bits] for each in layouts):
        return None
    rows = min(bucket(2 * share), 256)
    return SortedRows(rows, *(_eight_bit(hardware(first.x.device), each, activations, rows) for each in layouts))


def _eight_bit(gpu: Hardware, layout: Layout, activations: str, rows: int) -> ExpertEightBit:
    sizes = EightBit(rows, eight_bit.BLOCK_K.value, eight_bit.WARPGROUPS.value, stages=1)
    return ExpertEightBit(activations, rows // 4, gpu.stages(sizes.stage_bytes(layout), 12, sizes.epilogue_bytes))


def _looked_up_bytes(products: Sequence[ExpertGemm]) -> int:
    """Of one expert."""
    return sum(each.matrix.numel for each in products if each.packed and each.packed.layout.codebook)


def _vectors(product: ExpertGemm) -> list[AnyVector]:
    k, packed = product.x.shape[1], product.packed
    if k > vector.MAX_UNROLLED_K:
        return []
    if packed is None:
        columns = min(max(k & -k, 256), 1024)
        shapes = ((2048 // columns, 1 + (columns > 256)), (4096 // columns, 4))
        return [vector.Vector(rows, columns, warps, 4, 0) for rows, warps in shapes]
    if packed.layout.kind == "fp" or not hardware(product.x.device).runs_gluon:
        return []
    for_one_step = max(bucket(packed.blocks) // 8, 1)
    shapes = ((2, 1), (2, 2)) if product.gate else ((1, 4), (2, 2))
    if for_one_step > 8 and 4 * packed.blocks <= 3 * bucket(packed.blocks):  # one step would leave many warps idle
        shapes = ((2, 4), shapes[0])
    return [
        quantized.PackedVector(tiles, min(max(for_one_step // n, 1), 16), min(n, 3), min(n, 3)) for tiles, n in shapes
    ]


def _group_rows(product: ExpertGemm, pairs: int, least: int) -> int:
    """A group has room for about twice an expert's share, so that few experts are read twice."""
    return min(max(bucket(2 * pairs // product.experts), least), 256 // product.x.dtype.itemsize)


def _narrow_wins(product: ExpertGemm, pairs: int) -> bool:
    """With few rows and codes that are quick to decode, its many short programs end more evenly."""
    assert product.packed
    return _group_rows(product, pairs, least=8) == 8 and not product.packed.layout.codebook


def _sorted_rows(products: Sequence[ExpertGemm], pairs: int) -> SortedRows | None:
    """For codes of 4 or 8 bits on Hopper. It takes K in an order of its own."""
    gpu, x, rows = hardware(products[0].x.device), products[0].x, _group_rows(products[0], pairs, least=16)
    if gpu.capability != 90 or x.dtype == torch.float32 or x.shape[1] > MAX_WIDTH or is_batch_invariant():
        return None
    tiles = [tile for each in products if (tile := _persistent(gpu, each, rows))]
    return SortedRows(rows, *tiles) if len(tiles) == len(products) else None


def _persistent(gpu: Hardware, product: ExpertGemm, rows: int) -> ExpertPersistent | None:
    """An SM has 16 warps that multiply, if their sums leave the registers. Steps are as long as three stages allow."""
    k, weight = product.x.shape[1], product.packed
    if not weight or weight.layout.bits not in (4, 8) or k % SPAN.value:
        return None
    warps, programs = (4, 4) if rows == 16 else (8, 2) if rows <= 64 else (8, 1)
    for block_k in (256, 128, 64):
        tile = ExpertPersistent(block_k, warps, 0, programs)
        stages = min(tile.most_stages(gpu, weight.layout, rows), 8)
        if weight.layout.group <= block_k <= k and stages >= 3:
            return tile._replace(stages=stages)
    return None


def _packed(products: Sequence[ExpertGemm], pairs: int) -> list[Grouped]:
    """The loops of the dense packed kernels. A float stack beside a packed one keeps its tile."""
    first, layouts = products[0], [each.layout for each in products]
    gpu, inputs = hardware(first.x.device), [each.x for each in products if not each.is_down]
    has_tensor_cores = all(x.dtype != torch.float32 and in_aligned_rows(x) and x.strides[0] % 8 == 0 for x in inputs)
    if not (gpu.runs_gluon and has_tensor_cores and any(layouts)):
        return []
    rows = _group_rows(first, pairs, least=8)

    def matched(height: int, packed_tiles: Callable[[Packed], Sequence[AnyTile]]) -> list[Grouped]:
        height = height if all(layouts) else max(height, 16)
        tiles = (packed_tiles(each.packed) if each.packed else _tiles(each, height) for each in products)
        return [Grouped(height, *each) for each in zip(*tiles, strict=False)]

    narrow, hopper, tall = [], [], max(rows, 32)
    if not is_batch_invariant() and rows <= 32 and max(each.x.shape[1] for each in products) <= vector.MAX_UNROLLED_K:
        narrow = matched(min(rows, 16), _narrows)
    if gpu.capability == 90:
        hopper = matched(tall, lambda weight: [_hopper(gpu, weight, tall)])
    return [*narrow, *hopper] if rows == 8 else [*hopper, *narrow]


def _narrows(weight: Packed) -> list[ExpertNarrow]:
    """A warp takes up to 16 steps. Four tiles share each load of x, if their blocks leave the registers for it."""
    spans, layout = bucket(weight.blocks) // RUN.value, weight.layout
    needs_two = spans > 8 or layout.group > RUN.value * BLOCK  # a step must cover whole records
    warps = min(max(spans // 16, 2 if needs_two else 1), 16)
    is_small = weight.is_small and not layout.subgroup
    return [ExpertNarrow(tiles, warps, stages=2) for tiles in ((4, 2) if is_small else (2, 4))]


def _hopper(gpu: Hardware, weight: Packed, rows: int) -> ExpertHopper:
    """With as many stages as leave room for a second program on the SM."""
    block_k, warps = 128, 8
    stage = 2 * rows * block_k + warps * block_k // BLOCK * staging.block_bytes(weight.layout)
    stages = max(gpu.stages(2 * stage, most=4, reserved=4 << 10), 2)
    return ExpertHopper(block_k, warps, stages, heights=2 if rows == 32 else 3)


def _grouped(products: Sequence[ExpertGemm], pairs: int) -> list[Grouped]:
    rows = _group_rows(products[0], pairs, least=16)
    return [Grouped(rows, *tiles) for tiles in zip(*(_tiles(each, rows) for each in products), strict=True)]


def _tiles(product: ExpertGemm, rows: int) -> list[ExpertTile]:
    gpu, itemsize = hardware(product.x.device), product.x.dtype.itemsize

    def cut(block_n: int, block_k: int, warps: int) -> ExpertTile:
        stage = (rows + block_n) * block_k * itemsize
        return ExpertTile(block_n, block_k, warps, max(gpu.stages(stage, most=3, reserved=stage), 2))

    if product.layout:
        shapes = [(128, 64, 8), (64, 64, 4)]
    elif rows == 128:  # the arithmetic counts
        shapes = [(256, 64, 8), (128, 64, 8)]
    else:
        shapes = [(64, 256 // itemsize, 4), (128, 128 // itemsize, 4)]
    return [cut(*shape) for shape in shapes]
