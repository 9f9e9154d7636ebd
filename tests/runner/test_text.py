"""Streamed text holds whole characters and no part of a stop string."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from torch_ferrum.runner.text import TextStream, decode


def sentencepiece_style():
    """Drops the first space of what it decodes, and spells unknown characters in bytes."""
    words = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, llama):
    return transformers.AutoTokenizer.from_pretrained(llama) if request.param == "bytes" else sentencepiece_style()


def stream(tokenizer, ids, stops=()):
    text = TextStream(tokenizer, stops)
    for token in ids:
        if not text.stopped:
            text.push(token)
    text.close()
    return text


@settings(max_examples=150, derandomize=True, deadline=None)
@given(text=st.text("ab é漢🦀", max_size=12), stop=st.text("ab é🦀", min_size=1, max_size=3))
def test_pieces_add_up_to_the_text_before_the_stop(tokenizer, text, stop):
    ids = tokenizer.encode(text)
    whole = decode(tokenizer, ids)
    assert "".join(stream(tokenizer, ids).pieces) == whole
    cut = stream(tokenizer, ids, [stop])
    assert ("".join(cut.pieces), cut.stopped) == (whole.partition(stop)[0], stop in whole)


def test_a_character_is_sent_as_soon_as_it_is_whole(tokenizer):
    assert stream(tokenizer, tokenizer.encode("b🦀é")).pieces == ["b", "🦀", "é"]


def test_a_character_cut_off_by_the_end_spoils_no_other(tokenizer):
    assert "".join(stream(tokenizer, tokenizer.encode("é🦀")[:-1]).pieces).rstrip("\ufffd") == "é"


def test_a_space_after_a_special_token_is_kept():
    tokenizer = sentencepiece_style()
    ids = tokenizer.convert_tokens_to_ids(["b", "<pad>", "▁a"])
    assert stream(tokenizer, ids).pieces == ["b", " a"]
