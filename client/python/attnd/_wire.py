"""The contract's messages, and calls and results as those."""

from __future__ import annotations

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from attnd._calls import Read, Step
from attnd._tensors import Dense, DType, from_bytes
from attnd._types import CacheInfo, Description, Limits, Outputs, SequenceInfo

# A pool of our own, so that a program may also have code generated from the contract.
_pool = descriptor_pool.DescriptorPool()
_contract = resources.files("attnd").joinpath("attention.binpb").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_contract).file[0])

SERVICE = _pool.FindServiceByName("attnd.v1.AttentionService")
REQUESTS: dict[str, Any] = {call.name: message_factory.GetMessageClass(call.input_type) for call in SERVICE.methods}
REPLIES: dict[str, Any] = {call.name: message_factory.GetMessageClass(call.output_type) for call in SERVICE.methods}


def _scales(scales: tuple[float, ...] | None) -> dict[str, float] | None:
    return None if scales is None else {"k": scales[0], "v": scales[1]}


def tensors(step: Step, request: Any) -> list[tuple[Any, Dense]]:
    """Those that the step has, each with its place in the request."""
    return [
        (tensor, dense) for tensor, dense in [(request.q, step.q), (request.k, step.k), (request.v, step.v)] if dense
    ]


def step_request(step: Step) -> Any:
    """It lacks the tensors' storage."""
    request = REQUESTS["AppendAttend"](
        layer=step.layer,
        cache_scales=_scales(step.cache_scales),
        output_dtype=step.output_dtype,
        skip_read_back=step.skip_read_back,
        return_lse=step.return_lse,
        options={"window": step.window, "softcap": step.softcap, "sinks": step.sinks},
    )
    if step.scale is not None:
        request.options.scale = step.scale
    if step.rope:
        rope = request.options.rope
        rope.inv_freq.extend(step.rope.inv_freq)
        rope.interleaved, rope.magnitude = step.rope.interleaved, step.rope.magnitude
    for sequence, position, tokens, rewind, table, rope_position in step.rows:
        request.rows.add(
            sequence=sequence,
            position=position,
            tokens=tokens,
            rewind=rewind,
            page_table=table and table._asdict(),
            rope_position=rope_position,
        )
    for tensor, dense in tensors(step, request):
        tensor.dtype = dense.dtype
        tensor.shape.extend(dense.data.shape)
    return request


def add_data(step: Step, request: Any) -> None:
    for tensor, dense in tensors(step, request):
        tensor.data = dense.data.tobytes()


def outputs(step: Step, reply: Any, lane_results: bytearray | None) -> Outputs:
    def data_of(tensor: Any) -> Any:
        return bytearray(tensor.data) if lane_results is None else memoryview(lane_results)[tensor.in_lane.offset :]

    out, k_rd, v_rd, lse = (
        result and from_bytes(data_of(tensor), *result, step.device)
        for tensor, result in zip((reply.out, reply.k_rd, reply.v_rd, reply.lse), step.results(), strict=True)
    )
    return Outputs(out, k_rd, v_rd, lse, reply.free_pages)


def read_fields(read: Read) -> dict[str, Any]:
    return read._asdict() | {"cache_scales": _scales(read.cache_scales)}


def sequences(reply: Any) -> list[SequenceInfo]:
    return [SequenceInfo(info.id, list(info.lengths), info.pages) for info in reply.sequences]


def description(reply: Any) -> Description:
    cache = {field: getattr(reply.cache, field) for field in CacheInfo.__annotations__}
    cache["dtype"] = DType(reply.cache.dtype).name
    limits = Limits(*(getattr(reply.limits, field) for field in Limits.__annotations__))
    return Description(reply.version, reply.backend, reply.device, CacheInfo(**cache), limits, reply.batch_invariant)
