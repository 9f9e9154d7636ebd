"""Cases for every op, one module to a family. The first case of each op is small and passes every tensor argument."""

from torch_ferrum.testing.cases import (
    activation,
    attention,
    conv,
    experts,
    gemm,
    hyper_connections,
    indexer,
    inplace,
    int8_cache,
    kv_cache,
    latent,
    movement,
    norm,
    paged,
    quantized,
    recurrent,
    rope,
    sampling,
)

_FAMILIES = (movement, inplace, activation, norm, gemm, quantized, conv, rope, kv_cache, attention, paged, sampling)
_OF_SOME_MODELS = (experts, recurrent, latent, indexer, hyper_connections)
CASES = [case for family in (*_FAMILIES, *_OF_SOME_MODELS, int8_cache) for case in family.CASES]
