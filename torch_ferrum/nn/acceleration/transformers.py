"""Attention and experts, which transformers looks up in its interfaces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.acceleration import attention, recognition
from torch_ferrum.nn.acceleration.calls import beats_one_op, can_run, unless_refused
from torch_ferrum.nn.acceleration.stand_ins import PROOF

IMPLEMENTATION = "ferrum"


class _Registration:
    """Registers a function with transformers: now, and in each process that unpickles the module that holds this."""

    def __init__(self, register: Callable[[], Any]) -> None:
        self._register = register
        register()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, (self._register,)


def _users_of_config(model: Any, name: str = "") -> dict[str, Any]:
    return {path: each for path, each in model.named_modules(prefix=name) if vars(each).get("config") is model.config}


def switch_experts(model: Any, name: str) -> list[str]:
    """Returns the names of the modules. Those of one config share an implementation, so all must fit."""
    experts = {path: each for path, each in _users_of_config(model, name).items() if hasattr(each, "has_gate")}
    proofs = {each: recognition.prove_gate(each) for each in experts.values()}
    if not proofs or not all(proof.matches for proof in proofs.values()):
        return []
    before = model.config._experts_implementation
    if before != IMPLEMENTATION:
        # Only transformers' own code is known to do what the flags and the gate say.
        if not all(_implementation(each, before).__module__.startswith("transformers.") for each in proofs):
            return []
        for each in proofs:
            each._ferrum_fallback = before
    for each, proof in proofs.items():
        vars(each).update({PROOF: proof, "_ferrum_experts": _Registration(_register_experts)})
    model.set_experts_implementation({"": IMPLEMENTATION})
    return list(experts) if model.config._experts_implementation == IMPLEMENTATION else []


def _register_experts() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(IMPLEMENTATION, _experts)


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    routed, activation = (hidden_states, top_k_index, top_k_weights), _activation(module, hidden_states.dtype)
    if activation and not (torch.is_grad_enabled() and top_k_weights.requires_grad):
        stacks = (module.gate_up_proj, module.down_proj)
        if can_run(hidden_states, stacks):
            result = unless_refused(ops.mixture_of_experts, *routed, *stacks, activation)
            if result is not None:
                return result
    return _implementation(module, getattr(module, "_ferrum_fallback", "eager"))(module, *routed)


def _implementation(experts: Any, name: str) -> Callable[..., Tensor]:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if name in ALL_EXPERTS_FUNCTIONS:
        return ALL_EXPERTS_FUNCTIONS[name]
    forwards: Any = (getattr(kind, "forward", None) for kind in type(experts).__mro__)
    return next((each.__wrapped__ for each in forwards if hasattr(each, "__wrapped__")), type(experts).forward)


def _activation(experts: Any, dtype: torch.dtype) -> str | None:
    proof = getattr(experts, PROOF, None)
    if proof is None:  # another model shares the config
        return None
    if not proof.premises.hold(experts):
        if torch.compiler.is_compiling():
            return None
        proof = vars(experts)[PROOF] = recognition.prove_gate(experts)
    return proof.matches.get(dtype)


def can_generate(model: Any) -> bool:
    """Of the whole: a decoder inside may have a config of its own, and no head."""
    return any(hasattr(each, "set_attn_implementation") and each.can_generate() for each in model.modules())


def switch_attention(model: Any, always: bool, generates: bool) -> bool:
    """Only from SDPA, whose arguments we mirror: a model on another implementation may need more."""
    if model.config._attn_implementation != "sdpa" or not model._can_set_attn_implementation():
        return False
    # Decoding is where ours takes the place of several ops.
    if not (always or generates or beats_one_op(model.device)) or not _register_attention():
        return False
    for each in _users_of_config(model).values():
        vars(each).update({attention.MARK: _Registration(_register_attention), attention.ALWAYS: always})
    return True


def _register_attention() -> bool:
    """Takes the name of transformers' own function, but of nobody else's, and passes other models' calls on to it.

    Under a new name, models would change course: Gemma 4 stays causal by testing for "sdpa".
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:
        AttentionInterface.register("sdpa", attention.registered)
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is attention.registered
