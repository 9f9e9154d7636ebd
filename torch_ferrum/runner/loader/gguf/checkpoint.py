"""A model in one GGUF file or several, on disk or on the Hub."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from torch_ferrum.csrc.repack import repack
from torch_ferrum.quant import ggml
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.loader.files import Source, refuse_revision
from torch_ferrum.runner.loader.gguf.config import ROPE_DIVISORS, config_of
from torch_ferrum.runner.loader.gguf.header import Entry, field, read_header
from torch_ferrum.runner.loader.gguf.tokenizer import end_tokens, tokenizer_of
from torch_ferrum.runner.loader.stored import Converted, Stored, matrices_of

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_EXPERTS = re.compile(r"blk\.(?P<layer>\d+)\.ffn_(?P<kind>gate|up|down|gate_up)_exps\.weight")


class GgufCheckpoint:
    """`source` is a path, or `owner/repository/file.gguf` on the Hub. Any file of a split model will do."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name = source = os.fspath(source)
        self._revision = revision
        self._is_local, split = Path(source).expanduser().exists(), _SPLIT.search(source)
        if self._is_local:
            refuse_revision(source, revision)
        count = max(int(split[1]), 1) if split else 1
        self._header = read_header(self._fetch(_SPLIT.sub(f"-00001-of-{count:05}", source)))
        if (declared := field(self._header.fields, "split.count", int, 1) or 1) != count:
            raise ValueError(
                f"{source} is one of {declared} files, so its name must end like -00001-of-{declared:05}.gguf"
            )
        for index in range(2, count + 1):
            self._header.tensors.update(
                read_header(self._fetch(_SPLIT.sub(f"-{index:05}-of-{count:05}", source))).tensors
            )
        self._config = config_of(self._header)

    def stored_config(self) -> dict[str, Any]:
        return self._config.to_dict()

    def config(self) -> Any:
        return self._config

    def end_tokens(self) -> frozenset[int]:
        return frozenset(end_tokens(self._header.fields))

    def generation_config(self) -> dict[str, Any]:
        stored = {name: self._header.fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        return {name: value for name, value in stored.items() if value is not None}

    def tensors(self) -> dict[str, Stored]:
        """By their names in transformers' checkpoints."""
        stored: dict[str, Stored] = {}
        for name, entry in self._header.tensors.items():
            interleaved = self._config.model_type in ("llama", "mixtral") and re.search(r"\.attn_[qk]\.", name)
            if (stack := _EXPERTS.fullmatch(name)) and len(entry.shape) == 3:
                matrices = matrices_of(name, entry.data, f"model.layers.{stack['layer']}.mlp.experts", stack["kind"])
                for part, data in matrices.items():
                    stored[part] = _weight(entry._replace(shape=[data.shape[0], entry.shape[2]], data=data), None)
            elif name != ROPE_DIVISORS:
                stored[_translate(name)] = _weight(entry, self._config.head_dim if interleaved else None)
        return stored

    def tokenizer(self) -> Any:
        return tokenizer_of(self._header.fields)

    def _fetch(self, source: str) -> Path:
        path, parts = Path(source).expanduser(), source.split("/")
        if path.is_file():
            return path.absolute()
        if self._is_local or len(parts) < 3 or path.is_absolute() or path.parent.is_dir():
            raise FileNotFoundError(f"there is no file {source}")
        try:
            repository, file = "/".join(parts[:2]), "/".join(parts[2:])
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=self._revision))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{source} is neither a file nor available on the Hub: {error}") from error


def _translate(name: str) -> str:
    path, _, kind = name.rpartition(".")
    if (layer := re.fullmatch(r"blk\.(?P<index>\d+)\.(?P<part>\w+)", path)) and layer["part"] in _LAYER_NAMES:
        return f"model.layers.{layer['index']}.{_LAYER_NAMES[layer['part']]}.{kind}"
    return f"{_NAMES[path]}.{kind}" if path in _NAMES else name


def _weight(entry: Entry, head_size: int | None) -> Stored:
    """With `head_size`, the two halves of each head's rows lie interleaved, as llama.cpp's RoPE pairs them."""
    kind = ggml.TYPES.get(entry.type_name)
    if not kind and not head_size:
        return entry.data

    def pieces(rows: int, device: torch.device) -> Iterator[Tensor]:
        for piece in entry.data.pieces(rows + -rows % math.lcm(16, head_size or 1)):
            if head_size:
                piece = piece.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
            yield repack(kind, piece, is_asynchronous(device)) if kind else piece

    return Converted(entry.shape, pieces, kind.layout if kind else None)
