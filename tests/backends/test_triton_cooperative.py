"""Hopper's products of many rows, in tiles of every size, with edges that the last tiles overlap."""

import pytest
import torch
from proving import prove

if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from fixed_tiles import in_tile

from torch_ferrum.testing.case import builtin
from torch_ferrum.testing.cases import gemm, quantized
from torch_ferrum.triton.gemm.cooperative import Cooperative
from torch_ferrum.triton.gemm.swapped import Swapped
from torch_ferrum.triton.quantized.cooperative import PackedCooperative

SIZES = range(64, 257, 32)
SHAPES = [(77, 544, 256), (600, 4_512, 768)]
LAYER = {"activation": "silu", "gated": True, "constant_weight": True}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("width", SIZES)
def test_floats(width, gated):
    with in_tile(Cooperative(width, cluster=1 + (width // 32 + gated) % 2)):
        for rows, n, k in SHAPES:
            case = builtin("gemm", "", gemm.product, rows, n, k - 24, "bias", "residual", **LAYER if gated else {})
            prove(case, "cuda", torch.bfloat16 if gated else torch.float16)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("height", SIZES[1:])
def test_swapped_floats(height, gated):
    with in_tile(Swapped(height, cluster=1 + bool(height % 96), split_k=1 + 2 * (height // 32 % 3 == gated))):
        for rows, n, k in [(77, 544, 256), (500, 18_016, 768)]:
            case = builtin("gemm", "", gemm.product, rows, n, k - 24, "bias", "residual", **LAYER if gated else {})
            prove(case, "cuda", torch.bfloat16 if gated else torch.float16)


@pytest.mark.parametrize(("index", "layout"), [*enumerate(quantized.LAYOUTS)])
def test_packed(index, layout):
    options = LAYER if index % 2 else {}
    with in_tile(PackedCooperative(SIZES[index % len(SIZES)], cluster=1 + bool(index % 5), split_k=1 + index % 3 // 2)):
        for rows, n, k in SHAPES:
            case = builtin(
                "quantized_gemm", layout, quantized.product, layout, rows, n, k, "bias", "residual", **options
            )
            prove(case, "cuda", torch.bfloat16 if index % 4 < 3 else torch.float16)
