"""Single tokens, as log-probabilities and grammars name them."""

import json
from typing import Any

import llguidance.hf

from torch_ferrum.server.errors import refusals

_LEAST_LOGPROB = -9999.0  # JSON has no -inf, and this is OpenAI's stand-in


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        with refusals():
            self._table = llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), eos_token=0, slices=[])
        self.special = frozenset(id for id, token in self._added.items() if token.special)

    def bytes(self, token: int) -> bytes:
        return self._table.decode_bytes([token])

    def text(self, token: int) -> str:
        """A part of a character is spelled in bytes, as OpenAI does."""
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def lark_items(self, text: str) -> list[str]:
        """The text in a grammar: a string matches no control token, so those go by their ids."""
        items = []
        for id in self._tokenizer.encode(text, add_special_tokens=False):
            if id in self._added and self._table.is_special_token(id):
                before, _, text = text.partition(self._added[id].content)
                items += [json.dumps(before), f"<[{id}]>"]
        return [item for item in [*items, json.dumps(text)] if item != '""']
