"""Products with packed weights, and lookups in them."""

import functools

import torch

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.gemm import after_norm, candidates, without_norm
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.choices import Config, configs
from torch_ferrum.triton.quantized.eight_bit import rounding_candidates
from torch_ferrum.triton.quantized.eight_bit.choices import is_faster
from torch_ferrum.triton.quantized.lookup import decode_rows
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.quantized.vector import PackedVector


def _plan(weight: Packed, config: Config, problem: Problem) -> Launch:
    if isinstance(config, PackedVector):
        return config.plan(weight, problem)
    if problem.norm_weight:
        return after_norm(functools.partial(_plan, weight, config), problem)
    return without_norm(config.plan(weight, problem))


def quantized_gemm(
    out: Spec,
    x: Spec,
    weight: Spec,
    layout: str,
    out_features: int,
    bias: Spec | None,
    activation: str,
    residual: Spec | None,
    gated: bool,
    norm_weight: Spec | None,
    eps: float,
    constant_weight: bool,
    activations: str,
) -> Candidates:
    packed, decoded = Packed(weight, Layout.parse(layout)), Spec.dense((out_features, x.shape[-1]), x.dtype, x.device)
    tensors = (out.matrix(), x.matrix(), decoded, bias, residual and residual.matrix(), norm_weight)
    problem = Problem(*tensors, activation, gated, eps, constant_weight)
    unrounded = candidates(problem, functools.partial(configs, packed), functools.partial(_plan, packed), layout)
    if is_faster(packed.layout, problem, activations) and not is_batch_invariant():  # few rows are never rounded
        return rounding_candidates(packed, problem, activations, unrounded)
    return unrounded


def quantized_embedding_lookup(
    out: Spec, table: Spec, layout: str, table_rows: int, ids: Spec, dtype: torch.dtype | None
) -> Launch:
    return decode_rows(out, Packed(table, Layout.parse(layout)), table_rows, ids)
