"""A model in one GGUF file or several, on disk or on the Hub."""

import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from torch_ferrum.runner.loader.files import Source, refuse_revision
from torch_ferrum.runner.loader.gguf.families import family_of
from torch_ferrum.runner.loader.gguf.header import field, read_header
from torch_ferrum.runner.loader.gguf.tokenizer import end_tokens, tokenizer_of
from torch_ferrum.runner.loader.stored import Stored
from torch_ferrum.runner.loader.weight_names import Part, text_part

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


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
        self._family = family_of(self._header)
        self._config = self._family.config()

    def stored_config(self) -> dict[str, Any]:
        return self._config.to_dict()

    def config(self) -> Any:
        return self._config

    def end_tokens(self) -> frozenset[int]:
        return frozenset(end_tokens(self._header.fields))

    def generation_config(self) -> dict[str, Any]:
        stored = {name: self._header.fields.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        stored["suppress_tokens"] = self._header.fields.get("tokenizer.ggml.suppress_tokens")
        return {name: value for name, value in stored.items() if value is not None}

    def tensors(self, part: Part = text_part) -> dict[str, Stored]:
        """By their names in transformers' checkpoints."""
        return part(self._family.weights())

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
