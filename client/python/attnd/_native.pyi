from collections.abc import Sequence
from typing import Any, TypeAlias

from attnd._calls import Step

_Input: TypeAlias = tuple[int, Any] | None

__version__: str

class Work:
    @property
    def free_pages(self) -> int: ...
    def wait_for(self, seconds: float, /) -> bool: ...
    def results(self) -> list[bytearray | None]: ...
    def stray_row(self) -> int | None: ...

class Engine:
    def __init__(self, **settings: float | None) -> None: ...
    def submit(
        self,
        step: Step,
        q: _Input,
        k: _Input,
        v: _Input,
        destinations: Sequence[Any] | None,
        stream: int | None,
        late_positions: Any,
    ) -> Work: ...
    def read(
        self,
        sequence: int,
        layer: int,
        position: int,
        tokens: int,
        cache_scales: tuple[float, ...] | None,
        output_dtype: int,
    ) -> Work: ...
    def fork(self, source: int, targets: list[int], length: int | None) -> None: ...
    def release(self, sequences: list[int], /) -> int: ...
    def list_sequences(self) -> list[tuple[int, list[int], int]]: ...
    def describe(self) -> tuple[str, str, str, tuple[Any, ...], tuple[int, ...], bool]: ...
