"""A model's or an adapter's files, in a folder or on the Hub. Nothing in them is unpickled or run."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from tqdm import tqdm

from torch_ferrum.runner.loader.stored import StoredTensor

Source = str | os.PathLike

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "*.jinja")


class _PassingBar(tqdm):
    """The Hub client draws bars even when every file is cached. These show only on a terminal, and leave no trace."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*args, **options | {"disable": None, "leave": False})


def refuse_revision(source: Source, revision: str | None) -> None:
    if revision is not None:
        raise ValueError(f"revision is for models on the Hub, but {source} is on this computer")


class Files:
    """Downloads weights only when they are asked for, so that an unsupported model fails before they arrive."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name, self._revision, path = os.fspath(source), revision, Path(source).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            refuse_revision(source, revision)
            self.folder = path.resolve()
            return
        if path.exists():
            raise ValueError(f"{source} is a file; pass a .gguf file, or the folder that holds the config")
        configs = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG)
        try:
            self.folder = self._download(*configs, *VOCABULARIES, *_TOKENIZER_EXTRAS)
        except FileNotFoundError:  # offline, the cache may hold only those tokenizer files that transformers needed
            self.folder = self._download(*configs)
        self._revision = self.folder.name  # the commit, as a branch may move between two downloads

    def has(self, name: str) -> bool:
        """For a config or a tokenizer's file."""
        return (self.folder / name).is_file()

    def fetch(self, *names: str) -> bool:
        """Returns whether all exist."""
        if not self.is_local and not all(map(self.has, names)):
            self._download(*names)
        return all(map(self.has, names))

    def json(self, name: str) -> dict[str, Any]:
        if not self.has(name):
            raise FileNotFoundError(f"{self.name} has no {name}")
        try:
            fields = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise ValueError(f"{name} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{name} of {self.name} must hold a JSON object")
        return fields

    def tensors(self, *names: str) -> dict[str, StoredTensor]:
        if not self.fetch(*names):
            missing = next(name for name in names if not self.has(name))
            raise FileNotFoundError(f"{self.name} has no {missing}; weights are read only from safetensors files")
        return {key: tensor for name in names for key, tensor in _read_header(self.folder / name).items()}

    def _download(self, *patterns: str) -> Path:
        options: dict[str, Any] = {"revision": self._revision, "allow_patterns": list(patterns)}
        try:
            return Path(huggingface_hub.snapshot_download(self.name, tqdm_class=_PassingBar, **options))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{self.name} is neither a folder nor available on the Hub: {error}") from error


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
