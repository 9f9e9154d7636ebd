"""A model's files, in a folder or on the Hub. Nothing in them is unpickled or run."""

import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import transformers
from tqdm import tqdm

from torch_ferrum.runner.loader import quantized_safetensors
from torch_ferrum.runner.loader.stored import Stored, StoredTensor
from torch_ferrum.runner.models.families import check_family

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_INDEX = "model.safetensors.index.json"
_TEXT_PARTS = {family: f"{family}_text" for family in ("gemma3", "qwen3_5", "qwen3_5_moe")}
"""By `model_type`, the models that also see images, and the family of their text part."""
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")
_OTHER_PREFIX = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
"""The parts that see images, or that predict further tokens."""


def as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def _text_name(name: str) -> str:
    """What a weight is called in a checkpoint that holds only the text part."""
    return _TEXT_PREFIX.sub("" if "lm_head" in name else "model.", name)


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not tell the offsets.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, 8 + size + entry["data_offsets"][0], entry["dtype"], entry["shape"])
        for name, entry in header.items()
    }


class _PassingBar(tqdm):
    """The Hub client draws bars even when every file is cached. These show only on a terminal, and leave no trace."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | {"disable": None, "leave": False})


class Checkpoint:
    """Downloads each file when it is first needed, so that an unsupported model fails before its weights arrive."""

    def __init__(self, source: str | os.PathLike) -> None:
        self._source = source
        self._is_local = Path(source).expanduser().is_dir()
        if not self._is_local and Path(source).expanduser().exists():
            raise ValueError(f"{source} is a file; pass a .gguf file, or the folder that holds config.json")
        self._folder = self._fetch("*config.json", _INDEX, "*token*.json", "merges.txt", "*.jinja", *_TOKENIZERS)

    def config(self) -> Any:
        fields = self._json("config.json")
        if family := _TEXT_PARTS.get(str(fields.get("model_type"))):
            fields |= {"model_type": family, "architectures": None, "vision_config": None}
        check_family(fields.get("model_type"), fields.get("architectures"))
        if fields.get("quantization_config"):
            quantized_safetensors.check_settings(fields["quantization_config"])
        nested = fields.pop("text_config", None) or {}
        if "tie_word_embeddings" in nested:
            nested["tie_word_embeddings"] |= bool(fields.get("tie_word_embeddings"))
        try:
            return transformers.AutoConfig.for_model(**fields | nested)
        except Exception as error:  # transformers' validators raise classes of their own
            raise ValueError(f"config.json of {self._source} is not valid: {error}") from error

    def end_tokens(self) -> frozenset[int]:
        """A chat model's config may lack the token that ends a turn. This file or the tokenizer then names it."""
        name = "generation_config.json"
        listed = self._json(name).get("eos_token_id") if (self._folder / name).exists() else None
        return as_set(listed) | as_set(self._tokenizer_end())

    def tensors(self) -> dict[str, Stored]:
        files = ["model.safetensors"]
        # As in transformers, a single file wins over an index that an earlier save left behind.
        if (self._folder / _INDEX).exists() and not (self._folder / files[0]).exists():
            files = sorted(set(self._json(_INDEX).get("weight_map", {}).values()))
        folder = self._fetch(*files)
        for file in files:
            if not (folder / file).is_file():
                raise FileNotFoundError(f"{self._source} has no {file}; weights are read only from safetensors files")
        tensors = (entry for file in files for entry in _read_header(folder / file).items())
        stored = {_text_name(name): tensor for name, tensor in tensors if not _OTHER_PREFIX.match(name)}
        settings = self._json("config.json").get("quantization_config")
        return quantized_safetensors.gather(stored, settings) if settings else {**stored}

    def tokenizer(self) -> Any:
        if not any((self._folder / name).exists() for name in _TOKENIZERS):
            raise FileNotFoundError(f"{self._source} has no tokenizer, so it takes and gives only token ids")
        config = self.config()
        try:
            return transformers.AutoTokenizer.from_pretrained(self._folder, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise ValueError(f"the tokenizer of {self._source} cannot be read: {error}") from error

    def _tokenizer_end(self) -> int | None:
        """Read from the files, as the tokenizer is slow to load."""
        try:
            fields = self._json("tokenizer_config.json")
            end = fields["eos_token"]["content"] if isinstance(fields["eos_token"], dict) else fields["eos_token"]
            if "added_tokens_decoder" in fields:
                ids = {token["content"]: id for id, token in fields["added_tokens_decoder"].items()}
            else:
                ids = {token["content"]: token["id"] for token in self._json("tokenizer.json")["added_tokens"]}
            return int(ids[end])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):  # token ids work without a tokenizer
            return None

    def _fetch(self, *patterns: str) -> Path:
        if self._is_local:
            return Path(self._source).expanduser().resolve()
        try:
            name = os.fspath(self._source)
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_PassingBar))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{self._source} is neither a folder nor available on the Hub: {error}") from error

    def _json(self, name: str) -> dict[str, Any]:
        if not (self._folder / name).is_file():
            raise FileNotFoundError(f"{self._source} has no {name}")
        try:
            fields = json.loads((self._folder / name).read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} of {self._source} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{name} of {self._source} must hold a JSON object")
        return fields
