"""What a checkpoint's config says about its quantization. A module's own format shows in its tensors."""

from collections.abc import Collection, Mapping
from typing import Any

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.files import MODELOPT_CONFIG, Files

_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_SETTINGS: dict[str, dict[str, Collection[object]]] = {
    "gptq": {"bits": (4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")},
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",)},
    "auto-round": {"bits": (4, 8), "packing_format": _AUTO_ROUND_PACKINGS, "data_type": ("int",), "act_bits": (16,)},
    "compressed-tensors": {
        "format": (
            *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized"),
            *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
        )
    },
    "modelopt": {
        "quant_algo": (
            *("nvfp4", "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
            *("fp8", "fp8_per_channel_per_token", "mixed_precision"),
        )
    },
    "mxfp4": {},
    "fp8": {"fmt": ("e4m3",)},
    "fbgemm_fp8": {},
}
"""By `quant_method`, the values that a field may have if it is present."""
_BY_MODULE = ("config_groups", "quantized_layers")
"""Fields that give some modules settings of their own."""
_UNSUPPORTED = ("transform_config", "is_marlin_format", "adapter", "rotation_config", "spinquant_config")


def settings_of(config: Mapping[str, Any], files: Files) -> dict[str, Any] | None:
    """The checked `quantization_config`. Older versions of ModelOpt name no method, or write a file of their own."""
    settings = config.get("quantization_config")
    if not settings and files.has(MODELOPT_CONFIG):
        settings = files.json(MODELOPT_CONFIG).get("quantization")
    if not settings:
        return None
    require(isinstance(settings, dict), "quantization_config", "be an object with a quant_method", settings)
    settings = {"quant_method": "modelopt"} | settings if "quant_algo" in settings else settings
    _check(settings)
    return settings


def _check(settings: dict[str, Any]) -> None:
    method = settings.get("quant_method")
    require(str(method) in _SETTINGS, "quantization_config's quant_method", f"be one of {', '.join(_SETTINGS)}", method)
    parts = [part for field in _BY_MODULE for part in _parts(settings, field)]
    for field, allowed in _SETTINGS[str(method)].items():
        for value in (part.get(field) for part in (settings, *parts)):
            supported = value is None or str(value).lower() in map(str, allowed)
            require(supported, f"{method}'s {field}", f"be one of {', '.join(map(str, allowed))}", value)
    for field in _UNSUPPORTED:
        require(not settings.get(field), f"{method}'s {field}", "be empty, as it is not supported", settings.get(field))


def _parts(settings: dict[str, Any], field: str) -> Collection[dict[str, Any]]:
    parts = settings.get(field) or {}
    fits = isinstance(parts, dict) and all(isinstance(part, dict) for part in parts.values())
    require(fits, f"quantization_config's {field}", "give an object of settings for each name", parts)
    return parts.values()


def packing_of(settings: dict[str, Any]) -> str:
    """Of tensors named `qweight`: "gptq", "gptq_v2" or "awq"."""
    if settings["quant_method"] == "auto-round":
        return _AUTO_ROUND_PACKINGS[(settings.get("packing_format") or "auto").lower()]
    if settings["quant_method"] == "awq":
        return "awq"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def weight_schemes(settings: dict[str, Any], field: str) -> list[Any]:
    """The values that compressed-tensors' groups of modules give to a field."""
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    return [scheme[field] for scheme in schemes if scheme.get(field)]


def bits_by_target(settings: dict[str, Any]) -> dict[str, int]:
    """For compressed-tensors. A target may be a module's path."""
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    return {target: group["weights"].get("num_bits", 8) for group in groups for target in group.get("targets") or ()}


def declared_activations(settings: dict[str, Any] | None) -> str:
    """The format that the checkpoint's makers round activations to, if it is the same for all its modules."""
    if settings and str(settings.get("quant_algo", settings["quant_method"])).lower().startswith(("fp8", "fbgemm_fp8")):
        return "fp8"
    groups = ((settings or {}).get("config_groups") or {}).values()
    formats = {_activation_format(group.get("input_activations") or {}) for group in groups}
    return formats.pop() if len(formats) == 1 else "float"


def _activation_format(scheme: dict[str, Any]) -> str:
    """We have one symmetric scale for each token. Integers lose much by that if they were meant to have more."""
    if scheme.get("num_bits") != 8:
        return "float"
    if scheme.get("type") == "float":
        return "fp8"
    return "int8" if scheme.get("strategy") in ("tensor", "token") and scheme.get("symmetric", True) else "float"
