"""A call's arguments, made plain and copied. Only their types are checked here: the engine has the contract's rules."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from attnd._errors import Malformed
from attnd._tensors import Dense, Device, DType, device_of, dtype_of, make_dense
from attnd._types import DTypeLike, PageTable, Rope, Row, StepOptions, Tensor


class Step(NamedTuple):
    rows: list[Row]
    q: Dense | None
    k: Dense | None
    v: Dense | None
    device: Device
    on_gpu: bool  # the tensors are used where they lie
    output_dtype: DType
    layer: int = 0
    scale: float | None = None
    window: int = 0
    softcap: float = 0.0
    sinks: tuple[float, ...] = ()
    rope: Rope | None = None
    cache_scales: tuple[float, ...] | None = None
    skip_read_back: bool = False
    return_lse: bool = False

    def results(self) -> list[tuple[DType, tuple[int, ...]] | None]:
        """The dtypes and shapes of out, k_rd, v_rd and lse."""
        out = (self.output_dtype, self.q.data.shape) if self.q else None
        read_back = (self.output_dtype, self.k.data.shape) if self.k and not self.skip_read_back else None
        return [out, read_back, read_back, (DType.f32, out[1][:2]) if out and self.return_lse else None]


class Read(NamedTuple):
    sequence: int
    layer: int
    position: int
    tokens: int
    cache_scales: tuple[float, ...] | None
    output_dtype: DType


def whole(name: str, value: Any, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Malformed(f"{name} is {value!r}, but must be a whole number") from None
    if number < 0 or number >> bits:
        raise Malformed(f"{name} is {number}, but must be from 0 to {2**bits - 1}")
    return number


def _listed(name: str, values: Any) -> Iterable[Any]:
    listed = values.tolist() if hasattr(values, "tolist") else values  # one copy from a GPU, and not one an element
    if isinstance(listed, (Row, str)) or not isinstance(listed, Iterable):
        raise Malformed(f"{name} is {values!r}, but must be a list")
    return listed


def wholes(name: str, values: Iterable[int], bits: int = 32) -> list[int]:
    return [whole(f"an element of {name}", value, bits) for value in _listed(name, values)]


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Malformed(f"{name} is {value!r}, but must be a number") from None


def _reals(name: str, values: Iterable[float]) -> tuple[float, ...]:
    return tuple(real(f"an element of {name}", value) for value in _listed(name, values))


def make_scales(scales: tuple[float, float] | None) -> tuple[float, ...] | None:
    if scales is None:
        return None
    if len(pair := _reals("cache_scales", scales)) != 2:
        raise Malformed(f"cache_scales is {scales!r}, but must be a pair: the keys' scale and the values'")
    return pair


def _make_row(row: int | Row) -> Row:
    if not isinstance(row, Row):
        return Row(whole("a row", row, 64))
    sequence, position, tokens, rewind, table, rope_position = row
    is_plain = type(sequence) is type(position) is type(tokens) is int and type(rewind) is bool
    is_plain = is_plain and table is None and rope_position is None
    if is_plain and not (sequence >> 64 or ((position or 0) | tokens) >> 32):
        return row  # a large step's rows would otherwise cost more than its attention
    if table is not None:
        table = table if isinstance(table, PageTable) else PageTable(table)
        table = PageTable(wholes("a page table", table.pages), whole("a page table's keep", table.keep))
    return Row(
        whole("a row's sequence", sequence, 64),
        None if position is None else whole("a row's position", position),
        whole("a row's tokens", tokens),
        bool(rewind),
        table,
        None if rope_position is None else whole("a row's rope_position", rope_position),
    )


def _make_rope(rope: Rope) -> Rope:
    if not isinstance(rope, Rope):
        raise Malformed(f"rope is a {type(rope).__name__}, but must be an attnd.Rope")
    return Rope(_reals("rope.inv_freq", rope.inv_freq), bool(rope.interleaved), real("rope.magnitude", rope.magnitude))


def make_step(
    rows: Iterable[int | Row],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    takes_cuda: bool,
    *,
    layer: int = 0,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Iterable[float] | None = None,
    rope: Rope | None = None,
    cache_scales: tuple[float, float] | None = None,
    output_dtype: DTypeLike = None,
    skip_read_back: bool = False,
    return_lse: bool = False,
    **unknown: object,
) -> Step:
    if unknown:
        raise TypeError(f"a step has no option {min(unknown)!r}, only {', '.join(StepOptions.__annotations__)}")
    given = {name: tensor for name, tensor in (("q", q), ("k", k), ("v", v)) if tensor is not None}
    if not given:
        raise Malformed("q, k and v are all missing, but a step must append or attend")
    devices = {name: device_of(name, tensor) for name, tensor in given.items()}
    device, *others = set(devices.values())
    if others:
        places = ", ".join(
            f"{name} is {f'on {place}' if place else 'a NumPy array'}" for name, place in devices.items()
        )
        raise Malformed(f"{places}, but a step's tensors must be of one kind, on one device")
    on_gpu = takes_cuda and device is not None and device.type == "cuda"
    dense = {name: make_dense(name, tensor, on_gpu) for name, tensor in given.items()}
    return Step(
        [_make_row(row) for row in _listed("rows", rows)],
        dense.get("q"),
        dense.get("k"),
        dense.get("v"),
        device,
        on_gpu,
        next(iter(dense.values())).dtype if output_dtype is None else dtype_of("output_dtype", output_dtype),
        whole("layer", layer),
        None if scale is None else real("scale", scale),
        0 if window is None else whole("window", window),
        0.0 if softcap is None else real("softcap", softcap),
        () if sinks is None else _reals("sinks", sinks),
        None if rope is None else _make_rope(rope),
        make_scales(cache_scales),
        bool(skip_read_back),
        bool(return_lse),
    )
