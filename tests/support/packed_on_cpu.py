"""What the tests of the CPU's instruction sets check of packed products, natively and under the sanitizers."""

import torch

import torch_ferrum as ferrum
from torch_ferrum.quant.layout import BLOCK, Layout
from torch_ferrum.quant.packing import unpack
from torch_ferrum.testing import CASES, Draw, builtin
from torch_ferrum.testing.cases.quantized import LAYOUTS, product


def _largest_sums(draw, name, rows):
    """Row i of the weight repeats code i, and all but one of a block of x is at its least or greatest step."""
    layout = Layout.parse(name)
    count = max(1 << layout.bits, 16)
    arguments = product(draw, name, rows, count, 256)
    weight = unpack(arguments["weight"], layout, count)
    weight.codes[:] = torch.arange(count)[:, None] % (1 << layout.bits)
    x = (2.0 * draw.integers(rows, 256 // BLOCK, 1, high=2) - 1).repeat(1, 1, BLOCK)
    x[..., 5] *= -1
    return arguments | {"x": x.flatten(1).to(draw.dtype), "weight": weight.pack()}


LARGEST_SUMS = [
    builtin("quantized_gemm", f"largest sums of {name}, {rows} rows", _largest_sums, name, rows, dtypes=[torch.float32])
    for name in LAYOUTS
    for rows in (1, 9)
    if Layout.parse(name).kind != "fp"
]
PACKED_PRODUCTS = [*(case for case in CASES if case.op == "quantized_gemm"), *LARGEST_SUMS]
"""All that an extension of an instruction set changes."""


def assert_rows_keep_their_bits(layout):
    """One row takes other loops than several, and a few rows other tiles than many."""
    draw = Draw(torch.float32)
    arguments = product(draw, layout, 1, 96, 2048, "bias", "norm_weight", activation="silu", gated=True)
    x, residual = draw.normal(53, 2048), draw.normal(53, 48)

    def first(rows):
        return ferrum.quantized_gemm(**arguments | {"x": x[:rows], "residual": residual[:rows]})

    everything = first(len(x))
    for rows in range(1, 14):
        assert torch.equal(first(rows), everything[:rows]), f"{layout} with {rows} rows"
