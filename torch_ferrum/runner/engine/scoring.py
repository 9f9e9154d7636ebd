"""The log-probabilities of prompt tokens, from the hidden states of the steps that prefill them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.runner.engine.logprobs import log_probabilities, top_width
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Step
from torch_ferrum.runner.engine.transfer import Download, upload
from torch_ferrum.runner.models.decoder import Decoder

_BLOCK_LOGITS = 2**27
"""The most logits that exist at once."""


class ScoredSpan(NamedTuple):
    """Tokens of one prompt that a step scores."""

    request: Request
    positions: range
    row: int
    """Where the hidden state that predicts the first of them is among the step's."""


def spans_in(step: Step) -> list[ScoredSpan]:
    spans, row = [], 0
    for request, count in zip(*step, strict=True):
        if request.prompt_logprobs.top is not None:
            wanted, first = request.unscored, request.cached + 1
            if positions := range(max(wanted.start, first), min(wanted.stop, first + count)):
                spans.append(ScoredSpan(request, positions, row + positions.start - first))
        row += count
    return spans


class Scores:
    """Queues the head over the spans' rows of `states`, a block at a time."""

    def __init__(self, model: Decoder, states: Tensor, spans: list[ScoredSpan]) -> None:
        rows = [row + offset for _, positions, row in spans for offset in range(len(positions))]
        tokens = [token for request, at, _ in spans for token in request.tokens[at.start : at.stop]]
        vocabulary = model.shape.vocabulary
        top = top_width([span.request.prompt_logprobs.top or 0 for span in spans], vocabulary)
        block = 1 << max(_BLOCK_LOGITS // vocabulary, 1).bit_length() - 1
        blocks = [
            log_probabilities(model.logits(states[part[0]]), part[1], top)
            for part in upload(rows + tokens, model.device).view(2, -1).split(block, 1)
        ]
        self._spans, self._download = spans, Download([torch.cat(each) for each in zip(*blocks, strict=True)])

    def hand_out(self) -> list[Request]:
        """Waits for the device. Returns the requests that finish with this."""
        (values, ids), start = self._download.wait(), 0
        finished: list[Request] = []
        for request, positions, _ in self._spans:
            rows = slice(start, start := start + len(positions))
            if not request.finish_reason:
                request.accept_scores(positions.start, values[rows], ids[rows])
                finished += [request] if request.finish_reason else []
        return finished
