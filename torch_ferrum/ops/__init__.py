"""What each op means: schema, checks, output shape and a reference in plain PyTorch."""

from torch_ferrum.ops.activation import gated_activation, gelu, softcap
from torch_ferrum.ops.attention import flash_attention, merge_attention, varlen_attention
from torch_ferrum.ops.capture import Captured, capture
from torch_ferrum.ops.conv import conv
from torch_ferrum.ops.experts import mixture_of_experts, top_k_sigmoid, top_k_softmax
from torch_ferrum.ops.gemm import gemm
from torch_ferrum.ops.hyper_connections import inject_rms_norm, mix_streams
from torch_ferrum.ops.indexer import indexer_append, indexer_select
from torch_ferrum.ops.inplace import add_inplace, scale_inplace
from torch_ferrum.ops.kv_cache import kv_cache_append
from torch_ferrum.ops.latent import head_gemm, latent_append
from torch_ferrum.ops.movement import copy_slice, embedding_lookup
from torch_ferrum.ops.norm import (
    fused_add_rms_norm,
    gated_rms_norm,
    layer_norm,
    logsumexp,
    rms_norm,
    rms_norm_add,
    softmax,
)
from torch_ferrum.ops.paged import decode_attention, paged_attention
from torch_ferrum.ops.quantized import quantized_embedding_lookup, quantized_gemm
from torch_ferrum.ops.recurrent import causal_conv1d, gated_delta_rule
from torch_ferrum.ops.rope import qk_norm_rope, qkv_append
from torch_ferrum.ops.sampling import argmax, sample

__all__ = [
    "Captured",
    "add_inplace",
    "argmax",
    "capture",
    "causal_conv1d",
    "conv",
    "copy_slice",
    "decode_attention",
    "embedding_lookup",
    "flash_attention",
    "fused_add_rms_norm",
    "gated_activation",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu",
    "gemm",
    "head_gemm",
    "indexer_append",
    "indexer_select",
    "inject_rms_norm",
    "kv_cache_append",
    "latent_append",
    "layer_norm",
    "logsumexp",
    "merge_attention",
    "mix_streams",
    "mixture_of_experts",
    "paged_attention",
    "qk_norm_rope",
    "qkv_append",
    "quantized_embedding_lookup",
    "quantized_gemm",
    "rms_norm",
    "rms_norm_add",
    "sample",
    "scale_inplace",
    "softcap",
    "softmax",
    "top_k_sigmoid",
    "top_k_softmax",
    "varlen_attention",
]
