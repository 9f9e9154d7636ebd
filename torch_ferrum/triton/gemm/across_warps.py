"""The end of a product whose warps share out K. This takes one barrier, where `gl.sum` takes several."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Block, Const, Extent, Pointer, Real, program
from torch_ferrum.triton.gemm.epilogue import finish, halves


@gluon.constexpr_function
def _output_layout(warps: int, rows: int, columns: int) -> gl.BlockedLayout:
    across = min(columns, max(32 // rows, 8))
    return gl.BlockedLayout([1, 1], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _parts_layout(output: gl.BlockedLayout) -> gl.BlockedLayout:
    """Of `[warps, columns, rows]`, with all parts of an element in the thread that writes it."""
    down, across = output.threads_per_warp
    warps = output.warps_per_cta[0]
    return gl.BlockedLayout([warps, 1, 1], [1, across, down], [1, 1, warps], [1, 2, 0])


@gluon.jit
def output_place(ROWS: Const, COLUMNS: Const) -> tuple[Block, Block]:
    """The rows and columns that this program writes."""
    OUTPUT: Const = _output_layout(gl.num_warps(), ROWS, COLUMNS)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, OUTPUT))[:, None].to(gl.int64)
    return row, program() * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, OUTPUT))[None, :]


@gluon.jit
def finish_parts(
    products: Block,
    squares: Block,
    per_element: Real,
    eps: Real,
    bias: Pointer,
    added: Block,
    column: Block,
    N_out: Extent,
    ACTIVATION: Const,
    GATED: Const,
    FACTOR: Const = 1.0,
) -> Block:
    """The output, from FACTOR times `products [warps, BLOCK_N, rows]` and, with a norm, x's `squares [warps, rows]`."""
    OUTPUT: Const = _output_layout(gl.num_warps(), products.shape[2], products.shape[1] // (2 if GATED else 1))
    PARTS: Const = _parts_layout(OUTPUT)
    if squares is not None:  # stored first, these share the barrier that the products need
        shared = gl.allocate_shared_memory(gl.float32, squares.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), squares)
    value, up = gl.sum(gl.convert_layout(products, PARTS), 0), None
    if squares is not None:
        scale = gl.rsqrt(gl.sum(shared.load(gl.SliceLayout(1, PARTS)), 0) * per_element + eps)
        value *= gl.convert_layout(scale, gl.SliceLayout(0, value.type.layout), assert_trivial=True)[None, :]
    value = value.permute(1, 0)
    if FACTOR != 1.0:
        value *= FACTOR
    if GATED:
        value, up = halves(value)
        up = gl.convert_layout(up, OUTPUT, assert_trivial=True)
    return finish(gl.convert_layout(value, OUTPUT, assert_trivial=True), up, bias, added, column, N_out, ACTIVATION)
