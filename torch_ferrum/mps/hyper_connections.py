"""The steps of hyper-connections."""

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, divide_up, in_quads, team_size


def inject_rms_norm(
    normed: Spec, total: Spec, streams: Spec, weight: Spec, update: Spec | None, gates: Spec | None, eps: float
) -> Launch:
    tokens, count, width = streams.shape
    return Shader(
        "hyper_connections.inject_and_normalize",
        (streams.dtype,),
        Grid.of_groups(team_size(divide_up(width, QUAD)), count, tokens),
        strides=streams.strides[:2],
        count=count,
        width=width,
        eps=eps,
        has_update=update is not None,
        aligned=in_quads(streams, weight, update),
    )


def mix_streams(out: Spec, gates: Spec, streams: Spec, shares: Spec, gate_weight: Spec | None) -> Launch:
    tokens, count, width = streams.shape
    return Shader(
        "hyper_connections.mix_and_gate",
        (streams.dtype,),
        Grid.of_groups(team_size(divide_up(width, QUAD)), gates.shape[1] + 1, tokens),
        count=count,
        width=width,
        gates=gates.shape[1],
        aligned=in_quads(streams, shares, gate_weight),
    )
