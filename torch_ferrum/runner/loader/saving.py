"""Writes a model as a transformers checkpoint. Packed weights go into compressed-tensors' format, without loss."""

import copy
import json
import os
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from torch_ferrum.quant.grouped import join_codes
from torch_ferrum.quant.layout import Layout
from torch_ferrum.runner.loader.checkpoint import WEIGHT_FILES
from torch_ferrum.runner.loader.exported import Exported, exported
from torch_ferrum.runner.loader.files import GENERATION_CONFIG, Source
from torch_ferrum.runner.loader.weight_names import EMBEDDING, HEAD
from torch_ferrum.runner.models.decoder import Decoder

_SHARD_BYTES = 2 << 30
"""A shard is held on the host while it is written."""
_PACKED, _BYTES, _FP8 = "pack-quantized", "naive-quantized", "float-quantized"


def check_target(folder: Source) -> Path:
    """Returns the real path."""
    path = Path(folder).expanduser().resolve()
    if path.suffix.lower() == ".gguf":
        raise ValueError(f"a model is saved as a folder of safetensors files, not as GGUF, got {folder}")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; a checkpoint is never written over")
    if os.path.ismount(path) or path == Path.cwd():
        raise ValueError(f"{folder} cannot be replaced in one step: name a new folder inside it")
    return path


def save(
    folder: Source, models: Sequence[Decoder], config: Any, generation: dict[str, Any], tokenizer: Callable[[], Any]
) -> None:
    """The folder appears whole or not at all. `models` are a decoder and its predictor, if it has one."""
    path = check_target(folder)
    weights = {name: weight for model in models for name, weight in exported(model, config.model_type)}
    config = _described(config, models[0], weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=path.parent) as scratch:
        (staged := Path(scratch, "model")).mkdir()  # with the usual permissions, which `scratch` lacks
        config.save_pretrained(staged)
        _write_json(staged / GENERATION_CONFIG, generation)
        _write_tokenizer(staged, tokenizer)
        _write_weights(staged, _tensors(weights, models[0].shape.tied))
        for file in filter(Path.is_file, staged.rglob("*")):
            file.chmod(staged.stat().st_mode & 0o666)
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        check_target(folder)
        staged.rename(path)  # which fails too if the folder has been filled since


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _write_tokenizer(folder: Path, load: Callable[[], Any]) -> None:
    try:
        tokenizer = load()
    except (FileNotFoundError, ValueError) as error:
        warnings.warn(f"the model is saved without a tokenizer: {error}", stacklevel=4)
    else:
        tokenizer.save_pretrained(folder)


def _write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    (single, index), places, total = WEIGHT_FILES, dict[str, str](), 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        try:
            safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"the weights cannot be written: {error}") from error
        places |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if number == 1:
        (folder / file).rename(folder / single)
    else:
        _write_json(folder / index, {"metadata": {"total_size": total}, "weight_map": places})


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard, size, spans = dict[str, Tensor](), 0, defaultdict[int, list[range]](list)
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size, spans = {}, 0, defaultdict(list)
        on_host = tensor.detach().cpu().contiguous()
        shard[name] = _apart_from(spans[on_host.untyped_storage().data_ptr()], on_host)
        size += tensor.nbytes
    yield shard


def _apart_from(taken: list[range], tensor: Tensor) -> Tensor:
    """The tensor, whose addresses are then taken, or a copy if some already are: safetensors refuses overlaps."""
    span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
    if any(span.start < other.stop and other.start < span.stop for other in taken):
        return tensor.clone()
    taken.append(span)
    return tensor


def _format(name: str, weight: Exported) -> str:
    """transformers cannot load an embedding with packed codes, so there each takes a byte."""
    assert weight.layout
    if weight.layout.kind not in ("int", "fp") or weight.layout.subgroup or weight.is_reordered:
        form = f"{weight.layout}{' in act-order' * weight.is_reordered}"
        raise ValueError(f"weight {name} is packed as {form}, which cannot be saved: keep the checkpoint it came from")
    return _FP8 if weight.layout.kind == "fp" else _BYTES if weight.is_table else _PACKED


def _tensors(weights: Mapping[str, Exported], is_tied: bool) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        if not (layout := weight.layout):
            yield name, weight.held()
            continue
        form = _format(name, weight)
        bits = layout.bits if form == _PACKED else 8
        pieces = [(join_codes(piece.codes, bits).cpu(), piece.scales[..., 0].cpu()) for piece in weight.pieces()]
        codes, scales = map(torch.cat, zip(*pieces, strict=True))
        yield f"{name}_scale", scales
        if name == EMBEDDING and is_tied:  # transformers ties only the codes
            yield f"{HEAD}_scale", scales
        if form == _PACKED:
            yield f"{name}_packed", codes.view(torch.int32)
            yield f"{name}_shape", torch.tensor([len(scales), scales.shape[1] * layout.group])
        else:
            yield name, codes.view(torch.float8_e4m3fn) if form == _FP8 else (codes - layout.middle).view(torch.int8)


def _described(config: Any, model: Decoder, weights: Mapping[str, Exported]) -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = copy.deepcopy(config)
    config.dtype = model.dtype
    config.architectures = config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    vars(config).pop("quantization_config", None)
    targets = defaultdict[tuple[str, Layout], dict[str, None]](dict)
    for name, weight in {**weights, **({HEAD: weights[EMBEDDING]} if model.shape.tied else {})}.items():
        if weight.layout:
            targets[_format(name, weight), weight.layout][_target(name.removesuffix(".weight"))] = None
    if targets:
        groups = [_group(*kind, list(names)) for kind, names in targets.items()]
        formats = {form for form, _ in targets}
        config.quantization_config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [],
        }
    return config


def _target(module: str) -> str:
    """A layer's experts are named together."""
    head, *tail = re.split(r"(?<=\.experts\.)\d+", module)
    return rf"re:{re.escape(head)}\d+{re.escape(tail[0])}$" if tail else module


def _group(form: str, layout: Layout, targets: list[str]) -> dict[str, Any]:
    kind = "float" if layout.kind == "fp" else "int"
    scheme = {"type": kind, "num_bits": layout.bits, "symmetric": True, "strategy": "group", "group_size": layout.group}
    return {"format": form, "targets": targets, "weights": scheme}
