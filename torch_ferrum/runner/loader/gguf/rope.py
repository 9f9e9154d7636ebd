"""The RoPE that a GGUF file's fields describe."""

import math
from typing import Any

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf.header import field

_ROPE_SCALING = (
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_truncate",
    "attn_factor",
)
_UNREAD_ROPE_SCALING = ("yarn_attn_factor", "yarn_ext_factor")
"""llama.cpp's converter copies them from a config, but for these architectures llama.cpp derives its own."""


def rope_parameters(fields: dict[str, Any], family: str, context: int) -> dict[str, Any]:
    prefix = f"{family}.rope.scaling."
    for name in fields:
        if name.startswith(prefix) and name.removeprefix(prefix) not in _ROPE_SCALING + _UNREAD_ROPE_SCALING:
            raise ValueError(f"unsupported RoPE option: the GGUF field {name}")
    parameters = {"rope_type": "default", "rope_theta": field(fields, f"{family}.rope.freq_base", float, 10000.0)}
    factor = field(fields, f"{prefix}factor", float, field(fields, f"{family}.rope.scale_linear", float, 0.0))
    kind = field(fields, f"{prefix}type", str, "linear" if factor else "none")
    require(kind in ("none", "linear", "yarn"), f"the GGUF field {prefix}type", "be none, linear or yarn", kind)
    if kind != "none" and factor:
        parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn" and factor:
        parameters["original_max_position_embeddings"] = field(fields, f"{prefix}original_context_length", int, context)
        for name, default in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            parameters[name] = field(fields, f"{prefix}yarn_{name}", float, default)
        if f"{prefix}yarn_truncate" in fields:
            parameters["truncate"] = field(fields, f"{prefix}yarn_truncate", bool)
    if (amplitude := field(fields, f"{prefix}attn_factor", float, 1.0)) != 1:
        require(
            parameters["rope_type"] == "yarn", f"the GGUF field {prefix}attn_factor", "be 1 without YaRN", amplitude
        )
        parameters["attention_factor"] = amplitude * (1 + 0.1 * math.log(max(factor, 1)))
    return parameters
