"""Output that is held to a schema, a regular expression, choices or a grammar."""

import json
import re
import shutil
import sys

import pytest
import transformers
from tiny_models import (
    LIMITS,
    VOCABULARY,
    assert_no_page_taken,
    count_calls,
    edit_config,
    oracle,
    oracle_logits,
    random_prompts,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.engine import speculation
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.loop import Engine

END = VOCABULARY - 1
PET = {"properties": {"name": {"type": "string", "maxLength": 4}, "legs": {"enum": [0, 2, 4]}}}
CLOSED = {"type": "object", "additionalProperties": False}
SCHEMA = CLOSED | {
    "properties": {"pets": {"type": "array", "items": CLOSED | PET | {"required": ["name", "legs"]}, "maxItems": 2}},
    "required": ["pets"],
}


def fits_schema(text):
    ((key, pets),) = json.loads(text).items()
    are_pets = all([*pet] == ["name", "legs"] and len(pet["name"]) <= 4 and pet["legs"] in (0, 2, 4) for pet in pets)
    return key == "pets" and len(pets) <= 2 and are_pets


CASES = [
    ({"json_schema": SCHEMA}, fits_schema),
    ({"json_schema": json.dumps(SCHEMA)}, fits_schema),
    ({"regex": "[a-h]{3,9} é[0-9]{1,3}"}, re.compile("[a-h]{3,9} é[0-9]{1,3}").fullmatch),
    ({"choices": ["no", "not", '"🦀\\\n', " a"]}, ["no", "not", '"🦀\\\n', " a"].__contains__),
    ({"grammar": 'start: "(" item ("," item)? ")"\nitem: /[ab]{2}/'}, re.compile(r"\([ab]{2}(,[ab]{2})?\)").fullmatch),
    ({"grammar": 'root ::= "x" [0-9] ("y" | "z")'}, re.compile("x[0-9][yz]").fullmatch),
]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """`llama`, with its last token made the end token."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("ending") / "model")
    fields = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = fields["model"]["vocab"]
    vocabulary["<end>"] = vocabulary.pop(max(vocabulary, key=vocabulary.get))
    (folder / "tokenizer.json").write_text(json.dumps(fields))
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<end>").save_pretrained(folder)
    edit_config(folder, eos_token_id=END)
    return folder


def assert_all_fit(llm, **options):
    params = [own for own, _ in CASES] * 2
    results = llm.generate(random_prompts(*range(1, 48, 4), vocabulary=260), 150, params=params, **options)
    for result, (_, fits) in zip(results, CASES * 2, strict=True):
        assert result.finish_reason == "stop"
        assert fits(result.text), result.text
    return [result.token_ids for result in results]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1, "logprobs": 1}])
def test_every_text_fits_whatever_the_batch_and_the_drafts(load, model, options):
    expected = assert_all_fit(load(model), seed=range(12), **options)
    for settings in ({"kv_cache_tokens": 208}, {"speculate": True, "max_batch": 2}, {"draft_model": model}):
        llm = load(model, **settings)
        assert assert_all_fit(llm, seed=range(12), **options) == expected
        assert_no_page_taken(llm)


def test_greedy_takes_the_best_allowed_token_and_free_neighbours_are_untouched(load, model):
    llm, prompts = load(model, max_batch=2), random_prompts(5, 40, 7)
    before, held, after = llm.generate(prompts, 40, params=[{}, {"regex": "[0-9]{12}"}, {}], logprobs=0)
    assert [before.token_ids, after.token_ids] == tokens(llm, prompts[::2], 40)
    digits = llm.encode("0123456789")
    rows = oracle_logits(oracle(model), prompts[1] + held.token_ids[:-1])[-12:].log_softmax(-1)[:, digits]
    assert held.token_ids == [digits[best] for best in rows.argmax(-1)]
    assert held.logprobs == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("wrong", [END, 0, 16], ids=["end", "not allowed", "allowed"])
def test_drafts_save_steps_under_a_constraint(load, model, monkeypatch, wrong):
    prompts, options = (
        random_prompts(3, 20),
        {"temperature": 1, "seed": 1, "params": [{"regex": "([0-9]{3}[a-h]){25}"}, {}]},
    )
    expected = tokens(load(model), prompts, [120, 50], **options)
    texts = [prompt + new for prompt, new in zip(prompts, expected, strict=True)]

    def look_up(known, most):
        ahead = enumerate(
            next(text for text in texts if text[: len(known)] == list(map(ord, known)))[len(known) :][:most], len(known)
        )
        return speculation.Forecast(16, [wrong if at % 11 == 0 else token for at, token in ahead])

    monkeypatch.setattr(speculation, "look_up", look_up)
    llm, steps = load(model, speculate=True), count_calls(monkeypatch, Engine, "_collect")
    assert tokens(llm, prompts, [120, 50], **options) == expected
    assert len(steps) < 60
    assert_no_page_taken(llm)


def test_ends(load, model):
    llm = load(model)

    def ending(most, **options):
        (result,), stream = llm.generate("x", most, **options), llm.stream("x", most, **options)
        assert ("".join(stream), stream.finish_reason) == (result.text, result.finish_reason)
        return result.text, result.finish_reason

    assert ending(2, choices=["123"]) == ("12", "length")
    assert ending(3, choices=["123"]) == ("123", "stop")
    assert ending(9, choices=["123"], min_new_tokens=8) == ("123", "stop")
    assert ending(9, choices=[""]) == ("", "stop")
    assert ending(9, choices=[f"{number:04}" for number in range(5000)])[1] == "stop"
    assert ending(9, regex="1+", logit_bias={END: 100}) == ("1", "stop")
    assert ending(9, regex="1+", logit_bias={END: 100}, ignore_eos=True) == ("1", "stop")
    assert ending(9, regex="1+", logit_bias={END: 100}, min_new_tokens=4) == ("1111", "stop")


def test_a_constraint_survives_another_calls_failure(load, model, monkeypatch):
    llm, options = load(model), {"regex": "[0-9]{5}[x-z]{5}"}
    expected, stream = llm.generate("x", **options)[0].text, llm.stream("x", **options)
    start = next(stream) + next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "sample", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llm.generate("y")
    assert start + "".join(stream) == expected


def test_a_grammar_that_fails_on_the_way_raises_in_its_own_call(load, model):
    llm = load(model)
    good, bad = llm.stream("x", regex="1{9}"), llm.stream("x", regex="2{9}")
    start = next(good), next(bad)
    bad._request.constraint.matcher.consume_token(0)
    with pytest.raises(ValueError, match="regex cannot be enforced"):
        list(bad)
    assert start[0] + "".join(good) == "1" * 9


def test_a_class_that_gives_its_schema(model):
    pets = type("Pets", (), {"model_json_schema": staticmethod(lambda: SCHEMA)})
    assert fits_schema(LLM(model, "cpu").generate("x", json_schema=pets)[0].text)


def test_a_tokenizer_with_more_tokens_than_its_model(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    assert_all_fit(LLM(folder, "cpu", **LIMITS))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_gguf_tokenizers(kind, llama, tmp_path):
    from test_gguf import tokenizer_fields, write  # skips without the gguf package

    if kind == "llama":
        pieces = ["▁", "a", "b", "ab", "▁a", "n", "o", "no"]
        names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
        fields = {"scores": [0.0] * 259 + [-1.0] * len(pieces), "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces)}
    else:
        names = transformers.AutoTokenizer.from_pretrained(llama).convert_ids_to_tokens(range(256))
        names = ["<unk>", "<s>", "</s>", *names, "ab"]
        fields = {"pre": "smollm", "merges": ["a b"], "token_type": [3] * 3 + [1] * 257}
    write(llama, tmp_path / "a.gguf", fields=tokenizer_fields(model=kind, tokens=names, eos_token_id=2, **fields))
    assert_all_fit(LLM(tmp_path / "a.gguf", "cpu", **LIMITS), temperature=1, seed=range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be enforced"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "json_schema cannot be enforced"),
        ({"json_schema": "{"}, "json_schema cannot be enforced"),
        ({"json_schema": {"const": {1}}}, "json_schema is not JSON"),
        ({"json_schema": [1]}, "json_schema must be a dict"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced"),
        ({"regex": "\ud83d"}, "regex cannot be enforced"),
        ({"grammar": "start: gone"}, "grammar cannot be enforced"),
        ({"choices": []}, "choices must be a list of one or more strings"),
        ({"choices": "ab"}, "choices must be a list of one or more strings"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices cannot be combined"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_work(model, options, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        LLM(model, "cpu").completions("x", **options)


def test_what_constraints_lack_is_named(llama, model, monkeypatch):
    with pytest.raises(ValueError, match="need a model with an end token"):
        LLM(llama, "cpu").generate("x", regex="a")
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("torch_ferrum[constraints]")):
        LLM(model, "cpu").generate("x", regex="a")
