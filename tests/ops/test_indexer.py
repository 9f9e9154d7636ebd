import pytest
from proving import SAMPLES, each_backend, each_case, inputs, prove, run_with_bad_index

from torch_ferrum import launch
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases import indexer

SELECT = "indexer_select"


@each_case("indexer_append", SELECT)
def test_cases(case, backend, dtype):
    prove(case, backend, dtype)


@each_backend
def test_more_tokens_than_the_scores_have_room_for(backend, monkeypatch):
    monkeypatch.setattr(launch, "MAX_SCORES", 29 * 36)
    prove(builtin(SELECT, "", indexer.selected, [(3, 50), (66, 120)], 2, 8, 5), backend)


@each_backend
@pytest.mark.parametrize(
    ("name", "at", "value", "spoilt"),
    [
        ("block_table", (1, 0), 2**20, [3]),
        ("block_table", (0, 0), -1, [0, 1, 2]),
        ("seq_lens", 1, 2**20, [3]),
        ("seq_lens", 1, -1, [3]),
        ("cu_seqlens_q", 1, 9, list(range(10))),
    ],
)
def test_a_bad_index_shows_in_the_rows_that_it_spoils(name, at, value, spoilt, backend):
    arguments = inputs(SAMPLES[SELECT], "cpu")
    arguments[name][at] = value
    if results := run_with_bad_index(SAMPLES[SELECT], backend, arguments):
        table, lengths = results.values()
        assert ((table == -1).any(1) | (lengths == -1)).nonzero().flatten().tolist() == spoilt
