"""Runs language models: checkpoint loading, the model, KV pages and the scheduler. Needs the `models` extra."""

from importlib.util import find_spec

from torch_ferrum import collector
from torch_ferrum.runner import deferred_imports

if missing := [name for name in ("transformers", "safetensors") if find_spec(name) is None]:
    raise ModuleNotFoundError(f"LLM needs {' and '.join(missing)}: pip install 'torch_ferrum[models]'", name=missing[0])

with collector.paused():
    deferred_imports.import_lightly()

    from torch_ferrum.runner.config import EngineConfig, SamplingParams
    from torch_ferrum.runner.llm import LLM
    from torch_ferrum.runner.results import Completion
    from torch_ferrum.runner.streams import AsyncStream, Delta, Stream

__all__ = ["LLM", "AsyncStream", "Completion", "Delta", "EngineConfig", "SamplingParams", "Stream"]
