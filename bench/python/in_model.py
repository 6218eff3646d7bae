#!/usr/bin/env python3
"""Times attnd.ops on a GPU beside cuDNN, in CUDA graphs: inside a decoder layer, and on its own."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from graph_case import CALLS, HEAD_DIM, KV_HEADS, PAGE, Q_HEADS, Attend, Case, microseconds, normal
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, silu

from attnd.ops import Attention

HIDDEN, INNER = 4096, 14336


def in_a_layer() -> None:
    """What attention adds to a layer of Llama-3.1-8B's shape, whose weights alone are eight times the L2."""
    sizes = [(HIDDEN + 2 * KV_HEADS * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    to_qkv, from_heads, up, down = (normal(size[1] ** -0.5, *size) for size in sizes)

    def layers(attend: Attend, x: Tensor) -> None:
        for call in range(CALLS):
            qkv = (rms_norm(x, [HIDDEN]) @ to_qkv.T).view(len(x), -1, HEAD_DIM)
            x = x + attend(call, qkv).flatten(1) @ from_heads.T
            gate, value = (rms_norm(x, [HIDDEN]) @ up.T).chunk(2, 1)
            x = x + (silu(gate) * value) @ down.T

    print("| Rows x context | cuDNN | attnd | x cuDNN | Packed | x cuDNN |\n|---|---:|---:|---:|---:|---:|")
    shapes = [(1, 1024), (1, 4096), (1, 16384), (8, 4096), (8, 16384), (32, 4096), (128, 1024), (128, 1040)]
    for rows, context, fp8 in [*((*shape, False) for shape in shapes), (32, 4096, True)]:
        case, x = Case(rows, 1, 0, context, fp8=fp8), normal(1, rows, HIDDEN)
        attends: list[Attend] = [
            lambda _, qkv: qkv[:, :Q_HEADS],
            case.cudnn() if not fp8 else Case(rows, 1, 0, context).cudnn(),
            case.attnd,
            *([] if fp8 else [case.packed()]),
        ]
        without, *others = microseconds(*(partial(layers, attend, x) for attend in attends))
        report(
            f"{rows} x {context:,}{', FP8' * fp8}", *((each - without) / CALLS for each in others), own=len(others) - 1
        )


def report(name: str, *times: float, own: int = 1) -> None:
    """The last `own` are attnd's, and are also given as multiples of the first."""
    cells = [f"{each:,.1f}" for each in times[:-own]] + [
        f"{each:,.1f} | {each / times[0]:.3f}" for each in times[-own:]
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def shared_prompts() -> None:
    print("| Prompts x samples, prompt, own tokens | cuDNN | Cascade | attnd | x cuDNN |\n|---|---:|---:|---:|---:|")
    for shape in (1, 16, 16384, 64), (8, 16, 4096, 512), (8, 8, 16384, 1024), (16, 16, 512, 2048), (1, 256, 4096, 256):
        case = Case(*shape)
        runs = (partial(case.repeat, attend) for attend in (case.cudnn(), case.cascade(), case.attnd))
        report("{} x {}, {:,}, {:,}".format(*shape), *(each / CALLS for each in microseconds(*runs, samples=11)))


def extends() -> None:
    """In bursts of two calls, since a GPU that multiplies for longer lowers its clock."""
    print("| New tokens, after | cuDNN | attnd | x cuDNN |\n|---|---:|---:|---:|")
    for new, old in (256, 16384), (1024, 16384), (2048, 14336), (8192, 8192), (1024, 131072), (4096, 0):
        case = Case(1, 1, 0, old + new, new)
        runs = (partial(case.repeat, attend, 2) for attend in (case.cudnn(), case.attnd))
        report(f"{new:,}, {old:,}", *(each / 2 for each in microseconds(*runs, samples=9, rest=0.02)))


def packing(saved: Path | None) -> None:
    """Dependent calls with nothing between."""
    some, every = normal(0.5, 2, 2, 1 << 16, HEAD_DIM)
    some[:, ::20, :2] *= 2**-30
    every[:, :, :2] *= 2**-30
    kinds = {"Normal": None, "One vector in 20 wide": some, "All wide, as random bits are": every}
    kinds |= {name: each.cuda() for name, each in ({} if saved is None else torch.load(saved)).items()}
    print("| K and V | Step | cuDNN | Unpacked | x cuDNN | Packed | x cuDNN |\n|---|---|---:|---:|---:|---:|---:|")
    for name, vectors in kinds.items():
        case = Case(32, 1, 0, 4096 * HEAD_DIM // (HEAD_DIM if vectors is None else vectors.shape[2]), vectors=vectors)
        runs = (partial(case.repeat, attend) for attend in (case.cudnn(), case.attnd, case.packed()))
        report(f"{name} | 32 x {case.length:,}", *(each / CALLS for each in microseconds(*runs, samples=11)), own=2)
    case = Case(1, 1, 0, 16384, 2048)
    runs = (partial(case.repeat, attend, 2) for attend in (case.cudnn(), case.attnd, case.packed()))
    report("Normal | 2,048 after 14,336", *(each / 2 for each in microseconds(*runs, samples=9, rest=0.02)), own=2)


def invariance() -> None:
    """Dependent calls with nothing between. Samples have from 1 to their most tokens of their own."""
    print("| Step | Default | `batch_invariant` | x default |\n|---|---:|---:|---:|")
    steps = {
        f"{p} x {s} samples of {n:,}, with up to {own:,}": (p, s, n, own)
        for p, s, n, own in [(8, 16, 4096, 1024), (8, 8, 16384, 2048), (1, 128, 131072, 256)]
    }
    decodes = (1, 1024), (1, 4096), (8, 4096), (1, 32768), (1, 50000), (1, 131072), (32, 4096), (128, 1024)
    steps |= {f"{rows} x {context:,}": (rows, 1, 0, context) for rows, context in decodes}
    extends = (256, 16384), (1024, 16384), (2048, 14336), (256, 131072), (1024, 131072), (4096, 0)
    shapes = [(name, shape, 1) for name, shape in steps.items()]
    shapes += [(f"{new:,} after {old:,}", (1, 1, 0, old + new), new) for new, old in extends]
    for name, shape, new in shapes:
        default = Case(*shape, new)
        if default.samples > 1:
            torch.manual_seed(0)  # the time depends on these lengths, which must not depend on what ran before
            default.lengths -= torch.randint_like(default.lengths, shape[3])
        invariant = copy.copy(default)
        invariant.attention = Attention(
            q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE, batch_invariant=True
        )
        default.plan()
        invariant.plan()
        want, got = (case.attnd(0, case.qkv).float() for case in (default, invariant))
        if not (got - want).norm() < 0.01 * want.norm():
            raise SystemExit("batch invariance gives other results")
        calls = CALLS if new == 1 else 2
        runs = (partial(case.repeat, case.attnd, calls) for case in (default, invariant))
        report(name, *(each / calls for each in microseconds(*runs, samples=9, rest=0.02 * (new > 1))))


def host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        times.append(1e6 * (time.perf_counter() - start) / 20)
    return statistics.median(times)


def planning() -> None:
    print("| Step | `plan` on the GPU | `plan` on the host | `run` on the host |\n|---|---:|---:|---:|")
    for name, shape in {
        "1 row of 4,096": (1, 1, 0, 4096),
        "256 rows of 4,096": (256, 1, 0, 4096),
        "The same, 16 to a prompt": (16, 16, 3840, 256),
        "The same, all on one prompt": (1, 256, 3840, 256),
    }.items():
        case = Case(*shape)
        [on_gpu] = microseconds(partial(case.repeat, lambda *_, case=case: case.plan()))
        q, k, v = case.qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        run = partial(case.attention.run, q, k, v, (case.pools[0][0], case.pools[0][1]), torch.empty_like(q))
        print(f"| {name} | {on_gpu / CALLS:.1f} | {host_microseconds(case.plan):.1f} | {host_microseconds(run):.1f} |")


def main() -> None:
    parts: dict[str, Callable[[], None]] = {"layer": in_a_layer, "shared": shared_prompts, "extend": extends}
    parts |= {"packed": lambda: packing(arguments.vectors), "invariant": invariance, "plan": planning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--vectors", type=Path, help="real keys and values to pack, as packing.py saves them")
    arguments: argparse.Namespace = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("in_model.py needs a GPU")
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for name in arguments.only:
            parts[name]()
            print()


if __name__ == "__main__":
    main()
