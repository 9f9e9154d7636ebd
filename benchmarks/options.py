"""What the command line lets a run choose."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

Value = TypeVar("Value")


@dataclass(frozen=True)
class Options:
    device: torch.device
    rounds: int = 7
    only: Sequence[re.Pattern[str]] = ()
    skip: Sequence[re.Pattern[str]] = ()
    peers: Sequence[re.Pattern[str]] | None = None
    prepare: bool = False

    def wants(self, name: str) -> bool:
        """Whether the row of this name is to run."""
        included = not self.only or any(pattern.search(name) for pattern in self.only)
        return included and not any(pattern.search(name) for pattern in self.skip)

    def chosen(self, peers: Mapping[str, Value], row: str) -> dict[str, Value]:
        def is_wanted(name: str) -> bool:
            return self.peers is None or any(p.fullmatch(name) or p.fullmatch(f"{name}@{row}") for p in self.peers)

        return {name: peer for name, peer in peers.items() if is_wanted(name)}
