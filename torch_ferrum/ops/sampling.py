"""Picks tokens from logits.

`sample` adds Gumbel noise to the scores and takes the largest. The noise is a hash of the row's seed and the token, so
every back end draws the same token, in any batch.
"""

import math

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.op import Op
from torch_ferrum.ops.registry import define

SEED_STEP = 0x9E3779B97F4A7C15 - 2**64
"""Each draw adds this to the row's seed, wrapping around as in SplitMix64."""


def argmax(logits: Tensor, reject_nan: bool = False) -> Tensor:
    """The int64 index of the largest value in the last dimension: the lowest on ties, and NaN counts as largest.

    With `reject_nan`, a row that holds NaN gives -1.
    """
    return _argmax(logits, reject_nan)


def sample(
    logits: Tensor,
    seeds: Tensor | None = None,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    seen: Tensor | None = None,
    mask: Tensor | None = None,
    reject_nan: bool = False,
) -> Tensor:
    """Draws an int64 token for each row of `logits [..., V]`. Every setting holds one value per row.

    `seeds` (int64) advance in place, so a captured call draws afresh on each replay; without them, torch's generator
    supplies some. The steps, in order:

    1. `repetition_penalty` (float32) divides the positive logits and multiplies the negative ones of the tokens marked
       in `seen` (bool `[..., V]`). The drawn token is then marked too.
    2. Tokens whose `mask` (bool `[..., V]`) is False, or whose logit is NaN or `-inf`, are never drawn. A row with no
       other token gives -1. With `reject_nan`, so does a row that holds NaN at a token that is not masked.
    3. `temperature` (float32, default 1) divides the logits. At 0 the best token wins, the lowest on ties.
    4. `top_k` (int32 or int64; 0 is off) keeps the k best. Of those, `top_p` (float32) keeps the fewest best that hold
       this share of their probability. `min_p` (float32) drops those below this fraction of the best one's.
    """
    if seeds is None:
        seeds = torch.randint(2**63 - 1, logits.shape[:-1], device=logits.device)
    return _sample(logits, seeds, temperature, top_k, top_p, min_p, repetition_penalty, seen, mask, reject_nan)


def penalize(
    logits: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor, repetition: Tensor | None, seen: Tensor | None
) -> Tensor:
    """Float32 scores for the runner. The repetition penalty scales, so it comes before the two that subtract."""
    run = _PENALIZE.run if _PENALIZE.has_kernel(logits.device) else _penalize_reference
    return run(logits, counts, frequency, presence, repetition, seen)


def _argmax_reference(logits: Tensor, reject_nan: bool) -> Tensor:
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1) & reject_nan, -1)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)


def _mix32(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer on the low 32 bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = bits & 0xFFFFFFFF
        bits = (bits ^ (bits >> shift)) * factor
    bits = bits & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def _gumbel_noise(seeds: Tensor, vocabulary: int) -> Tensor:
    key = seeds[..., None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        key = (key ^ _shift_right(key, shift)) * factor
    key = key ^ _shift_right(key, 31)
    bits = _mix32(_mix32(torch.arange(vocabulary, device=seeds.device) ^ key) + _shift_right(key, 32))
    # Floats are dense near zero, so taking 1 - u keeps the large noise, which picks rare tokens, finely resolved.
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _kept(scores: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None) -> Tensor:
    """Which tokens pass the filters, given scores whose largest is 0."""
    ordered, order = scores.sort(descending=True, stable=True)
    rank, weights = torch.arange(scores.shape[-1], device=scores.device), ordered.exp()
    keep = torch.ones_like(ordered, dtype=torch.bool)
    if top_k is not None:
        keep &= (rank < top_k[..., None]) | (top_k[..., None] <= 0)
    if top_p is not None:
        mass = (weights * keep).cumsum(-1)
        keep &= (mass - weights < top_p[..., None] * mass[..., -1:]) | ~(top_p[..., None] < 1)
    if min_p is not None:
        keep &= ~(weights < min_p[..., None])
    return keep.scatter(-1, order, keep | (rank == 0))


def _repeated(scores: Tensor, penalty: Tensor | None, seen: Tensor | None) -> Tensor:
    if penalty is None or seen is None:
        return scores
    factor = penalty[..., None]
    return torch.where(seen, torch.where(scores > 0, scores / factor, scores * factor), scores)


def _penalize_reference(
    logits: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor, repetition: Tensor | None, seen: Tensor | None
) -> Tensor:
    scores = torch.addcmul(_repeated(logits, repetition, seen), counts, frequency[:, None], value=-1)
    return scores.addcmul_(counts.sign(), presence[:, None], value=-1)


def _sample_reference(
    logits: Tensor,
    seeds: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    seen: Tensor | None,
    mask: Tensor | None,
    reject_nan: bool,
) -> Tensor:
    scores = _repeated(logits.double(), repetition_penalty, seen)
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    allowed = (scores > -math.inf) & ~(scores.isnan().any(-1, keepdim=True) & reject_nan)
    scores = scores.masked_fill(~allowed, -math.inf)
    best, greedy = scores.max(-1, keepdim=True)
    heat = torch.ones_like(best) if temperature is None else temperature[..., None]
    scores = (scores - best) / heat
    noisy = scores + _gumbel_noise(seeds.add_(SEED_STEP), logits.shape[-1])
    drawn = noisy.masked_fill(~(allowed & _kept(scores, top_k, top_p, min_p)), -math.inf).argmax(-1, keepdim=True)
    tokens = torch.where((heat > 0) & best.isfinite(), drawn, greedy).where(best > -math.inf, -1)
    if seen is not None:
        seen |= torch.arange(logits.shape[-1], device=logits.device) == tokens
    return tokens[..., 0]


def _check_argmax(logits: Tensor, reject_nan: bool) -> Tensor:
    checks.float_rows("logits", logits)
    checks.require(0 < logits.shape[-1] < 2**31, "logits", "have a last dimension of 1 to 2 ** 31 - 1", logits.shape)
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _check_sample(
    logits: Tensor,
    seeds: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    repetition_penalty: Tensor | None,
    seen: Tensor | None,
    mask: Tensor | None,
    reject_nan: bool,
) -> Tensor:
    tokens = _check_argmax(logits, reject_nan)
    checks.tensor("seeds", seeds, tokens.shape, torch.int64)
    checks.tensor("top_k", top_k, tokens.shape, *checks.INDICES)
    settings = {"temperature": temperature, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    for name, setting in settings.items():
        checks.tensor(name, setting, tokens.shape, torch.float32)
    checks.require(repetition_penalty is None or seen is not None, "seen", "be given with repetition_penalty", None)
    checks.tensor("seen", seen, logits.shape, torch.bool)
    checks.tensor("mask", mask, logits.shape, torch.bool)
    return tokens


def _check_penalize(
    logits: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor, repetition: Tensor | None, seen: Tensor | None
) -> Tensor:
    checks.tensor("logits", logits, ("rows", "V"), *checks.FLOATS)
    checks.tensor("counts", counts, logits.shape, torch.float32)
    checks.tensor("seen", seen, logits.shape, torch.bool)
    for name, setting in {"frequency": frequency, "presence": presence, "repetition": repetition}.items():
        checks.tensor(name, setting, logits.shape[:1], torch.float32)
    return counts.new_empty(counts.shape)


_LAYOUTS = dict.fromkeys(("logits", "counts", "seen", "mask"), layout.rows)
_argmax = define("argmax(Tensor logits, bool reject_nan=False) -> Tensor", _check_argmax, _argmax_reference, _LAYOUTS)
_sample = define(
    "sample(Tensor logits, Tensor(a!) seeds, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
    "Tensor? min_p=None, Tensor? repetition_penalty=None, Tensor(b!)? seen=None, Tensor? mask=None, "
    "bool reject_nan=False) -> Tensor",
    _check_sample,
    _sample_reference,
    _LAYOUTS,
)
_PENALIZE = Op(
    "penalize(Tensor logits, Tensor counts, Tensor frequency, Tensor presence, Tensor? repetition, Tensor? seen) "
    "-> Tensor",
    _check_penalize,
    _penalize_reference,
    _LAYOUTS,
    handles_overlap=False,
)
