"""The tokenizer among a model's files, and the tokens that end its text."""

from typing import Any

import transformers

from torch_ferrum.runner import harmony
from torch_ferrum.runner.loader.files import GENERATION_CONFIG, VOCABULARIES, Files


def as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def has_tokenizer(files: Files) -> bool:
    return any(map(files.has, VOCABULARIES))


def load_tokenizer(files: Files, fields: dict[str, Any], model_name: str) -> Any:
    """transformers picks the tokenizer's class by the config's `fields` as they are stored, and by the model's name."""
    if not has_tokenizer(files):
        raise FileNotFoundError(f"{files.name} has no tokenizer, so it takes and gives only token ids")
    try:
        config = transformers.AutoConfig.for_model(**fields)
        config.name_or_path = model_name
        return transformers.AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"the tokenizer of {files.name} cannot be read: {error}") from error


def generation_config(files: Files) -> dict[str, Any]:
    return files.json(GENERATION_CONFIG) if files.has(GENERATION_CONFIG) else {}


def end_tokens(files: Files) -> frozenset[int]:
    """A chat model's config may lack the token that ends a turn. The generation config or the tokenizer names it."""
    return as_set(generation_config(files).get("eos_token_id")) | _tokenizer_ends(files)


def _tokenizer_ends(files: Files) -> frozenset[int]:
    """Read from the files, as the tokenizer is slow to load."""
    try:
        fields = files.json("tokenizer_config.json")
        end = fields["eos_token"]["content"] if isinstance(fields["eos_token"], dict) else fields["eos_token"]
        if "added_tokens_decoder" in fields:
            ids = {token["content"]: id for id, token in fields["added_tokens_decoder"].items()}
        else:
            ids = {token["content"]: token["id"] for token in files.json("tokenizer.json")["added_tokens"]}
        ends = {end, harmony.CALL} & ids.keys() if end == harmony.RETURN else {end}  # gpt-oss's first files lacked one
        return frozenset(int(ids[each]) for each in ends)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # token ids work without a tokenizer
        return frozenset()
