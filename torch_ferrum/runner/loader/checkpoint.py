"""A model in transformers' format: a config, safetensors files and a tokenizer."""

from typing import Any

import transformers

from torch_ferrum.runner.loader import quantized_safetensors
from torch_ferrum.runner.loader.files import CONFIG, Files
from torch_ferrum.runner.loader.quantization_config import settings_of
from torch_ferrum.runner.loader.sharded_tables import whole_tables
from torch_ferrum.runner.loader.stored import Stored
from torch_ferrum.runner.loader.tokenizer import end_tokens, generation_config, load_tokenizer
from torch_ferrum.runner.loader.weight_names import Part, text_part
from torch_ferrum.runner.models.families import TEXT_PARTS, WITH_SIZES_BY_LAYER, check_family, check_transformers_knows

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
"""As in transformers, a single file wins over an index that an earlier save left behind."""


class Checkpoint:
    def __init__(self, files: Files) -> None:
        self._files, self.name = files, files.name

    def stored_config(self) -> dict[str, Any]:
        return self._files.json(CONFIG)

    def config(self) -> Any:
        """That of the text part."""
        fields = self.stored_config()
        check_transformers_knows(str(fields.get("model_type")))
        if family := TEXT_PARTS.get(str(fields.get("model_type"))):
            tied = getattr(transformers.CONFIG_MAPPING[fields["model_type"]], "tie_word_embeddings", False)
            fields = {"tie_word_embeddings": True} | fields if tied else fields
            fields |= {"model_type": family, "architectures": None, "vision_config": None}
        check_family(fields.get("model_type"), fields.get("architectures"))
        if settings := settings_of(fields, self._files):
            fields["quantization_config"] = settings
        nested = fields.pop("text_config", None) or {}
        if "tie_word_embeddings" in nested:
            nested["tie_word_embeddings"] |= bool(fields.get("tie_word_embeddings"))
        if (fields | nested).get("per_layer_config") and fields["model_type"] not in WITH_SIZES_BY_LAYER:
            raise ValueError(f"unsupported option for {fields['model_type']}: per_layer_config")
        try:
            return transformers.AutoConfig.for_model(**fields | nested)
        except Exception as error:  # transformers' validators raise classes of their own
            raise ValueError(f"config.json of {self.name} is not valid: {error}") from error

    def end_tokens(self) -> frozenset[int]:
        return end_tokens(self._files)

    def generation_config(self) -> dict[str, Any]:
        return generation_config(self._files)

    def tensors(self, part: Part = text_part) -> dict[str, Stored]:
        files, fields = self._files, self.stored_config()
        name = fields.get("transformers_weights") or next(filter(files.fetch, WEIGHT_FILES), WEIGHT_FILES[0])
        is_index = name.endswith(".json") and files.fetch(name)
        names = sorted(set(files.json(name).get("weight_map", {}).values())) if is_index else [name]
        (tables, stored), settings = whole_tables(part(files.tensors(*names))), settings_of(fields, files)
        return {**(quantized_safetensors.gather(stored, settings) if settings else stored), **tables}

    def tokenizer(self) -> Any:
        return load_tokenizer(self._files, self.stored_config(), self.name)
