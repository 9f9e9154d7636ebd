"""What a model's name stands for: a checkpoint, and maybe an adapter on top of it."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader import tokenizer
from torch_ferrum.runner.loader.adapter import Adapter
from torch_ferrum.runner.loader.checkpoint import WEIGHT_FILES, Checkpoint
from torch_ferrum.runner.loader.files import ADAPTER_CONFIG, CONFIG, Files, Source

if TYPE_CHECKING:
    from torch_ferrum.runner.loader.gguf.checkpoint import GgufCheckpoint


class Sources(NamedTuple):
    checkpoint: "Checkpoint | GgufCheckpoint"
    adapter: Adapter | None

    @classmethod
    def find(cls, model: Source, revision: str | None = None, adapter: Source | None = None) -> "Sources":
        require(isinstance(revision, str | None), "revision", "be a string or None", revision)
        require(isinstance(adapter, str | os.PathLike | None), "adapter", "be a folder or a Hub name", adapter)
        given = None if adapter is None else Adapter(Files(adapter))
        if os.fspath(model).lower().endswith(".gguf") and not os.path.isdir(model):
            from torch_ferrum.runner.loader.gguf.checkpoint import GgufCheckpoint  # needs the gguf package

            return cls(GgufCheckpoint(model, revision), given)
        files = Files(model, revision)
        if not files.has(ADAPTER_CONFIG):
            return cls(Checkpoint(files), given)
        if given and given.files.folder != files.folder:
            raise ValueError(f"{model} has an adapter of its own, so it cannot take the adapter {adapter}")
        own = Adapter(files)
        # As in transformers, only a folder serves as the base of its own adapter.
        if files.is_local and files.has(CONFIG) and any(map(files.has, WEIGHT_FILES)):
            return cls(Checkpoint(files), own)
        return cls(Checkpoint(_base_of(own)), own)

    def end_tokens(self) -> frozenset[int]:
        own = tokenizer.end_tokens(self.adapter.files) if self.adapter else frozenset()
        return self.checkpoint.end_tokens() | own

    def generation_config(self) -> dict[str, Any]:
        own = tokenizer.generation_config(self.adapter.files) if self.adapter else {}
        return self.checkpoint.generation_config() | own

    def tokenizer(self) -> Any:
        """An adapter's own comes first, as training may have added tokens or a chat template."""
        if self.adapter and tokenizer.has_tokenizer(self.adapter.files):
            return tokenizer.load_tokenizer(self.adapter.files, self.checkpoint.stored_config(), self.checkpoint.name)
        return self.checkpoint.tokenizer()


def _base_of(adapter: Adapter) -> Files:
    name, revision = adapter.base()
    try:
        base = Files(name, None if os.path.isdir(name) else revision)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the base model of the adapter {adapter.files.name} is missing: {error}") from error
    if base.has(ADAPTER_CONFIG):
        raise ValueError(f"the base model of the adapter {adapter.files.name} is {name}, which has an adapter itself")
    return base
