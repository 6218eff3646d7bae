import socket
import struct
import subprocess

import pytest
from support import Daemon, assert_close, attend, draw

import attnd


@pytest.fixture
def identity(tmp_path):
    """Makes a certificate that signs itself, and gives its file and its key's."""

    def make(name):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:127.0.0.1,DNS:{name}"]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return cert, key

    return make


@pytest.fixture
def token(tmp_path):
    (path := tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cr3t\r\n")
    return path


def decode_through(daemon, **settings):
    """By a call, and then on a stream."""
    q, k, v = draw(0, 3)
    with attnd.connect(daemon.address, name="me", **settings) as cache:
        outs = [cache.append_attend([1], q[:1], k[:1], v[:1], layer=0)[0]]
        steps = [cache.submit([1], q[i : i + 1], k[i : i + 1], v[i : i + 1], layer=0) for i in (1, 2)]
        outs += [step.result()[0] for step in steps]
    assert_close(outs[-1], attend(q[2:], k, v)[0])


def test_a_token(token, tmp_path):
    with Daemon(token_file=token) as daemon:
        decode_through(daemon, token_file=token)
        decode_through(daemon, token_file=token, lane=daemon.lane)
        (wrong := tmp_path / "wrong").write_text("s3cr3")
        for file in (None, wrong):
            with pytest.raises(attnd.Unauthenticated):
                decode_through(daemon, token_file=file)


def test_tls(identity):
    cert, key = identity("server")
    with Daemon("127.0.0.1:0", tls_cert=cert, tls_key=key) as daemon:
        decode_through(daemon, tls=attnd.Tls(ca=cert))
        decode_through(daemon, tls=attnd.Tls(ca=cert, server_name="server"))
        for tls in (None, attnd.Tls(), attnd.Tls(ca=identity("other")[0]), attnd.Tls(ca=cert, server_name="other")):
            with pytest.raises(attnd.Unreachable):
                decode_through(daemon, tls=tls)


def test_mutual_tls(identity, token):
    (ca, key), member, stranger = map(identity, ["server", "member", "stranger"])
    with Daemon("127.0.0.1:0", tls_cert=ca, tls_key=key, tls_client_ca=member[0], token_file=token) as daemon:
        decode_through(daemon, tls=attnd.Tls(ca=ca, cert=member[0], key=member[1]), token_file=token)
        for tls in (attnd.Tls(ca=ca), attnd.Tls(ca=ca, cert=stranger[0], key=stranger[1])):
            with pytest.raises(attnd.Unreachable):
                decode_through(daemon, tls=tls, token_file=token)


def test_a_bad_file_is_named(identity, tmp_path):
    (cert, key), (_, other_key) = map(identity, ["one", "other"])
    (two_words := tmp_path / "two").write_text("a b")
    for settings, error, cause in [
        ({"token_file": tmp_path / "absent"}, FileNotFoundError, "absent"),
        ({"token_file": two_words}, attnd.Malformed, "two: a token must be one word"),
        ({"tls": True}, attnd.Malformed, "attnd.Tls"),
        ({"tls": attnd.Tls(ca=key)}, attnd.Malformed, "one.key: it holds no certificate"),
        ({"tls": attnd.Tls(cert=cert)}, attnd.Malformed, "given together"),
        ({"tls": attnd.Tls(cert=cert, key=other_key)}, attnd.Malformed, "other.key: "),
    ]:
        with pytest.raises(error, match=cause):
            attnd.connect(f"unix:{tmp_path}/none", name="me", **settings)


@pytest.mark.parametrize(("window", "is_512_kib"), [("fixed", True), ("adaptive", False)])
def test_the_flow_window_that_the_daemon_announces(daemons, window, is_512_kib):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(30)
        peer.connect(daemons(flow_window=window).address.removeprefix("unix:"))
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
        header = peer.recv(9, socket.MSG_WAITALL)
        settings = dict(struct.iter_unpack(">HI", peer.recv(header[2], socket.MSG_WAITALL)))
    assert (settings.get(4) == 512 << 10) == is_512_kib  # SETTINGS_INITIAL_WINDOW_SIZE
