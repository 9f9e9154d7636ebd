"""What the engines are asked to do. Each workload is one call of `generate`."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

_TOKENS = range(10, 2000)


class Requests(NamedTuple):
    prompts: list[list[int]]
    counts: list[int]
    """The most new tokens of each prompt."""
    temperature: float
    top_p: float = 1
    stop_token_ids: Sequence[int] = ()

    @property
    def options(self) -> dict[str, Any]:
        """By the names that both engines give them."""
        return {"temperature": self.temperature, "top_p": self.top_p, "stop_token_ids": list(self.stop_token_ids)}

    def first_tokens(self) -> "Requests":
        return self._replace(counts=[1] * len(self.counts))


class Workload(NamedTuple):
    lengths: list[int]
    """Of each prompt, after the prefix that all share."""
    counts: list[int]
    prefix: int = 0
    temperature: float = 0
    top_p: float = 1
    without_prefill: bool = False
    """Whether the time for the first tokens is subtracted."""
    stop_rate: float = 0
    """The share of the vocabulary that ends an answer."""

    @property
    def counted_tokens(self) -> int:
        """The new tokens, or for a prefill those of the prompts."""
        if max(self.counts) == 1:
            return sum(self.lengths)
        return sum(self.counts) - self.without_prefill * len(self.counts)

    def requests(self, vocabulary: int, seed: str) -> Requests:
        draw, tokens = random.Random(seed).choices, range(_TOKENS.start, min(_TOKENS.stop, vocabulary))
        prefix = draw(tokens, k=self.prefix)
        prompts = [prefix + draw(tokens, k=length) for length in self.lengths]
        stops = range(0, vocabulary, round(1 / self.stop_rate)) if self.stop_rate else ()
        return Requests(prompts, self.counts, self.temperature, self.top_p, stops)


def _mixed(requests: int, prompt: float = 5.8, answer: float = 4.9, seed: int = 1) -> Workload:
    """Log-normal lengths, as in chat traffic. `prompt` and `answer` are the logarithms of their medians."""
    draw = random.Random(seed).lognormvariate
    lengths = [min(int(draw(prompt, 0.9)) + 4, 4000) for _ in range(requests)]
    return Workload(lengths, [min(int(draw(answer, 0.7)) + 2, 600) for _ in range(requests)])


WORKLOADS = {
    "mixed": _mixed(400),
    "long-prompts": _mixed(64, prompt=7.5, answer=3, seed=2),
    "long-answers": _mixed(96, prompt=4, answer=5.6, seed=3)._replace(temperature=1, top_p=0.9),
    "stop-tokens": _mixed(200, seed=4)._replace(counts=[600] * 200, temperature=1, stop_rate=1 / 150),
    "shared-prefix": Workload([16] * 128, [128] * 128, prefix=4000, temperature=1),
    **{f"prefill-{length}": Workload([length], [1]) for length in (2048, 16384)},
    **{f"decode-{batch}": Workload([128] * batch, [128] * batch, without_prefill=True) for batch in (1, 16, 64, 256)},
}
