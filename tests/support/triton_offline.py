"""Plans and compiles for a GPU that is not there. Runs in a process of its own, outside Triton's interpreter."""

import contextlib
import functools
import itertools
import random
import re
import time
from collections import defaultdict
from pathlib import Path

import torch
from fixed_tiles import in_tile
from proving import named

import torch_ferrum as ferrum
from benchmarks.shapes import SHAPES
from torch_ferrum import tuning
from torch_ferrum.ops.norm import LAYER_NORM_OF_SUM
from torch_ferrum.ops.registry import triton_on_cpu
from torch_ferrum.ops.rope import ROTATE_HALVES
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine import transfer, warm_up
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.loader import parameters
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families import architecture_of
from torch_ferrum.testing import CASES
from torch_ferrum.triton.gemm.cooperative import Cooperative
from torch_ferrum.triton.quantized.cooperative import PackedCooperative
from torch_ferrum.triton.runtime import compiler, device, workers

CARDS = {
    80: device.Hardware(80, 108, 163 << 10),  # A100
    86: device.Hardware(86, 82, 99 << 10),  # RTX 3090
    89: device.Hardware(89, 58, 99 << 10),  # L4
    90: device.Hardware(90, 132, 227 << 10),  # H100
    100: device.Hardware(100, 148, 227 << 10),  # B200
    120: device.Hardware(120, 170, 99 << 10),  # RTX 5090
}


@contextlib.contextmanager
def asked_for(capability):
    """Gives the variants that the block's ops would launch on that card."""
    device.STAND_IN, compiler.ahead.wanted = CARDS[capability], {}
    variants = []
    with triton_on_cpu():
        yield variants
    variants += [variant for variant, _ in compiler.ahead.wanted]


def _leaves_registers_in_use(code):
    """Whether a product with its left operand in registers may outlast a wait. See `language.settled`."""
    return re.search(r"warp_group_dot .*dot_op<.*\n.*warp_group_dot_wait .*pendings = [1-9]", code)


def compile_each_kernel(capability):
    """Compiles two variants of each kernel that the kit's cases are offered, and prints the kernels' names."""
    with asked_for(capability) as variants:
        for case, dtype in itertools.product(CASES, (torch.bfloat16, torch.float32)):
            if dtype in case.dtypes:
                arguments = case.arguments(dtype)
                for pick in (lambda op, offer: offer.default, lambda op, offer: offer.fallback):
                    with tuning.forced(pick):
                        case.function(**arguments)
        ROTATE_HALVES.run(*torch.empty(4, 2, 1, 3, 64, dtype=torch.bfloat16))  # neither is an op of the kit
        LAYER_NORM_OF_SUM.run(*torch.empty(2, 3, 64), *torch.empty(2, 64), 1e-5)
    kernels = defaultdict(list)
    for variant in variants:
        kernels[variant.function].append(variant)
    for function, alike in kernels.items():
        for compiled in {variant.compile() for variant in (alike[0], alike[len(alike) // 2])}:
            assert compiled.metadata.shared <= CARDS[capability].shared_bytes
            assert (
                "recurrent.chunks" not in function.fn.__module__ or "wgmma" not in compiled.asm["ptx"]
            )  # see delta.py
            assert not re.search(r"cp\.async\.c[ag]\S*cache_hint", compiled.asm["ptx"]), function  # see eviction.py
            assert function.is_gluon() or not _leaves_registers_in_use(compiled.asm["ttgir"]), function
        print("gluon" if function.is_gluon() else "triton", function.fn.__module__.removeprefix("torch_ferrum.triton."))


def print_hinted_copies(op, name):
    """Prints how many of the case's asynchronous copies have the hint, and how many do not."""
    case = named(op, name)
    with asked_for(90) as variants, tuning.forced(lambda op, offer: next(o for o in offer.options if "hopper" in o)):
        case.function(**case.arguments(torch.bfloat16))
    (ptx,) = (variant.compile().asm["ptx"] for variant in variants if variant.function.is_gluon())
    hinted = ["cache_hint" in line for line in re.findall(r"cp\.async\.(?:bulk\.tensor\S*mbarrier|c[ag]).*", ptx)]
    print(hinted.count(True), hinted.count(False))


def print_cooperative(op):
    """Prints the instructions' shapes in a tile of 160 for a cluster, and how many copies are multicast."""
    case = named(op, {"gemm": "512 x 256 x 512", "quantized_gemm": "fp8-g128-f32 by fp8"}[op])
    arguments = {name: value for name, value in case.arguments(torch.bfloat16).items() if name != "activations"}
    with asked_for(90) as variants, in_tile(Cooperative(160, 2) if op == "gemm" else PackedCooperative(160, 2)):
        case.function(**arguments)
    (ptx,) = (each.compile().asm["ptx"] for each in variants if "cooperative" in each.function.fn.__name__)
    print(*set(re.findall(r"m64n\d+k16", ptx)), ptx.count(".multicast::cluster"))


def print_prefill_loads():
    """Prints how many loads of paged prefill attention are wide asynchronous copies, and how many take one element."""
    cache, table = torch.zeros(64, 16, 8, 128, dtype=torch.bfloat16), torch.zeros(1, 64, dtype=torch.int32)
    q, boundaries = torch.zeros(512, 32, 128, dtype=torch.bfloat16), torch.tensor([0, 512], dtype=torch.int32)
    with asked_for(80) as variants:
        ferrum.paged_attention(q, cache, cache, table, boundaries, boundaries[1:].clone())
    (ptx,) = (variant.compile().asm["ptx"] for variant in variants if "ragged" in variant.function.fn.__name__)
    print(len(re.findall(r"cp\.async\.cg", ptx)), len(re.findall(r"ld\.global\S*16 ", ptx)))


def print_clusters():
    """Prints each kernel of a long product, and the size of its clusters."""
    case = named("gemm", "long K, 7 rows")
    with asked_for(90) as variants:
        case.function(**case.arguments(torch.bfloat16))
    for variant in variants:
        ptx = variant.compile().asm.get("ptx", "")
        print(variant.function.fn.__name__, *re.findall(r"\.reqnctapercluster (\d+)", ptx))


def compile_in_workers():
    """Prints which of some kernels are in the cache before and after."""
    with asked_for(90) as variants:
        for op in ("decode_attention", "quantized_embedding_lookup"):
            case = next(case for case in CASES if case.op == op)
            case.function(**case.arguments(torch.bfloat16))
    print({variant.is_cached() for variant in variants})
    workers.in_processes([lambda: 1 / 0, *(variant.build for variant in variants)], 2)
    print({variant.is_cached() for variant in variants})


def share_jobs(path):
    """Prints the order in which nine jobs end in two workers. The first lasts until the last has ended."""
    done = Path(path)
    done.touch()

    def job(index):
        while index == 0 and "8" not in done.read_text():
            time.sleep(0.01)
        with done.open("a") as file:
            print(index, file=file)

    workers.in_processes([functools.partial(job, index) for index in range(9)], 2)
    print(done.read_text())


def count_unrehearsed(name):
    """Prints how many variants the steps of random batches need, and how many of them loading has not compiled."""
    config = SHAPES[name]._replace(layers=4, vocabulary=4096).config()
    model, limits = Decoder(architecture_of(config), torch.device("cpu"), torch.bfloat16), EngineConfig()
    parameters.allocate(model)
    transfer.is_asynchronous = lambda device: False  # no pinned memory here
    warm_up.compile_ahead = lambda device: contextlib.nullcontext()
    with asked_for(90) as warmed_up:
        warm_up.compile_steps(model, limits)
    draw, pages = random.Random(0), itertools.repeat(0)
    with asked_for(90) as needed, torch.inference_mode():
        pace = Pace.of(model)
        for _ in range(150):
            executor = warm_up._executor(model, limits, pace, 16)
            rows, length, decodes = int(2 ** draw.uniform(0, 8)), int(2 ** draw.uniform(0, 13)), draw.random() < 0.5
            count = 1 if decodes else min(int(2 ** draw.uniform(0, 10)), limits.chunk_tokens // rows, length)
            warm_up._run(executor, warm_up._step(rows, count, length, pages, decodes))
    print(len(needed), len(set(needed) - set(warmed_up)))
