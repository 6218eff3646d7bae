"""A call's arguments, made plain and copied. Only their types are checked here: the engine has the contract's rules."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnd._errors import Malformed
from attnd._tensors import Dense, Device, DType, device_of, dtype_of, from_bytes, make_dense
from attnd._types import (
    CacheInfo,
    Description,
    DTypeLike,
    KeptPath,
    Layer,
    LayerGroup,
    Limits,
    Outputs,
    PageTable,
    Rope,
    Row,
    StepOptions,
    Tensor,
)

# What the native module gives: the bytes of out, k_rd, v_rd and lse, and the free pages; and three classes' fields.
RawOutputs: TypeAlias = tuple[Any, Any, Any, Any, int]
RawSequence: TypeAlias = tuple[int, list[int], int, list[int], bool]
RawDescription: TypeAlias = tuple[str, str, str, tuple[Any, ...], tuple[int, ...], bool, list[tuple[Any, ...]], int]
RawContents: TypeAlias = tuple[int, int, int, int]


class Step(NamedTuple):
    """The native module reads its fields in this order, as it does those of `Read`, `Row`, `PageTable` and `Rope`.

    `DecodeStep` makes a plain tuple of the same fields.
    """

    rows: list[Row]
    q: Dense | None
    k: Dense | None
    v: Dense | None
    device: Device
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
    v_dim: int = 0  # the layer's, or 0 for that of q

    def results(self) -> list[tuple[DType, tuple[int, ...]] | None]:
        """The dtypes and shapes of out, k_rd, v_rd and lse."""
        out = (self.output_dtype, (*self.q.shape[:2], self.v_dim or self.q.shape[2])) if self.q else None
        k_rd, v_rd = ((self.output_dtype, x.shape) if x and not self.skip_read_back else None for x in (self.k, self.v))
        return [out, k_rd, v_rd, (DType.f32, out[1][:2]) if out and self.return_lse else None]

    def outline(self) -> Step:
        """Without the tensors' data."""
        q, k, v = (dense and Dense(dense.dtype, dense.shape, None) for dense in (self.q, self.k, self.v))
        return Step(self.rows, q, k, v, *self[4:])

    def outputs(self, raw: RawOutputs) -> Outputs:
        out, k_rd, v_rd, lse, free_pages = raw
        _, q, k, v, device, dtype = self[:6]
        if q:
            out = from_bytes(out, dtype, (*q.shape[:2], self.v_dim or q.shape[2]), device)
            lse = None if lse is None else from_bytes(lse, DType.f32, q.shape[:2], device)
        if k and k_rd is not None:
            k_rd, v_rd = from_bytes(k_rd, dtype, k.shape, device), v and from_bytes(v_rd, dtype, v.shape, device)
        return Outputs(out, k_rd, v_rd, lse, free_pages)


class Read(NamedTuple):
    sequence: int
    layer: int
    position: int
    tokens: int | None
    cache_scales: tuple[float, ...] | None
    output_dtype: DType


def make_description(raw: RawDescription) -> Description:
    version, backend, device, cache, limits, batch_invariant, raw_groups, host_bytes = raw
    groups = [LayerGroup(Layer(*shape), *rest) for shape, *rest in raw_groups]
    return Description(
        version, backend, device, CacheInfo(*cache), Limits(*limits), batch_invariant, groups, host_bytes
    )


def flag(name: str, value: Any) -> bool:
    if value is True or value is False or isinstance(value, np.bool_) or (type(value) is int and value in (0, 1)):
        return bool(value)
    raise Malformed(f"{name} is {value!r}, but must be True or False")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise Malformed(f"{name} is {value!r}, but must be a string, of valid Unicode")
    return value


def whole(name: str, value: Any, bits: int = 32) -> int:
    try:
        number = operator.index(None if value is True or value is False else value)  # type: ignore[arg-type]
    except TypeError:
        raise Malformed(f"{name} is {value!r}, but must be a whole number") from None
    if number < 0 or number >> bits:
        raise Malformed(f"{name} is {number}, but must be from 0 to {2**bits - 1}")
    return number


def listed(name: str, values: Any) -> Iterable[Any]:
    if type(values) is list:
        return values
    plain = values.tolist() if hasattr(values, "tolist") else values  # one copy from a GPU, and not one an element
    if isinstance(plain, (Row, str, bytes)) or not isinstance(plain, Iterable):
        raise Malformed(f"{name} is {values!r}, but must be a list")
    return plain


def wholes(name: str, values: Iterable[int], bits: int = 32) -> list[int]:
    return [whole(f"an element of {name}", value, bits) for value in listed(name, values)]


def real(name: str, value: Any) -> float:
    try:
        return float(None if isinstance(value, (bool, str, bytes)) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise Malformed(f"{name} is {value!r}, but must be a number") from None


def _reals(name: str, values: Iterable[float]) -> tuple[float, ...]:
    return tuple(real(f"an element of {name}", value) for value in listed(name, values))


def make_scales(scales: tuple[float, float] | None) -> tuple[float, ...] | None:
    if scales is None:
        return None
    if len(pair := _reals("cache_scales", scales)) != 2:
        raise Malformed(f"cache_scales is {scales!r}, but must be a pair: the keys' scale and the values'")
    return pair


def make_layer(name: str, layer: Layer) -> Layer:
    """Its v_dim is 0 if none is given."""
    if not isinstance(layer, Layer):
        raise Malformed(f"{name} is a {type(layer).__name__}, but must be an attnd.Layer")
    if layer.v_dim == 0:
        raise Malformed(f"{name}.v_dim is 0, but must be positive")
    return Layer(
        whole(f"{name}.kv_heads", layer.kv_heads),
        whole(f"{name}.head_dim", layer.head_dim),
        whole(f"{name}.v_dim", layer.v_dim or 0),
        whole(f"{name}.window", layer.window or 0),
        whole(f"{name}.chunk", layer.chunk or 0),
        flag(f"{name}.latent", layer.latent),
    )


def make_path(path: KeptPath) -> KeptPath:
    if not isinstance(path, tuple) or len(path) != len(KeptPath._fields):
        raise Malformed(f"a path is {path!r}, but must be an attnd.KeptPath")
    sequence, position, tokens = path
    return KeptPath(
        whole("a path's sequence", sequence, 64), whole("a path's position", position), wholes("a path", tokens)
    )


def _make_parents(parents: Iterable[int], tokens: int) -> list[int]:
    plain = [-1 if each == -1 else whole("a parent that is not -1", each, 31) for each in listed("parents", parents)]
    if len(plain) != tokens:
        raise Malformed(f"a row's parents has {len(plain)} values, but it has {tokens} tokens")
    return plain


def _make_row(row: int | Row) -> Row:
    if not isinstance(row, Row):
        return Row(whole("a row", row, 64))
    sequence, position, tokens, rewind, table, rope_position, parents = row
    is_plain = (
        type(sequence) is type(0 if position is None else position) is type(tokens) is int and type(rewind) is bool
    )
    is_plain = is_plain and table is None and rope_position is None and parents is None
    if is_plain and not (sequence >> 64 or ((position or 0) | tokens) >> 32):
        return row  # a large step's rows would otherwise cost more than its attention
    if table is not None:
        table = table if isinstance(table, PageTable) else PageTable(table)
        table = PageTable(wholes("a page table", table.pages), whole("a page table's keep", table.keep))
    return Row(
        whole("a row's sequence", sequence, 64),
        None if position is None else whole("a row's position", position),
        whole("a row's tokens", tokens),
        flag("a row's rewind", rewind),
        table,
        None if rope_position is None else whole("a row's rope_position", rope_position),
        None if parents is None else _make_parents(parents, tokens),
    )


def make_rows(rows: Iterable[int | Row]) -> list[Row]:
    return list(map(_make_row, listed("rows", rows)))


def _device_of_all(q: Tensor, k: Tensor, v: Tensor) -> Device:
    if q is not None and type(q) is type(k) is type(v):
        first = device_of("q", q)
        if first is None or first == k.device == v.device:
            return first
    devices = {name: device_of(name, tensor) for name, tensor in (("q", q), ("k", k), ("v", v)) if tensor is not None}
    if not devices:
        raise Malformed("q, k and v are all missing, but a step must append or attend")
    device, *others = set(devices.values())
    if others:
        places = ", ".join(
            f"{name} is {f'on {place}' if place else 'a NumPy array'}" for name, place in devices.items()
        )
        raise Malformed(f"{places}, but a step's tensors must be of one kind, on one device")
    return device


def _make_rope(rope: Rope) -> Rope:
    if not isinstance(rope, Rope):
        raise Malformed(f"rope is a {type(rope).__name__}, but must be an attnd.Rope")
    interleaved = flag("rope.interleaved", rope.interleaved)
    return Rope(_reals("rope.inv_freq", rope.inv_freq), interleaved, real("rope.magnitude", rope.magnitude))


def make_step(
    rows: Iterable[int | Row],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    takes_cuda: bool,
    layers: Sequence[Layer] = (),
    /,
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
    device = _device_of_all(q, k, v)
    on_gpu = takes_cuda and device is not None and device.type == "cuda"
    q = None if q is None else make_dense("q", q, on_gpu)
    k = None if k is None else make_dense("k", k, on_gpu)
    v = None if v is None else make_dense("v", v, on_gpu)
    layer = whole("layer", layer)
    return Step(
        make_rows(rows),
        q,
        k,
        v,
        device,
        (q or k or v).dtype if output_dtype is None else dtype_of("output_dtype", output_dtype),
        layer,
        None if scale is None else real("scale", scale),
        0 if window is None else whole("window", window),
        0.0 if softcap is None else real("softcap", softcap),
        () if sinks is None else _reals("sinks", sinks),
        None if rope is None else _make_rope(rope),
        make_scales(cache_scales),
        skip_read_back is not False and flag("skip_read_back", skip_read_back),
        return_lse is not False and flag("return_lse", return_lse),
        layers[layer].v_dim or 0 if layer < len(layers) else 0,
    )
