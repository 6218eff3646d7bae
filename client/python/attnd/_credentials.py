"""A token and the files of TLS. gRPC does not say what is wrong with one, so they are checked first."""

from __future__ import annotations

import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from attnd._errors import Malformed

File = str | os.PathLike[str]


def _read(path: File) -> bytes:
    return Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to connect over TLS. The files are PEM."""

    ca: File | None = None
    """The certificates to trust. Default: gRPC's public authorities."""
    cert: File | None = None
    """The client's own certificate chain, for a daemon with --tls-client-ca."""
    key: File | None = None
    """Its private key."""
    server_name: str | None = None
    """The name that the daemon's certificate must have, if not the address's host."""


class Credentials:
    """What a connection and its calls carry. The files are read once. Raises `Malformed` or `OSError`."""

    def __init__(self, tls: Tls | None, token_file: File | None) -> None:
        self.metadata = None if token_file is None else (("authorization", "Bearer " + _token(token_file)),)
        self._tls = None if tls is None else _channel_credentials(tls)
        self._options = [("grpc.ssl_target_name_override", tls.server_name)] if tls and tls.server_name else []

    def connect(self, target: str, options: list[tuple[str, int]]) -> grpc.Channel:
        if self._tls is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._tls, [*options, *self._options])


def _token(path: File) -> str:
    token = _read(path).strip()
    if not re.fullmatch(rb"[!-~]{1,4096}", token):
        raise Malformed(f"{path}: a token must be one word of up to 4096 printable ASCII characters")
    return token.decode()


def _channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if not isinstance(tls, Tls):
        raise Malformed(f"tls is {tls!r}, but must be an attnd.Tls")
    if (tls.cert is None) != (tls.key is None):
        raise Malformed("tls has only one of cert and key, but they go together")
    ca, cert, key = (None if path is None else _read(path) for path in (tls.ca, tls.cert, tls.key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
    except ssl.SSLError:
        raise Malformed(f"{tls.ca}: it holds no certificate in PEM") from None
    try:
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError:
        raise Malformed(
            f"{tls.cert} and {tls.key} must be a certificate and its key, in PEM, with no password"
        ) from None
    return grpc.ssl_channel_credentials(ca, key, cert)
