"""How to keep a device busy: how far the host runs ahead, what is captured, and what a step costs."""

from typing import NamedTuple

from torch_ferrum.launch import bucket
from torch_ferrum.runner.engine.transfer import is_asynchronous
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

_GPU_LAYER_BYTES = 48 << 20  # a GPU reads about this much in the time that a layer's launches take
_GPU_REREAD_BYTES = 32 << 20  # and this much from L2 while ragged attention starts

_SMALL_MODEL_BYTES = 2**32
"""Below this, a model's steps are so short that the host's time counts."""


class Pace(NamedTuple):
    """The defaults suit a device that computes while the host waits."""

    lead: int = 0
    """Steps that stay queued while the host reads the tokens of an earlier one."""
    backlog_lead: int = 0
    """The same while prompts wait anyway. A longer queue keeps the device busy while a new shape is captured."""
    decode_steps: int = 1
    """Passes in one multi-step decode, which hides the microseconds between replays but runs on after a stop."""
    captured_tokens: int = 0
    """Steps with prompts are padded and captured up to this size, since the host could not launch them fast enough."""
    padding_unit: int = 1
    """Sizes below this are padded to a power of two, and others to a multiple of it: fewer captures, more idle rows."""
    tile_rows: int = 1
    """Large steps are padded to a multiple of this, as a product's tiles are."""
    snapshot_tokens: int = 32
    """The fewest tokens between two snapshots of a sequence's states. So many take longer than a pass does."""
    spread_steps: int = 0
    """While more prompts wait than have room, a step takes about one in this many of the tokens that have."""
    verified_tokens: int = 16
    """The most tokens in a step that verifies drafts."""
    token_cost: float = 0.235
    """What each token after the first adds to the time of a small pass, as a share of it."""
    verify_cost: float = 0
    """What a pass costs more, in the same terms, when it verifies drafts."""
    reread_keys: int = 0
    """While the tokens of such a pass see no more keys than this in all, each reads its own, as in decoding."""

    @classmethod
    def of(cls, model: Decoder) -> "Pace":
        experts = _expert_bytes(model)[1] / pass_cost(model)  # each token brings its own
        if not is_asynchronous(model.device):
            return cls(token_cost=max(cls().token_cost, experts))
        is_small = model.weight_bytes < _SMALL_MODEL_BYTES
        return cls(
            lead=1,
            backlog_lead=3 if is_small else 1,
            decode_steps=4 if is_small else 1,
            captured_tokens=8192,
            padding_unit=32,
            tile_rows=256 if is_small else 128,
            snapshot_tokens=256,
            spread_steps=10,
            verified_tokens=64,
            token_cost=max(0.01, experts),
            verify_cost=0.03 + 0.6 * (1 - _read_bytes(model) / pass_cost(model)),  # it takes more launches
            reread_keys=_GPU_REREAD_BYTES // _token_bytes(model),
        )

    def padded(self, size: int) -> int:
        """The next size that is captured. There are four to each doubling, or one to each tile."""
        unit = max(bucket(size) // 8, self.padding_unit)
        unit = min(unit, self.tile_rows) if self.tile_rows > 1 else unit
        return min(size + -size % unit, bucket(size))


class Costs(NamedTuple):
    """All that the engine knows of a model's size when it plans a step.

    Ranks may hold unequal parts of a model, but must take the same steps, so they all use the first one's.
    """

    pace: Pace
    draft_pass: float
    """The time of the draft model's pass over that of the model's."""
    token_bytes: int
    """Of one token's keys and values in one layer."""

    @classmethod
    def of(cls, model: Decoder, draft: Decoder | None) -> "Costs":
        return cls(Pace.of(model), pass_cost(draft) / pass_cost(model) if draft else 0, _token_bytes(model))


def pass_cost(model: Decoder) -> int:
    """The time of a pass over one token, as the bytes that the device could read meanwhile."""
    return _read_bytes(model) + len(model.layers) * _GPU_LAYER_BYTES * is_asynchronous(model.device)


def _token_bytes(model: Decoder) -> int:
    return 2 * model.shape.kv_heads * model.shape.head_size * model.cache_dtype.itemsize


def _read_bytes(model: Decoder) -> int:
    held, used = _expert_bytes(model)
    head = model.target.lm_head.weight.nbytes if isinstance(model, MultiTokenPredictor) else 0
    return model.weight_bytes - held + used + head


def _expert_bytes(model: Decoder) -> tuple[int, int]:
    """Of all experts, and of those that one token uses."""
    if not (mixture := model.shape.mixture):
        return 0, 0
    held = sum(weight.nbytes for name, weight in model.weights().items() if ".experts." in name)
    return held, held * mixture.top_k // mixture.experts
