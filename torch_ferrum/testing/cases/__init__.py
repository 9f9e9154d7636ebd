"""Cases for every op, one module to a family. The first case of each op is small and passes every tensor argument."""

from torch_ferrum.testing.cases import (
    activation,
    attention,
    conv,
    experts,
    gemm,
    inplace,
    int8_cache,
    kv_cache,
    movement,
    norm,
    paged,
    quantized,
    recurrent,
    rope,
    sampling,
)

_FAMILIES = (movement, inplace, activation, norm, gemm, quantized, conv, rope, kv_cache, attention, paged, sampling)
CASES = [case for family in (*_FAMILIES, experts, recurrent, int8_cache) for case in family.CASES]
