"""The vocabulary of the Gluon kernels that load from memory straight into the registers that the tensor cores read.

Their blocks have three axes. The first counts warps, and each warp multiplies its own matrices.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Block, Const, Pointer


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def along(SIZE: Const, AXIS: Const, LAYOUT: Const) -> Block:
    """Indices along one axis."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def threads(COUNT: Const) -> Block:
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def as_pairs(pointers: Pointer) -> Pointer:
    """Loaded as halves and carried around a loop, 16-bit floats would be split, and so awaited, at once."""
    return pointers.to(gl.pointer_type(gl.int32))


@gluon.jit
def unpaired(pairs: Block, DTYPE: Const) -> Block:
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    return halves.reshape(pairs.shape[0], pairs.shape[1], 2 * pairs.shape[2]).to(DTYPE, bitcast=True)
