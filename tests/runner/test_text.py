"""New text reads on from the prompt, in whole characters and with no part of a stop string."""

import copy
import pickle

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import LIMITS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from torch_ferrum import LLM
from torch_ferrum.runner.text import TextStream, continuation, decode, encode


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


def stream(tokenizer, ids, stops=(), *settings):
    text = TextStream(tokenizer, stops, *settings)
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


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    parts=st.tuples(*[st.lists(st.sampled_from(["a", " a", " ", "b", "é", "🦀", "<pad>"]), max_size=20)] * 2),
    skips=st.booleans(),
)
def test_the_prompt_and_the_new_text_read_as_their_tokens_do_together(tokenizer, parts, skips):
    prompt, new = (tokenizer.encode("".join(part)) for part in parts)
    whole, start = decode(tokenizer, prompt + new, skips), decode(tokenizer, prompt, skips)
    assert start + continuation(tokenizer, prompt, new, skips) == whole
    assert start + "".join(stream(tokenizer, new, (), prompt, skips).pieces) == whole


def test_a_stop_may_start_with_the_first_space_also_after_a_restart():
    tokenizer = sentencepiece_style()
    text = TextStream(tokenizer, [" a"], tokenizer.encode("b")).blank()
    text.push(tokenizer.convert_tokens_to_ids("▁a"))
    assert (text.pieces, text.stopped) == ([], True)


@pytest.mark.parametrize(
    ("stop", "skips", "expected"),
    [
        ("<pad>", True, "ab"),
        ("<pad>", False, "ab"),
        ("b<pad>b", True, "a"),
        ("<pad>b a", True, "ab"),
        ("bb", True, "a"),
        ("bb", False, "ab<pad>b a"),
        ("pad", True, "abb a"),
        ("b<", True, "abb a"),
        ("<pad>a", True, "abb a"),
    ],
)
def test_stops_and_special_tokens(stop, skips, expected):
    tokenizer = sentencepiece_style()
    text = stream(tokenizer, tokenizer.convert_tokens_to_ids(["a", "b", "<pad>", "b", "▁a"]), [stop], (), skips)
    assert ("".join(text.pieces), text.stopped) == (expected, not expected.endswith(" a"))


def test_generate_reads_on_from_the_prompt_and_can_keep_special_tokens(folder):
    (first,) = LLM(folder, "cpu", **LIMITS).generate([[0]], 4)
    words = {f"▁w{id}": id for id in range(320)}
    core, special = Tokenizer(models.WordLevel(words)), f"▁w{first.token_ids[2]}"
    core.decoder = decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=special).save_pretrained(folder)
    llm, (a, b, c, d) = LLM(folder, "cpu", **LIMITS), (f" w{id}" for id in first.token_ids)
    for options, expected in [
        ({}, a + b + d),
        ({"skip_special_tokens": False}, a + b + c + d),
        ({"stop": a}, ""),
        ({"stop": c.strip()}, a + b),
    ]:
        assert llm.generate([[0]], 4, **options)[0].text == "".join(llm.stream([0], 4, **options)) == expected


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A <pad>", "$A"])
def test_a_text_that_starts_with_the_start_token_gets_no_second(template):
    tokenizer = sentencepiece_style()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    marks = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "<pad>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    for text in ("<s>ab", "<s><s>", "<s>"):
        assert encode("it", text, lambda: tokenizer) == tokenizer.encode(text, add_special_tokens=False)
    for text in ("ab", "a a", "a<s>"):
        assert encode("it", text, lambda: tokenizer) == tokenizer.encode(text)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda results: pickle.loads(pickle.dumps(results))])
def test_results_travel_without_the_model(clone, folder):
    llm = LLM(folder, "cpu", **LIMITS)
    results = llm.generate(["hi"], 5) + llm.generate(["hi"], 5, stop="never")
    for ours, theirs in zip(results, clone(results), strict=True):
        for field in ("text", "token_ids", "prompt_token_ids", "finish_reason"):
            assert getattr(theirs, field) == getattr(ours, field)
    assert len(pickle.dumps(results)) < 500
    (folder / "tokenizer.json").unlink()
    (bare,) = clone(LLM(folder, "cpu", **LIMITS).generate([results[0].prompt_token_ids], 5))
    assert bare.token_ids == results[0].token_ids
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        _ = bare.text
