"""The two sorts of a mixture's pairs, against torch's."""

import pytest
import torch

pytest.importorskip("triton")

from torch_ferrum.launch import Spec
from torch_ferrum.triton.experts.grouped import Grouped
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.sorted_rows import SortedRows

ROWS = 16
pytestmark = [
    pytest.mark.parametrize("kernel_device", ["triton"], indirect=True),
    pytest.mark.parametrize(("tokens", "experts"), [(13, 5), (300, 33), (1500, 9)]),
]


def sort(config, tokens, experts, device):
    """What `config` makes of uneven ids, of which some name no expert; and each group's expert and pairs."""
    uniform = torch.rand(tokens, 3, generator=torch.Generator().manual_seed(0))
    ids = (uniform**2 * (experts + 2)).long().to(device) - 1
    x = Spec.dense((experts, 1, 1), torch.float16, ids.device)
    product = ExpertGemm(x, x, x, None, None, Spec.of(ids), None, 0, None, False)
    by_expert = [(ids.flatten() == expert).nonzero().flatten() for expert in range(experts)]
    groups = [(expert, part.tolist()) for expert, own in enumerate(by_expert) for part in own.split(ROWS) if len(own)]
    return config.sort(product)(ids).tolist(), groups


def test_the_table_of_groups(tokens, experts, kernel_device):
    table, groups = sort(Grouped(ROWS, None, None), tokens, experts, kernel_device)
    assert table[: len(groups)] == [[expert, *pairs, *[-1] * (ROWS - len(pairs))] for expert, pairs in groups]
    assert {entry[0] for entry in table[len(groups) :]} == {-1}


def test_the_routes_of_sorted_rows(tokens, experts, kernel_device):
    routes, groups = sort(SortedRows(ROWS, None, None), tokens, experts, kernel_device)
    count, order = 3 * tokens, [pair for _, pairs in groups for pair in pairs]
    rows = {pair: row for row, pair in enumerate(order)}
    assert routes[: count + len(order)] == [rows.get(pair, -1) for pair in range(count)] + order
    described = [field for expert, pairs in groups for field in (expert, rows[pairs[0]], len(pairs))]
    assert routes[2 * count :][: 1 + len(described)] == [len(groups), *described]
