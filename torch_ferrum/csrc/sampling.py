"""Picks tokens from logits."""

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def argmax(out: Spec, logits: Spec, reject_nan: bool) -> Launch:
    return native.launch("argmax", native.flat(out), logits.matrix(), reject_nan, dtype=logits.dtype)


def sample(
    out: Spec,
    logits: Spec,
    seeds: Spec,
    temperature: Spec | None,
    top_k: Spec | None,
    top_p: Spec | None,
    min_p: Spec | None,
    repetition_penalty: Spec | None,
    seen: Spec | None,
    mask: Spec | None,
    reject_nan: bool,
) -> Launch:
    per_row = map(native.flat, (seeds, temperature, top_k, top_p, min_p, repetition_penalty))
    marks = map(native.matrix, (seen, mask))
    return native.launch("sample", native.flat(out), logits.matrix(), *per_row, *marks, reject_nan, dtype=logits.dtype)


def penalize(
    out: Spec, logits: Spec, counts: Spec, frequency: Spec, presence: Spec, repetition: Spec | None, seen: Spec | None
) -> Launch:
    return native.launch("penalize", out, logits, counts, frequency, presence, repetition, seen, dtype=logits.dtype)
