"""A Kubernetes control plane on loopback, with no nodes, and a pod's container as a plain process."""

import base64
import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import time
import urllib.request

import pytest
from support import BIN


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; ./dev tools installs it, and runs this")


def helm(folder, *arguments, values):
    """Knows only the cluster in the folder's kubeconfig, if there is one."""
    (folder / "kubeconfig").touch(0o600)
    (folder / "values.json").write_text(json.dumps(values))
    command = [tool("helm"), *arguments, "--kubeconfig", folder / "kubeconfig", "--values", folder / "values.json"]
    return subprocess.run(command, env={"HOME": folder}, capture_output=True, text=True, timeout=120, check=False)


def certificate(folder, name, alternative_name):
    """One that signs itself, as a TLS secret's contents."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={alternative_name}", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return {"tls.crt": cert.read_text(), "tls.key": key.read_text(), "ca.crt": cert.read_text()}


def eventually(get, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := get()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def opener(*handlers):
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), *handlers)


class Cluster(contextlib.ExitStack):
    """Its controllers make pods, which stay pending. Each program's log is in the folder."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._token = secrets.token_hex()

    def start(self):
        port, store, peers = free_ports(3)
        self._url, store, peers = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
        self._write_credentials()
        self._run(
            "etcd",
            f"--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --token-auth-file=tokens.csv",
            "--tls-cert-file=api.crt --tls-private-key-file=api.key --authorization-mode=RBAC",
            f"--service-account-issuer={self._url} --service-account-key-file=api.crt",
            "--service-account-signing-key-file=api.key",
        )
        eventually(self._is_ready, seconds=180)
        self._run(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false",
            "--controllers=statefulset,serviceaccount,disruption",
        )

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers, method=method)
        with self._opener.open(request, timeout=30) as reply:
            return json.load(reply)

    def _write_credentials(self):
        certificate(self.folder, "api", "IP:127.0.0.1")
        authority = str(self.folder / "api.crt")
        self._opener = opener(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authority)))
        (self.folder / "tokens.csv").write_text(f"{self._token},test,test,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self._url, "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    def _run(self, name, *flags):
        with (self.folder / f"{name}.log").open("w") as log:
            command = [tool(name), *" ".join(flags).split()]
            process = subprocess.Popen(command, cwd=self.folder, env={}, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self.call("GET", "/api/v1/namespaces/default")


class Container(contextlib.AbstractContextManager):
    """Does the kubelet's part. The pod's volume is the folder, and its ports are free ones on loopback."""

    def __init__(self, cluster, pod, folder):
        self._pod, self._folder, [self.spec] = pod, folder, pod["spec"]["containers"]
        for volume in pod["spec"].get("volumes", []):
            for source in volume["projected"]["sources"]:
                self._project(cluster, source)
        self._ports = dict(zip((port["containerPort"] for port in self.spec["ports"]), free_ports(2), strict=True))
        self.process = subprocess.Popen([BIN / "attnd", *map(self._localise, self.spec["args"])])

    def port(self, name):
        [number] = (port["containerPort"] for port in self.spec["ports"] if port["name"] == name)
        return self._ports[number]

    def passes(self, probe, timeout=None):
        probe = self.spec[probe]
        url = (
            f"{probe['httpGet']['scheme']}://127.0.0.1:{self.port(probe['httpGet']['port'])}{probe['httpGet']['path']}"
        )
        with contextlib.suppress(OSError), opener().open(url, timeout=timeout or probe["timeoutSeconds"]) as reply:
            return reply.status == 200
        return False

    def attnctl(self, *arguments, without=()):
        """As under `kubectl exec`, except that the pod's DNS name is checked in the certificate, and not looked up."""
        variables = {}
        for variable in self.spec["env"]:
            value = variable.get("value") or self._field(variable["valueFrom"])
            variables[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], value)
        host, port = variables.pop("ATTND_ADDRESS").split(":")
        variables = {name: self._localise(value) for name, value in variables.items() if name not in without}
        flags = ["--address", f"127.0.0.1:{self._ports[int(port)]}"]
        flags += ["--tls-server-name", host] if "ATTND_TLS_CA" in variables else []
        command = [BIN / "attnctl", *arguments, "--json", *flags]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _field(self, source):
        field, key = re.fullmatch(r"metadata\.(\w+)(?:\['(.+)'\])?", source["fieldRef"]["fieldPath"]).groups()
        return self._pod["metadata"][field][key] if key else self._pod["metadata"][field]

    def _project(self, cluster, source):
        for item in source.get("downwardAPI", {}).get("items", []):
            (self._folder / item["path"]).write_text(self._field(item))
        if secret := source.get("secret"):
            namespace = self._pod["metadata"]["namespace"]
            data = cluster.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{secret['name']}")["data"]
            for item in secret["items"]:
                (self._folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))

    def _localise(self, text):
        for mount in self.spec.get("volumeMounts", []):
            text = text.replace(mount["mountPath"], str(self._folder))
        return re.sub(r"(?:0\.0\.0\.0|\[::\]):(\d+)", lambda port: f"127.0.0.1:{self._ports[int(port[1])]}", text)
