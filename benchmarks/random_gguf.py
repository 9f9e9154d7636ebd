"""Writes a GGUF file of random weights, which both contenders can load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shapes import Shape

# The leading float16 fields of a block that give weights of about unit deviation and no mean.
_SCALES = {"Q4_0": [0.22], "Q8_0": [0.0135], "Q4_K": [0.0039, 0.029]}
_PICKED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4", "NVFP4")
_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
TYPES = (*_SCALES, *_PICKED, "F16")


def picked_blocks(kind: Any, count: int, deviation: float, generator: np.random.Generator) -> np.ndarray:
    """For the types that the gguf package cannot round to: of many random blocks, those nearest to a deviation."""
    import gguf

    blocks = generator.integers(256, size=(4000, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind.name == "NVFP4":
        blocks[:, :4] >>= 5  # four scales would never all be small by chance
    with np.errstate(all="ignore"):
        distances = abs(np.log(gguf.quants.dequantize(blocks, kind).std(1) / deviation))
    return blocks[generator.choice(distances.argsort()[:20], count)]


def _hybrid_layers(
    shape: Shape, plain: dict[str, np.ndarray], matrix: Callable[[int, int], np.ndarray], writer: Any
) -> list[dict[str, np.ndarray]]:
    """Qwen3.5's, from a layer with plain attention. Also writes their fields."""
    (channels, values), heads, width = shape.recurrent_widths, shape.recurrent_heads, shape.hidden
    for name, size in (("conv_kernel", 4), ("state_size", 128), ("group_count", 16), ("time_step_rank", heads)):
        getattr(writer, f"add_ssm_{name}")(size)
    writer.add_ssm_inner_size(values)
    writer.add_rope_dimension_count(shape.head_size // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    attention = plain | {"attn_q": matrix(2 * shape.heads * shape.head_size, width)}
    attention["post_attention_norm"] = attention.pop("ffn_norm")
    if shape.has_shared_expert:
        writer.add_expert_shared_feed_forward_length(shape.intermediate)
        attention |= {f"ffn_{name}_shexp": plain[f"ffn_{name}_exps"][0] for name in ("gate", "up", "down")}
        attention["ffn_gate_inp_shexp"] = plain["ffn_gate_inp"][0]
    recurrent = {name: data for name, data in attention.items() if name == "attn_norm" or not name.startswith("attn_")}
    rows = {"attn_qkv": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
    recurrent |= {name: matrix(count, width) for name, count in rows.items()} | {"ssm_out": matrix(width, values)}
    recurrent |= {"ssm_a": -np.geomspace(0.01, 1, heads, dtype="f"), "ssm_dt.bias": np.zeros(heads, "f")}
    recurrent |= {"ssm_conv1d": np.full((channels, 4), 0.5, "f"), "ssm_norm": np.ones(128, "f")}
    return [recurrent if shape.is_recurrent(index) else attention for index in range(shape.layers)]


def write(shape: Shape, type_name: str, path: Path) -> None:
    import gguf

    kind, generator = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    (experts, used), is_qwen = shape.experts, shape.family in _ARCHITECTURES
    writer = gguf.GGUFWriter(path, _ARCHITECTURES.get(shape.family, "llama"))
    writer.add_context_length(8192)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    def matrix(rows: int, columns: int) -> np.ndarray:
        if type_name == "F16":
            return (generator.standard_normal((rows, columns), np.float32) / columns**0.5).astype(np.float16)
        if columns % block:
            raise ValueError(f"{type_name} needs widths that are multiples of {block}, got {columns}")
        count = rows * columns // block
        if type_name in _PICKED:
            return picked_blocks(kind, count, columns**-0.5, generator).reshape(rows, -1)
        blocks = generator.bit_generator.random_raw(count * block_bytes // 8 + 1).view(np.uint8)[: count * block_bytes]
        scales = (np.array([[1], [-1]]) * _SCALES[type_name] / columns**0.5).astype(np.float16).view(np.uint8)
        blocks.reshape(-1, 2, block_bytes)[..., : scales.shape[1]] = scales
        return blocks.reshape(rows, -1)

    queries, keys, ones = shape.heads * shape.head_size, shape.kv_heads * shape.head_size, np.ones(shape.hidden, "f")
    layer = {f"attn_{name}": matrix(rows, shape.hidden) for name, rows in (("q", queries), ("k", keys), ("v", keys))}
    layer |= {"attn_output": matrix(shape.hidden, queries), "attn_norm": ones, "ffn_norm": ones}
    widening = (shape.intermediate, shape.hidden)
    for name, (rows, columns) in {"ffn_gate": widening, "ffn_up": widening, "ffn_down": widening[::-1]}.items():
        stack = matrix(experts * rows, columns)
        layer |= {f"{name}_exps": stack.reshape(experts, rows, -1)} if experts > 1 else {name: stack}
    if experts > 1:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(used)
        writer.add_expert_feed_forward_length(shape.intermediate)
        layer["ffn_gate_inp"] = generator.standard_normal((experts, shape.hidden), np.float32) / shape.hidden**0.5
    if is_qwen:
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ones[: shape.head_size])
    tensors = {"token_embd": matrix(shape.vocabulary, shape.hidden), "output_norm": ones}
    tensors |= {} if shape.tied else {"output": tensors["token_embd"]}
    layers = _hybrid_layers(shape, layer, matrix, writer) if shape.recurrent_heads else [layer] * shape.layers
    tensors |= {f"blk.{index}.{name}": data for index, each in enumerate(layers) for name, data in each.items()}
    for name, data in tensors.items():
        writer.add_tensor(
            name if name.endswith(("ssm_a", "bias")) else f"{name}.weight",
            data,
            raw_dtype=kind if data.dtype == np.uint8 else None,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
