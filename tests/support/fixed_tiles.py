"""Has products take one tile of a cooperative kernel, whatever would fit them best."""

import contextlib
from unittest import mock

from torch_ferrum import tuning
from torch_ferrum.triton.gemm.fitted import Fitted, SwappedFitted
from torch_ferrum.triton.gemm.swapped import Swapped
from torch_ferrum.triton.quantized.fitted import PackedFitted


@contextlib.contextmanager
def in_tile(tile):
    def fitted(op, offer):
        return next(name for name in offer.options if "fitted" in name and ("swapped" in name) == is_swapped)

    is_swapped = isinstance(tile, Swapped)
    kinds = (SwappedFitted if is_swapped else Fitted, PackedFitted)
    floats, packed = (mock.patch.object(kind, "tile", lambda *_: tile) for kind in kinds)
    with floats, packed, tuning.forced(fitted):
        yield
