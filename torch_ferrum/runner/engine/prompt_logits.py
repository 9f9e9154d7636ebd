"""The logits after every token of a prompt."""

import torch
from torch import Tensor

from torch_ferrum import interrupts
from torch_ferrum.runner.config import SamplingParams
from torch_ferrum.runner.engine import metadata
from torch_ferrum.runner.engine.executor import run_model
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory, pages_for, windows_of
from torch_ferrum.runner.engine.request import BlockTable, Request
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.models.decoder import Decoder


def prompt_logits(model: Decoder, ids: list[int], chunk_tokens: int) -> Tensor:
    """Runs on a cache of its own, so running requests lose no page. A window's pages are used in a ring."""
    logits = torch.empty(len(ids), model.shape.vocabulary, dtype=model.dtype, device=model.device)
    count = pages_for(len(ids))
    pages = {
        each: min(pages_for(each + chunk_tokens + PAGE_SIZE), count) if each else count for each in windows_of(model)
    }
    tables = [BlockTable([index % size for index in range(count)]) for size in pages.values()]
    request = Request(ids, len(ids) + 1, SamplingParams(), rope_switch=model.shape.rope_switch, tables=tables)
    with interrupts.inference_mode():
        scratch = PagedMemory(model, pages)
        scratch.grow(pages, 1)
        for part in logits.split(chunk_tokens):
            width = metadata.table_width(request.cached + len(part))
            arrays = metadata.prepare_prefill(Step([request], [len(part)]), len(part), 1, width)
            tokens, _, *batch = (torch.tensor(array, device=model.device) for array in arrays)
            part.copy_(model.logits(run_model(scratch, tokens, metadata.Batch(*batch))))
            request.cached += len(part)
    return logits
