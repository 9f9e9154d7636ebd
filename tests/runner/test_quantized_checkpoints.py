"""`quantize=`, and quantized safetensors checkpoints, which are packed here one field at a time."""

import collections
import itertools

import pytest
import tiny_models
import torch
from quantized_models import assert_close_to, assert_runs_like, held_weights, oracle_with
from safetensors.torch import load_file
from tiny_models import LIMITS, edit_config, edit_weights, oracle

from benchmarks.peers.transformers import as_modules_hold
from torch_ferrum import LLM, nn
from torch_ferrum.cli import main
from torch_ferrum.quant.rounding import round_to
from torch_ferrum.runner.loader.sources import Sources
from torch_ferrum.runner.loader.stored import HOST

DOWN = "model.layers.1.mlp.down_proj"


def words(fields, bits, places=None):
    """Packs the last dimension into int32. `places` lists the field that goes into each place, lowest first."""
    runs = fields.long().unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., field] << bits * place for place, field in enumerate(places or range(32 // bits))).int()


def grouped(shape, bits, size, symmetric=False, shuffled=False, dtype=torch.float16):
    """Random codes, zero points and scales, the group of each column, and the weight that they stand for."""
    rows, columns = shape
    groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // size
    count = int(groups.max()) + 1
    codes, zeros = torch.randint(1 << bits, shape), torch.full((rows, count), 1 << bits - 1)
    if not symmetric:
        zeros += torch.randint(-2, 3, zeros.shape)
        zeros[0, 0], zeros[1, 0] = 0, (1 << bits) - 1
    scales = ((0.5 + torch.rand(rows, count)) * 0.4 / (1 << bits)).to(dtype)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits, size, version, **options):
    def pack(shape):
        codes, zeros, scales, groups, weight = grouped(shape, bits, size if size > 0 else shape[1], **options)
        stored = (zeros - int(version == "gptq")) % (1 << bits)
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "scales": scales.T}
        return tensors | {"g_idx": groups.int(), "bias": torch.zeros(shape[0])}, weight

    return {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": version}, pack


def awq():
    def pack(shape):
        codes, zeros, scales, _, weight = grouped(shape, 4, 32)
        qweight, qzeros = (words(fields.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for fields in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, weight

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, pack


def compressed(bits, symmetric, shuffled=False):
    def pack(shape):
        codes, zeros, scales, groups, weight = grouped(shape, bits, 32, symmetric, shuffled, torch.bfloat16)
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return tensors | ({"weight_g_idx": groups.int()} if shuffled else {}), weight

    scheme = {"weights": {"num_bits": bits, "group_size": 32, "symmetric": symmetric}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": scheme}}, pack


def in_bytes(settings, field, block, dtype=torch.float8_e4m3fn):
    """A 0 in `block` is the whole side."""

    def pack(shape):
        down, across = (torch.arange(size) // (step or size) for size, step in zip(shape, block, strict=True))
        scales = (0.5 + torch.rand(down[-1] + 1, across[-1] + 1)) / 300
        values = (torch.randn(shape) * 35).clamp(-127, 127).to(dtype)
        tensors = {"weight": values, field: scales.squeeze() if block == (0, 0) else scales}
        return tensors | {"input_scale": torch.tensor(1.0)}, values.float() * scales[down][:, across]

    return settings, pack


def auto_round(packing, stored_as):
    """It stores no g_idx."""

    def pack(shape):
        tensors, weight = stored_as[1](shape)
        return {field: x for field, x in tensors.items() if field != "g_idx"}, weight

    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "packing_format": packing}, pack


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp4(kind, maker):
    def pack(shape):
        codes, size = torch.randint(16, shape), 32 if kind == "mxfp4" else 16
        tensors = {"weight" if maker == "modelopt" else "weight_packed": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()}
        if kind == "mxfp4":
            stored = torch.randint(120, 124, (shape[0], shape[1] // size)).byte()
            scales = 2.0 ** (stored.int() - 127)
        else:
            stored = (torch.rand(shape[0], shape[1] // size) ** 2 * 448).to(torch.float8_e4m3fn)
            divisor = 4000 + 4000 * torch.rand(1)
            scales = stored.float() * (1 / divisor)
            if maker == "modelopt":
                tensors |= {"weight_scale_2": 1 / divisor[0], "input_scale": torch.tensor(1.0)}
            else:
                tensors |= {"weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
        levels = torch.where(codes < 8, 1, -1) * E2M1[codes % 8]
        return tensors | {"weight_scale": stored}, levels * scales.repeat_interleave(size, 1)

    format = {"quant_algo": kind.upper()} if maker == "modelopt" else {"format": f"{kind}-pack-quantized"}
    return {"quant_method": maker, **format}, pack


def mixed_precision(*formats):
    """The modules take turns, so the parts of a stacked projection differ."""
    turns = itertools.cycle(pack for _, pack in formats)
    groups = {str(at): {"format": settings["format"]} for at, (settings, _) in enumerate(formats)}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    return settings, lambda shape: next(turns)(shape)


FORMATS = {
    "gptq-v1": gptq(4, 32, "gptq"),
    "gptq-v2": gptq(4, 32, "gptq_v2"),
    "gptq-symmetric-short-last-group": gptq(4, 64, "gptq", symmetric=True),
    "gptq-8-bits-by-row": gptq(8, -1, "gptq"),
    "gptq-act-order": gptq(4, 32, "gptq", shuffled=True),
    "awq": awq(),
    "compressed-w4": compressed(4, symmetric=True),
    "compressed-w4-asymmetric-act-order": compressed(4, symmetric=False, shuffled=True),
    "compressed-w8": compressed(8, symmetric=True),
    "compressed-int8": in_bytes({"quant_method": "compressed-tensors"}, "weight_scale", (1, 0), torch.int8),
    "fp8-tensor": in_bytes({"quant_method": "fp8"}, "weight_scale", (0, 0)),
    "fp8-channel": in_bytes(
        {"quant_method": "compressed-tensors", "format": "float-quantized"}, "weight_scale", (1, 0)
    ),
    "fp8-block": in_bytes({"quant_method": "fp8", "weight_block_size": [48, 64]}, "weight_scale_inv", (48, 64)),
    "nvfp4-modelopt": fp4("nvfp4", "modelopt"),
    "nvfp4-compressed": fp4("nvfp4", "compressed-tensors"),
    "mxfp4-compressed": fp4("mxfp4", "compressed-tensors"),
}
RELATIVES = {
    "mxfp4-modelopt": fp4("mxfp4", "modelopt"),
    "auto-round-gptq": auto_round("auto_round:auto_gptq", FORMATS["gptq-v1"]),
    "auto-round-own": auto_round("auto_round", FORMATS["gptq-v2"]),
    "auto-round-awq": auto_round("auto_round:auto_awq", FORMATS["awq"]),
    "mixed-precision": mixed_precision(
        *(FORMATS[name] for name in ("nvfp4-compressed", "fp8-channel", "compressed-w4"))
    ),
}
"""They give the layouts of those above."""


def convert(folder, name, skip=()):
    """Rewrites the checkpoint in a format, and returns the weights that it then stands for."""
    torch.manual_seed(0)
    (settings, pack), changes, weights = (FORMATS | RELATIVES)[name], {}, {}
    for key, stored in load_file(folder / "model.safetensors").items():
        if key.endswith("_proj.weight") and not any(part in key for part in skip):
            tensors, weights[key] = pack(tuple(stored.shape))
            changes |= {key: None} | {key.replace("weight", field): x.contiguous() for field, x in tensors.items()}
    edit_weights(folder, changes)
    edit_config(folder, quantization_config=settings)
    return weights


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
def test_format(name, folder, llama, device):
    model = oracle_with(llama, convert(folder, name))
    assert_runs_like(LLM(folder, device, **LIMITS), model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RELATIVES)
def test_related_format(name, folder):
    weights = convert(folder, name)
    torch.testing.assert_close(held_weights(LLM(folder, "cpu", **LIMITS)), weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_nvfp4_experts_with_the_settings_in_a_file_of_their_own(tmp_path, load):
    folder = tiny_models.save(tmp_path, "qwen3_moe", **tiny_models.every_expert("qwen3_moe"))
    model = oracle(folder)
    weights = convert(folder, "nvfp4-modelopt")
    model.load_state_dict(as_modules_hold({**weights}, model.config), strict=False)
    edit_config(folder, drop=["quantization_config"])
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    llm = load(folder)
    torch.testing.assert_close(held_weights(llm), weights, rtol=0, atol=0)
    assert_close_to(llm, model)


def test_each_module_finds_its_own_block_among_several(folder):
    weights = convert(folder, "fp8-block")
    groups = {str(at): {"weights": {"block_structure": block}} for at, block in enumerate(([128, 128], [48, 64]))}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    edit_config(folder, quantization_config=settings)
    torch.testing.assert_close(held_weights(LLM(folder, "cpu", **LIMITS)), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("written", "label"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
@pytest.mark.parametrize("bits", [4, 8])
def test_symmetric_gptq_labelled_with_the_other_version(bits, written, label, folder, monkeypatch):
    settings, pack = gptq(bits, 32, written, symmetric=True)
    monkeypatch.setitem(FORMATS, "mislabelled", (settings | {"sym": True, "checkpoint_format": label}, pack))
    weights = convert(folder, "mislabelled")
    torch.testing.assert_close(held_weights(LLM(folder, "cpu", **LIMITS)), weights, rtol=0, atol=0)


def test_modules_of_one_shape_keep_their_own_formats(folder, device, monkeypatch):
    """Their tensors differ only in their values."""
    kinds = [gptq(4, 32, "gptq", symmetric=each, shuffled=order) for order in (False, True) for each in (True, False)]
    turns = collections.defaultdict(lambda: itertools.cycle(pack for _, pack in kinds))
    monkeypatch.setitem(FORMATS, "mixed", (kinds[0][0], lambda shape: next(turns[shape])(shape)))
    weights = convert(folder, "mixed")
    torch.testing.assert_close(held_weights(LLM(folder, device, **LIMITS)), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_is_the_same_in_pieces_and_in_a_batch(name, folder, device):
    convert(folder, name)
    source = Sources.find(str(folder), None, None).checkpoint.tensors()[f"{DOWN}.weight"]
    pieces = list(source.pieces(16, HOST))
    workshop = device if device.type == "cuda" else HOST
    assert len(pieces) == 4 and torch.equal(torch.cat([*source.pieces(48, workshop)]).cpu(), torch.cat(pieces))
    assert torch.equal(source.batch.convert([source.batch.module] * 3, workshop).cpu(), torch.cat(pieces * 3))


def inputs_in(*schemes):
    return {"config_groups": {str(at): {"input_activations": scheme} for at, scheme in enumerate(schemes)}}


def activations_of(module):
    return {each.activations for each in module.modules() if isinstance(each, nn.QuantizedLinear)}


FP8_INPUTS, INT8_INPUTS = ({"num_bits": 8, "type": kind, "strategy": "token"} for kind in ("float", "int"))


@pytest.mark.parametrize(
    ("name", "settings", "option", "expected"),
    [
        ("fp8-block", {}, None, "fp8"),
        ("fp8-block", {}, "float", "float"),
        ("fp8-channel", inputs_in(FP8_INPUTS), None, "fp8"),
        ("fp8-channel", inputs_in(None), None, "float"),
        ("fp8-channel", inputs_in(FP8_INPUTS, None), None, "float"),
        ("compressed-int8", inputs_in(INT8_INPUTS), None, "int8"),
        ("compressed-int8", inputs_in(INT8_INPUTS | {"symmetric": False}), None, "float"),
        ("compressed-int8", inputs_in(INT8_INPUTS | {"strategy": "group"}), None, "float"),
        ("fp8-tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, None, "fp8"),
        ("gptq-v1", {}, None, "float"),
        ("gptq-v1", {}, "fp8", "fp8"),
    ],
)
def test_activations_are_as_declared_unless_chosen(name, settings, option, expected, folder):
    convert(folder, name)
    edit_config(folder, quantization_config=FORMATS[name][0] | settings)
    assert activations_of(LLM(folder, "cpu", activations=option, **LIMITS).model) == {expected}


def test_the_head_rounds_no_activations(llama):
    model = LLM(llama, "cpu", quantize="fp8", activations="fp8", **LIMITS).model
    assert activations_of(model.layers) == {"fp8"} and activations_of(model.lm_head) == {"float"}
    with pytest.raises(ValueError, match="activations must be one of"):
        LLM(llama, "cpu", activations="fp4")


def test_modules_that_stay_float(folder, llama, load):
    model = oracle_with(llama, convert(folder, "awq", skip=("0.self_attn.k_proj", "1.mlp.up_proj", "layers.2.")))
    assert_runs_like(load(folder), model)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quant_method": "gptq", "bits": 3}, {}, "gptq's bits must be one of 4, 8, got 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, {}, "checkpoint_format must be one of"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "awq's version must be one of gemm"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, {}, "format must be one of"),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": {"format": "lut-b"}}}, {}, "format .* 'lut-b'"),
        ({"quant_method": "compressed-tensors", "config_groups": {"FP8": ["Linear"]}}, {}, "must give an object"),
        ({"quant_algo": "NVFP4_AWQ"}, {}, "modelopt's quant_algo must be one of .* got 'NVFP4_AWQ'"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, {}, "packing_format must be one of"),
        ({"quant_method": "auto-round", "rotation_config": {"a": 1}}, {}, "rotation_config must be empty"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "transform_config must be empty"),
        (None, {"scales": None}, f"{DOWN}: the checkpoint has no scales"),
        (None, {"qweight": torch.zeros(12, 63).int()}, rf"{DOWN}: qweight must have shape \[any, 64\]"),
        (None, {"qzeros": torch.zeros(3, 6).int()}, f"{DOWN}: qzeros must hold 4 or 8 bits"),
        (None, {"g_idx": torch.arange(96).int() // 24}, f"{DOWN}: g_idx must hold groups from 0 to 2, got 3"),
        (None, {"g_idx": torch.arange(96).int() // 48}, rf"{DOWN}: .* multiple of 32 columns, got groups of \[48\]"),
    ],
)
def test_bad_checkpoint(settings, tensors, message, folder):
    convert(folder, "gptq-v1")
    edit_weights(folder, {f"{DOWN}.{field}": tensor for field, tensor in tensors.items()})
    if settings:
        edit_config(folder, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        LLM(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("nvfp4-modelopt", {"weight_scale_2": None}, ": the checkpoint has no weight_scale_2"),
        ("nvfp4-modelopt", {"weight_scale_2": torch.ones(2)}, ": weight_scale_2 must be one number"),
        ("nvfp4-modelopt", {"weight_scale_2": torch.tensor(torch.nan)}, " holds a scale for the tensor .* NaN"),
        ("nvfp4-modelopt", {"pre_quant_scale": torch.ones(96)}, ": its pre_quant_scale is not supported"),
        ("nvfp4-modelopt", {"weight_scale": torch.full((64, 6), -1.0).to(torch.float8_e4m3fn)}, " holds .* negative"),
        ("mxfp4-compressed", {"weight_scale": torch.full((64, 3), 255).byte()}, " holds a scale .* NaN"),
        ("mxfp4-compressed", {"weight_scale": torch.ones(64, 6).byte()}, r": weight_scale must have shape \[64, 3\]"),
    ],
)
def test_bad_fp4(name, tensors, message, folder):
    convert(folder, name)
    edit_weights(folder, {f"{DOWN}.{field}": tensor for field, tensor in tensors.items()})
    with pytest.raises(ValueError, match=DOWN + message):
        LLM(folder, "cpu", **LIMITS)


def test_nan_in_fp8(folder):
    convert(folder, "fp8-tensor")
    edit_weights(folder, {f"{DOWN}.weight": torch.full((64, 96), torch.nan).to(torch.float8_e4m3fn)})
    with pytest.raises(ValueError, match=f"{DOWN} holds NaN"):
        LLM(folder, "cpu", **LIMITS)


@pytest.mark.parametrize(("scheme", "family"), [("int4", "llama-biased"), ("int8", "qwen2"), ("fp8", "qwen3")])
def test_quantize(scheme, family, tmp_path, load):
    folder = tiny_models.save(tmp_path, family)
    llm, weights = load(folder, quantize=scheme), load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if weight.dim() == 2:
            weights[name] = round_to(llm._updater._layouts[name], weight.to(llm.device)).dequantize().cpu()
    assert_runs_like(llm, oracle_with(folder, weights))
    assert held_weights(llm).keys() >= {name for name, weight in weights.items() if weight.dim() == 2}
    assert llm.model.weight_bytes < 0.33 * sum(weight.nbytes for weight in weights.values())


def test_what_cannot_be_quantized(folder, tmp_path):
    convert(folder, "awq")
    with pytest.raises(ValueError, match="quantize needs a float checkpoint"):
        LLM(folder, "cpu", quantize="int8")
    with pytest.raises(ValueError, match=r"down_proj.weight cannot be quantized: .* multiple of 32, got 80"):
        LLM(tiny_models.save(tmp_path / "odd", intermediate_size=80), "cpu", quantize="int8")


def test_the_command_line_quantizes(llama, capsys):
    main(
        [
            "generate",
            "abc",
            "--raw",
            "--model",
            str(llama),
            "--device",
            "cpu",
            "--quantize",
            "int4",
            "--activations=fp8",
            "--max-new-tokens=9",
        ]
    )
    assert LLM(llama, "cpu", quantize="int4").generate(["abc"], 9)[0].text in capsys.readouterr().out
