"""A tiny model with gpt-oss's marks, which says what a test wants it to."""

import json

import tiny_models
import transformers

from torch_ferrum import LLM

MARKS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
CHAT_TEMPLATE = (
    "{{ 'Reasoning: ' + reasoning_effort if reasoning_effort is defined }}"
    "{% for tool in tools or [] %}{{ '//' + tool.function.description + tool.function.name }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}<|start|>assistant to={{ m.tool_calls[0].function.name }}<|message|><|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
"""As gpt-oss's own, it needs each tool's description, and reads only a message's first call."""
THOUGHT = "<|channel|>analysis<|message|>Hm, <b> or <|?<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def save(folder):
    """Only the tokenizer names an end token."""
    tiny_models.save_byte_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": MARKS[-1], "extra_special_tokens": MARKS[:-1]})
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    tiny_models.save(folder, "gpt_oss", vocab_size=len(tokenizer), num_hidden_layers=2)
    (folder / "generation_config.json").write_text(json.dumps({}))
    return folder


class Scripted(LLM):
    """A script ends in an end token, or is cut off."""

    script = ""

    def _scripted(self, options):
        if not self.script:
            return options
        ids = self.tokenizer.encode(self.script)
        forced = " ".join(f"<[{id}]>" for id in ids if id not in self._eos_tokens)
        more = "" if ids[-1] in self._eos_tokens else ' "."'
        return options | {"grammar": f"start: {forced}{more}", "max_new_tokens": len(ids)}

    def stream(self, prompt, **options):
        return super().stream(prompt, **self._scripted(options))

    def completions(self, prompts, **options):
        return super().completions(prompts, **self._scripted(options))

    def astream(self, prompt, **options):
        return super().astream(prompt, **self._scripted(options))

    def agenerate(self, prompts, **options):
        return super().agenerate(prompts, **self._scripted(options))
