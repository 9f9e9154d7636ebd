"""The architectures that GGUF files may have."""

from torch_ferrum.runner.loader.gguf.families import deepseek, gemma, gpt_oss, llama, qwen3_5, qwen4
from torch_ferrum.runner.loader.gguf.family import Family
from torch_ferrum.runner.loader.gguf.header import GgufHeader, field

FAMILIES: dict[str, type[Family]] = {
    "gpt-oss": gpt_oss.GptOss,
    "llama": llama.Llama,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "qwen3moe": llama.Qwen3Moe,
    "qwen35": qwen3_5.Dense,
    "qwen35moe": qwen3_5.WithExperts,
    "qwen4exp": qwen4.Qwen4,
    "deepseek2": deepseek.DeepSeek,
}
"""By `general.architecture`."""


def family_of(header: GgufHeader) -> Family:
    name = field(header.fields, "general.architecture", str)
    if name not in FAMILIES:
        raise ValueError(f"unsupported architecture {name!r}; supported in GGUF files: {', '.join(FAMILIES)}")
    return FAMILIES[name](header)
