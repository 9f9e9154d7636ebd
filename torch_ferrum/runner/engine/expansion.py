"""Picks the prompts of a step for which latent attention expands its latents to keys and values."""

import itertools

import numpy

from torch_ferrum import nn
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.runner.engine.kv_cache import PAGE_SIZE, PagedMemory
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.transfer import upload

WORTHWHILE_PAIRS = 2**21
"""Of a query and a latent. The step must save as much as these cost, as the host must launch it without a capture."""


def expanded_prompts(step: Step, memory: PagedMemory) -> nn.ExpandedPrompts | None:
    """The last requests of the step, as many as save the most."""
    saving = memory.model.shape.saving_by_expansion
    if saving is None or is_batch_invariant():  # a prefilled token must then get the bits of a decoded one
        return None
    lengths = [request.cached + count for request, count in zip(*step, strict=True)]
    savings = [*itertools.accumulate(map(saving, reversed(step.counts), reversed(lengths)))]
    if max(savings) < WORTHWHILE_PAIRS:
        return None
    first, pool, slots = len(savings) - 1 - savings.index(max(savings)), [*memory.pages].index(None), []
    for request, length in zip(step.requests[first:], lengths[first:], strict=True):
        starts = numpy.array(request.tables[pool].pages) * PAGE_SIZE
        slots.append(numpy.add.outer(starts, range(PAGE_SIZE)).ravel()[:length])
    bounds = ([0, *itertools.accumulate(sizes[first:])] for sizes in (step.counts, lengths))
    tensors = (upload(each, memory.model.device) for each in (*bounds, numpy.concatenate(slots).tolist()))
    return nn.ExpandedPrompts(first, sum(step.counts[:first]), *tensors)
