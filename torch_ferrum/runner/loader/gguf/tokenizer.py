"""The tokenizer and chat template that a GGUF file's fields describe."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from torch_ferrum.ops.checks import require
from torch_ferrum.runner import harmony
from torch_ferrum.runner.loader.gguf.header import field

_PREFIX = "tokenizer.ggml."
_END_FIELDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_GEMMA_TURN_ENDS = ("<end_of_turn>", "<turn|>")
_END_MARKS = {
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|eom_id|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<end_of_utterance>"),
    *_GEMMA_TURN_ENDS,
    "<|tool_response>",
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
}
"""They end a text whatever type the file gives them, since converters have often got that wrong."""
_END_CONTROLS = {"</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"}
"""These are ordinary text in some vocabularies."""
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class _Splitting(NamedTuple):
    """How a family cuts text into words. A file holds only its name."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary skips the merges. These families also start with a BOS token by default."""
    composes: bool = False
    lacks_bos: bool = False
    """In spite of `whole_words`."""


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _MARKS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _Splitting((rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}",), whole_words=True)
_QWEN2 = _Splitting((rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}",), composes=True)
_QWEN35 = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
_O200K = rf"{_CASED_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)
_SPLITTINGS = {
    "deepseek-v3": _Splitting(_DEEPSEEK3),
    "glm4": _LLAMA3._replace(lacks_bos=True),
    "gpt-4o": _Splitting((_O200K,), whole_words=True, lacks_bos=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _LLAMA3._replace(whole_words=False)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _Splitting((_QWEN35,)),  # llama.cpp's vocabulary tests keep its accents apart
    **dict.fromkeys(("megrez", "stablelm2"), _QWEN2._replace(composes=False)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("gpt-2", "mpt", "olmo", "trillion"), _Splitting((_GPT2,))),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), whole_words=True)),
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}


def end_tokens(fields: dict[str, Any]) -> list[int]:
    """A file names one end token, but chat models have several. As in llama.cpp, they are known by their text."""
    named = (_named_id(fields, name) for name in _END_FIELDS)
    tokens = field(fields, f"{_PREFIX}tokens", list, [])
    # To Gemma, </s> is a tag of HTML.
    controls = _END_CONTROLS - {"</s>"} if any(mark in tokens for mark in _GEMMA_TURN_ENDS) else _END_CONTROLS
    known = (
        id
        for id, (token, role) in enumerate(_typed_tokens(fields))
        if token in _END_MARKS or (token in controls and role != TokenType.NORMAL)
    )
    ends, tokens = [*(id for id in named if id >= 0), *known], field(fields, f"{_PREFIX}tokens", list, [])
    if harmony.RETURN in tokens and harmony.CALL in tokens:  # then <|end|> only ends one of a turn's messages
        ends = [id for id in ends if tokens[id : id + 1] != [harmony.END]]
        ends += [tokens.index(harmony.RETURN), tokens.index(harmony.CALL)]
    return ends


def _named_id(fields: dict[str, Any], name: str) -> int:
    """-1 if there is none."""
    defaults = _SENTENCE_PIECE_IDS if fields.get(f"{_PREFIX}model") == "llama" else {}
    return field(fields, f"{_PREFIX}{name}_token_id", int, defaults.get(name, -1))


def _typed_tokens(fields: dict[str, Any]) -> Iterator[tuple[str, int]]:
    roles = itertools.chain(field(fields, f"{_PREFIX}token_type", list, []), itertools.repeat(TokenType.NORMAL))
    return zip(field(fields, f"{_PREFIX}tokens", list, []), roles, strict=False)


def tokenizer_of(fields: dict[str, Any]) -> Any:
    kind = field(fields, f"{_PREFIX}model", str, "none")
    if kind in ("none", "no_vocab"):
        raise FileNotFoundError("the GGUF file has no tokenizer, so it takes and gives only token ids")
    require(kind in _MODELS, f"the GGUF field {_PREFIX}model", f"be {' or '.join(_MODELS)}", kind)
    tokens = field(fields, f"{_PREFIX}tokens", list)
    special = {}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        if 0 <= (id := _named_id(fields, key)) < len(tokens):
            special[f"{name}_token"] = tokens[id]
    try:
        core, adds_bos = _MODELS[kind](fields, tokens)
        for token, role in _typed_tokens(fields):
            if token in _END_MARKS:
                role = TokenType.CONTROL
            if role in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
                core.add_tokens([AddedToken(token, normalized=False, special=role != TokenType.USER_DEFINED)])
        ends = [
            [special[f"{name}_token"]] if field(fields, f"{_PREFIX}add_{name}_token", bool, default) else []
            for name, default in (("bos", adds_bos and "bos_token" in special), ("eos", False))
        ]
        if kind == "gemma4" and "bos_token" in special:  # the first files wrongly said that there is none
            ends[0] = [special["bos_token"]]
        marks = {str(tokens.index(token)): token for end in ends for token in end}
        before, after = ([f"<{tokens.index(token)}>" for token in end] for end in ends)
        pieces = [{"id": f"<{id}>", "ids": [int(id)], "tokens": [token]} for id, token in marks.items()]
        core.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=pieces)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"the GGUF file's tokenizer cannot be read: {error}") from error
    template = field(fields, "tokenizer.chat_template", str, None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}


def _stored_merges(fields: dict[str, Any]) -> list[Any]:
    return [tuple(pair.split(" ")) for pair in field(fields, f"{_PREFIX}merges", list)]


def _byte_level(fields: dict[str, Any], tokens: list[str]) -> tuple[Any, bool]:
    name = field(fields, f"{_PREFIX}pre", str, "") or "default"
    require(name in _SPLITTINGS, f"the field {_PREFIX}pre", f"be one of {', '.join(_SPLITTINGS)}", name)
    splitting, merges = _SPLITTINGS[name], _stored_merges(fields)
    core = Tokenizer(models.BPE(_ids(tokens), merges, ignore_merges=splitting.whole_words))
    if field(fields, f"{_PREFIX}normalizer.nfc", bool, splitting.composes):
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    return core, splitting.whole_words and not splitting.lacks_bos


def _sentence_piece(fields: dict[str, Any], tokens: list[str]) -> tuple[Any, bool]:
    """SentencePiece joins the neighbours that make the piece with the best score."""
    ids, scores = _ids(tokens), field(fields, f"{_PREFIX}scores", list)
    best_first = (tokens[id] for id in sorted(range(len(tokens)), key=lambda id: -scores[id]))
    cuts = ((token[:at], token[at:]) for token in best_first for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown, leads = tokens[_named_id(fields, "unknown")], field(fields, f"{_PREFIX}add_space_prefix", bool, True)
    return _with_marked_spaces(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True), leads)


def _gemma4(fields: dict[str, Any], tokens: list[str]) -> tuple[Any, bool]:
    return _with_marked_spaces(models.BPE(_ids(tokens), _stored_merges(fields), byte_fallback=True), leads=False)


def _with_marked_spaces(model: Any, leads: bool) -> tuple[Any, bool]:
    """With `leads`, a text starts with a space that it does not show."""
    core = Tokenizer(model)
    core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE)] * leads + [normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(leads))]
    core.decoder = decoders.Sequence(steps)
    return core, True


_MODELS = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma4}
"""Each gives a tokenizer, and whether it starts with a BOS token by default."""
