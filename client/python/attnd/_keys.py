"""The keys under which pages are published."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np

from attnd._calls import listed, whole
from attnd._errors import Malformed

KEY_BYTES = 32


class PageKeys(Sequence[bytes]):
    """A key of 32 bytes for each page. They lie together, so that a call need not visit each."""

    def __init__(self, joined: bytes) -> None:
        self.joined = joined

    def __len__(self) -> int:
        return len(self.joined) // KEY_BYTES

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> PageKeys: ...
    def __getitem__(self, index: int | slice) -> bytes | PageKeys:
        keys = np.frombuffer(self.joined, np.uint8).reshape(-1, KEY_BYTES)[index].tobytes()
        return PageKeys(keys) if isinstance(index, slice) else keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<keys of {len(self)} pages>"


def page_keys(token_ids: Iterable[int], page_size: int, salt: str | bytes) -> PageKeys:
    """A SHA-256 hash for each full page, of the salt, the page's tokens and all before them.

    The salt must change with everything else that K and V depend on, such as the weights or an adapter.
    """
    if not isinstance(salt, (str, bytes)) or not salt:
        raise Malformed(f"salt is {salt!r}, but must be a string or bytes that name the model's weights")
    if (page_size := whole("page_size", page_size)) == 0:
        raise Malformed("page_size is 0, but must be positive")
    ids = [whole("a token's id", each, 63) for each in listed("token_ids", token_ids)]
    tokens, step = np.array(ids, "<i8").tobytes(), 8 * page_size
    own_salt = salt if isinstance(salt, bytes) else salt.encode(errors="surrogatepass")
    keys = [hashlib.sha256(b"\0" + own_salt).digest()]
    for end in range(step, len(tokens) + 1, step):
        keys.append(hashlib.sha256(b"\1" + keys[-1] + tokens[end - step : end]).digest())
    return PageKeys(b"".join(keys[1:]))


def joined(keys: Iterable[bytes]) -> bytes:
    if isinstance(keys, PageKeys):
        return keys.joined
    each = list(listed("keys", keys))
    if not all(isinstance(key, bytes) and len(key) == KEY_BYTES for key in each):
        raise Malformed(f"keys must each be {KEY_BYTES} bytes, as attnd.page_keys gives them")
    return b"".join(each)
