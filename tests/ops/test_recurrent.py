import itertools
import math

import pytest
import torch
from proving import MANY, assert_near, assert_same_bits, each_backend, each_case, on, prove, run, run_with_bad_index

import torch_ferrum as ferrum
from torch_ferrum.testing import builtin
from torch_ferrum.testing.cases.recurrent import convolution, delta

LAYERS = {"causal_conv1d": (convolution, 24), "gated_delta_rule": (delta, 1, 2, 16, 8)}
PER_TOKEN = ("x", "q", "k", "v", "a", "b")
PREFILL, DECODE = [(3, 3), (2, 9), (5, 11)], [(1, 1), (1, 9), (1, 11)]
each_layer = pytest.mark.parametrize("op", LAYERS)
each_phase = pytest.mark.parametrize("sequences", [PREFILL, DECODE], ids=["prefill", "decode"])


def small(op, sequences, **options):
    build, *sizes = LAYERS[op]
    return builtin(op, "small", build, sequences, *sizes, **options)


def rows_of(sequences, index):
    start = sum(count for count, _ in sequences[:index])
    return slice(start, start + sequences[index][0])


@each_case(*LAYERS)
def test_case(case, backend, dtype):
    prove(case, backend, dtype)


@each_layer
def test_decoding_after_a_chunked_prefill_equals_one_pass(op, kernel_device):
    case, ends = small(op, [(75, 75)]), [0, 2, 3, 70, 72, 73, 74, 75]
    whole, stepped = (on(kernel_device, case.arguments(torch.float32)) for _ in range(2))
    outputs = []
    for start, end in itertools.pairwise(ends):
        step = {name: value[start:end] for name, value in stepped.items() if name in PER_TOKEN}
        step["seq_lens"] = torch.tensor([end], device=kernel_device)
        step["cu_seqlens"] = torch.tensor([0, end - start], device=kernel_device) if start < 72 else None
        outputs.append(case.function(**stepped | step))
    expected = case.function(**whole)
    torch.testing.assert_close((torch.cat(outputs), stepped["state"]), (expected, whole["state"]))


@each_layer
def test_verified_drafts_leave_the_very_state_of_decoding(op, kernel_device):
    case = small(op, [(5, 9)])
    verified, decoded = (on(kernel_device, case.arguments(torch.float16)) for _ in range(2))
    before, count = verified["state"].clone(), torch.zeros_like(verified["slots"])
    outputs = case.function(**verified, accepted=count)
    assert torch.equal(verified["state"], before)
    case.function(**verified, accepted=count + 3)
    for at in range(3):
        token = {name: value[at : at + 1] for name, value in decoded.items() if name in PER_TOKEN}
        assert torch.equal(case.function(**decoded | token | {"cu_seqlens": None})[0], outputs[at])
    assert torch.equal(verified["state"], decoded["state"])


def assert_cpu_wrote_nothing(case, arguments):
    before = arguments["state"].clone()
    with pytest.raises(IndexError, match=rf"ferrum\.{case.op}: (slots|cu_seqlens) must hold values from"):
        case.function(**arguments)
    assert_same_bits({"state": arguments["state"]}, {"state": before})


@each_backend
@each_layer
@each_phase
@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
def test_a_bad_slot_spoils_only_its_rows(op, sequences, bad, backend):
    case = small(op, sequences, index=torch.int64)
    arguments, skipping = (case.arguments(torch.float16) for _ in range(2))
    arguments["slots"][1], skipping["seq_lens"][1] = bad, 0
    if backend.name == "cpu":
        return assert_cpu_wrote_nothing(case, arguments)
    with backend.active():
        expected = run(case, on(backend.device, skipping))
    expected["output 0"][rows_of(sequences, 1)] = math.nan
    assert_same_bits(run_with_bad_index(case, backend, arguments), expected)


@each_backend
@each_layer
@pytest.mark.parametrize(("entry", "bad"), [(0, -5), (0, 1), (2, 1), (2, -(2**31)), (3, 11), (3, 2**32 + 10)])
@pytest.mark.parametrize("drafts", [{}, {"accepted": torch.tensor([1, 2, 9])}], ids=["prompts", "drafts"])
def test_a_bad_boundary_gives_nan_and_leaves_other_slots_alone(op, entry, bad, drafts, backend):
    case = small(op, PREFILL, index=torch.int64)
    arguments = case.arguments(torch.float16) | drafts
    arguments["cu_seqlens"][entry] = bad
    if backend.name == "cpu":
        return assert_cpu_wrote_nothing(case, arguments)
    results = run_with_bad_index(case, backend, arguments)
    unused = sorted(set(range(5)) - set(arguments["slots"].tolist()))
    assert results["output 0"].isnan().any()
    assert torch.equal(results["state"][unused].cpu(), arguments["state"][unused])


@each_layer
@each_phase
@pytest.mark.parametrize("length", [0, 9], ids=["padding", "live"])
def test_nan_in_one_sequence_changes_no_bit_of_the_others(op, sequences, length, kernel_device):
    case, rows = small(op, sequences), rows_of(sequences, 1)
    clean, spoiled = (case.arguments(torch.float16) for _ in range(2))
    clean["seq_lens"][1] = spoiled["seq_lens"][1] = length
    for name in spoiled.keys() & PER_TOKEN:
        spoiled[name][rows] = math.nan
    expected, actual = (run(case, on(kernel_device, each)) for each in (clean, spoiled))
    if length:
        expected["output 0"][rows] = math.nan
        for each in (expected, actual):
            each["state"][clean["slots"][1].item()] = 0
    assert_same_bits(actual, expected)


def test_a_last_chunk_takes_nothing_from_the_next_prompt(device):
    """At the sizes of real models, which have a kernel of their own on Hopper."""
    case = builtin("gated_delta_rule", "two prompts", delta, [(37, 40), (40, 40)], 1, 1, 128, 64)
    clean, spoiled = (case.arguments(torch.bfloat16) for _ in range(2))
    for name in spoiled.keys() & PER_TOKEN:
        spoiled[name][37:] = math.nan
    expected, actual = (run(case, on(device, each)) for each in (clean, spoiled))
    for name, own in (("output 0", slice(37)), ("state", clean["slots"][0].item())):
        assert torch.equal(actual[name][own], expected[name][own])


@each_backend
@each_layer
@pytest.mark.parametrize("sequences", [0, 2])
def test_tokens_after_every_sequence_give_zeros(op, sequences, backend):
    def build(draw):
        arguments = small(op, PREFILL).build(draw)
        fewer = {name: arguments[name][:sequences] for name in ("slots", "seq_lens")}
        return arguments | fewer | {"cu_seqlens": arguments["cu_seqlens"][: 1 + sequences]}

    prove(builtin(op, "an early end", build), backend)


@each_layer
@each_phase
def test_a_replay_follows_new_slots_and_lengths(op, sequences, device):
    case = small(op, sequences)
    recorded = on(device, case.arguments(torch.float16))
    captured = ferrum.capture(lambda: case.function(**recorded), device=device)
    fresh = on(device, small(op, sequences[::-1]).arguments(torch.float16, seed=1))
    for name in (name for name, value in fresh.items() if value is not None):
        recorded[name].copy_(fresh[name])
    assert_same_bits({"output 0": captured.replay(), "state": recorded["state"]}, run(case, fresh))


@each_layer
@pytest.mark.parametrize("bounded", [False, True], ids=["decode", "with boundaries"])
def test_many_sequences(op, bounded, device):
    """Copies of three sequences, with slots of their own."""
    case = builtin(op, "tiny", LAYERS[op][0], DECODE, *((4,) if op == "causal_conv1d" else (1, 1, 4, 4)))
    few, copies = case.arguments(torch.float16), torch.arange(MANY) % len(DECODE)
    many = few | {name: few[name][copies] for name in few.keys() & {*PER_TOKEN, "seq_lens"}}
    many |= {"state": few["state"][few["slots"][copies]], "slots": torch.arange(MANY)}
    many = on(device, many | {"cu_seqlens": torch.arange(MANY + 1) if bounded else None})
    expected = case.reference(**few)[copies]
    assert_near((case.function(**many), many["state"]), (expected, few["state"][few["slots"][copies]]))


@each_layer
def test_many_tokens_in_one_sequence_equal_two_halves(op, device):
    case = builtin(op, "long", LAYERS[op][0], [(MANY, MANY)], *((4,) if op == "causal_conv1d" else (1, 1, 4, 4)))
    whole, halved = (on(device, case.arguments(torch.float16)) for _ in range(2))
    outputs, half = [], MANY // 2
    for end in (half, MANY):
        step = {name: value[end - half : end] for name, value in halved.items() if name in PER_TOKEN}
        step |= {"seq_lens": torch.tensor([end], device=device), "cu_seqlens": torch.tensor([0, half], device=device)}
        outputs.append(case.function(**halved | step))
    assert_near((torch.cat(outputs), halved["state"]), (case.function(**whole), whole["state"]))


@each_phase
def test_a_float32_state_past_32_bits(sequences, device):
    """The shared test of far offsets moves only narrower types. On the CPU, nearly all of this stays untouched."""
    case = small("gated_delta_rule", sequences[1:2])
    near, far = (on(device, case.arguments(torch.float16)) for _ in range(2))
    slot, state = near["slots"].item(), near["state"]
    far["state"] = state.new_empty(2**31 // state[0].numel() + 2, *state.shape[1:])
    far["state"][-1], far["slots"][0] = state[slot], len(far["state"]) - 1
    assert torch.equal(case.function(**far), case.function(**near))
    assert torch.equal(far.pop("state")[-1], state[slot])
    ferrum.memory.empty(device)
