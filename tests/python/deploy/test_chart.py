"""deploy/helm/attnd: under Helm, in a real control plane, and with the real daemon as its container."""

import contextlib
import itertools
import json
import re
import socket
import subprocess
import time
import urllib.error

import pytest
from kubernetes_support import Cluster, Container, certificate, eventually, helm
from support import BIN, ROOT, freeze

CHART = ROOT / "deploy/helm/attnd"
PROBES = ["startupProbe", "readinessProbe", "livenessProbe"]
IMAGE = {"image": {"repository": "attnd"}}
OPEN = IMAGE | {"allowUnauthenticated": True}
TOKEN = IMAGE | {"token": {"secretName": "token"}}
TLS = TOKEN | {"tls": {"secretName": "tls"}}
MUTUAL_TLS = IMAGE | {"tls": {"secretName": "tls", "clientCaSecretName": "tls"}}
SMALL = {"backend": "cpu", "flags": {"pages": 1024}}
DAEMONS = {"labelSelector": {"matchLabels": {"app.kubernetes.io/name": "attnd"}}}
EVERYTHING = (TOKEN | MUTUAL_TLS) | {
    "replicas": 3,
    "image": {"repository": "team/attnd", "tag": "7", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "pull"}],
    "gpuResource": "nvidia.com/h100",
    "modelConfig": json.dumps({"num_hidden_layers": 3, "num_key_value_heads": 8, "head_dim": 64}, indent=2),
    "flags": {
        "kv-heads": 4,
        "cache-size": "8MiB",
        "max-context": 2000000,
        "batch-invariant": True,
        "look-ahead": False,
    },
    "drainSeconds": 60,
    "port": 7000,
    "metrics": {"port": 7001, "scrapeAnnotations": False},
    "updateStrategy": "RollingUpdate",
    "disruptionBudget": {"maxUnavailable": 0},
    "resources": {"limits": {"memory": "8Gi"}},
    "podAnnotations": {"note": "a: b"},
    "podLabels": {"team": "serving", "app.kubernetes.io/name": "not-the-selector's"},
    "affinity": {
        "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [DAEMONS | {"topologyKey": "rack"}]}
    },
    "nodeSelector": {"gpu": "h100"},
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "topologySpreadConstraints": [
        DAEMONS | {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ],
}
NAMESPACES = (f"test-{i}" for i in itertools.count())


class Release:
    """The release "attnd", with its secrets, in a new namespace that admits only `restricted` pods."""

    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, next(NAMESPACES)
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        tls = certificate(cluster.folder, self.namespace, f"DNS:*.attnd.{self.namespace}.svc")
        for name, data in {"token": {"token": "s3cr3t"}, "tls": tls}.items():
            self.call("POST", "secrets", {"metadata": {"name": name}, "stringData": data})
        # Until the namespace has its account, pods are refused, and tried again ever more slowly.
        eventually(lambda: self.call("GET", "serviceaccounts")["items"])

    def call(self, method, path, body=None, api="api/v1"):
        return self.cluster.call(method, f"/{api}/namespaces/{self.namespace}/{path}", body)

    def install(self, values):
        """Or upgrades. Gives Helm's notes."""
        arguments = ["upgrade", "--install", "attnd", CHART, "--namespace", self.namespace]
        done = helm(self.cluster.folder, *arguments, values=values)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def pods(self, count=1, where=lambda pod: True):
        def listed():
            pods = list(filter(where, self.call("GET", "pods")["items"]))
            return len(pods) == count and pods

        return eventually(listed)

    def make_ready(self, pod):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})

    def can_evict(self, name):
        try:
            self.call("POST", f"pods/{name}/eviction", {"metadata": {"name": name}})
        except urllib.error.HTTPError as error:
            assert "disruption budget" in error.read().decode()
            return False
        return True


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
        cluster.call(
            "POST", "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "serving"}, "value": 1}
        )
        yield cluster


@pytest.fixture
def release(cluster):
    return Release(cluster)


@pytest.fixture
def start(release, tmp_path):
    """Installs the chart, and runs its first pod's container until the startup probe passes."""
    with contextlib.ExitStack() as stack:

        def start(values):
            release.install(values)
            pod = release.pods(values.get("replicas", 1))[0]
            container = stack.enter_context(Container(release.cluster, pod, tmp_path))
            eventually(lambda: container.passes("startupProbe"))
            return container

        yield start


def report(attnctl):
    return json.loads(attnctl.communicate(timeout=60)[0])


def attnd_says(flag):
    return subprocess.run([BIN / "attnd", flag], capture_output=True, text=True, check=True).stdout


def test_the_chart_has_the_daemons_version_and_flags():
    versions = re.findall(r"^(?:version|appVersion): (.+)", (CHART / "Chart.yaml").read_text(), re.MULTILINE)
    assert versions == [attnd_says("--version").split()[-1]] * 2

    passed_on = json.loads((CHART / "values.schema.json").read_text())["properties"]["flags"]["propertyNames"]["enum"]
    set_by_chart = re.findall(r"^- --([a-z-]+)", (CHART / "templates/_pod.tpl").read_text(), re.MULTILINE)
    not_for_pods = ["version", "lane", "lane-size", "max-lanes", "socket-access"]
    flags = re.findall(r"^  --([a-z-]+)", attnd_says("--help"), re.MULTILINE)
    assert sorted(passed_on + set_by_chart + not_for_pods) == sorted(flags)


@pytest.mark.parametrize("values", [{}, OPEN, EVERYTHING], ids=["defaults", "open", "everything"])
def test_helm_lint(tmp_path, values):
    linted = helm(tmp_path, "lint", "--strict", CHART, values=values)
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"allowUnauthenticated": True}, "set image.repository"),
        (IMAGE, "say who is let in"),
        (IMAGE | {"tls": {"secretName": "tls"}}, "say who is let in"),
        (OPEN | TOKEN, "allowUnauthenticated contradicts"),
        (IMAGE | {"allowUnauthenticated": "false"}, "allowUnauthenticated"),
        (IMAGE | {"tls": {"clientCaSecretName": "tls"}}, "needs tls.secretName"),
        (OPEN | {"tls": {"secret": "tls"}}, "secret"),
        (OPEN | {"replicaCount": 2}, "replicaCount"),
        (OPEN | {"backend": "auto"}, "backend"),
        (OPEN | {"port": 9464}, "must differ"),
        (OPEN | {"port": 443}, "1,?024"),
        (OPEN | {"drainSeconds": "5s"}, "drainSeconds"),
        (OPEN | {"flags": {"kv_heads": 2}}, "kv_heads"),
        (OPEN | {"flags": {"drain-timeout": "1m"}}, "drain-timeout"),
        (OPEN | {"flags": {"layers": 1.5}}, "layers"),
        (OPEN | {"flags": {"pages": 1, "cache-size": "1GiB"}}, "not both"),
        (OPEN | {"modelConfig": "config.json"}, "--set-file"),
        (OPEN | {"modelConfig": "{}", "flags": {"layer": ["window=8"]}}, "not both"),
        (OPEN | {"flags": {"layer": "window=8"}}, "layer"),
        (OPEN | {"cacheFile": {"size": "1GiB"}}, "size"),
    ],
)
def test_a_bad_value_is_named(tmp_path, values, cause):
    rendered = helm(tmp_path, "template", CHART, values=values)
    assert rendered.returncode != 0
    assert re.search(cause, rendered.stderr)


@pytest.mark.parametrize("name", ["a" * 47, "1st", "a.b"])
def test_a_release_that_cannot_name_pods_is_refused(tmp_path, name):
    assert "at most 52 characters" in helm(tmp_path, "template", name, CHART, values=OPEN).stderr


def test_each_pod_has_one_gpu_and_the_address_that_the_notes_give(release):
    notes = release.install(OPEN | {"replicas": 2})
    service = release.call("GET", "services/attnd")
    assert service["spec"]["clusterIP"] == "None"
    for pod in release.pods(2):
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        assert f"{spec['hostname']}.{service['metadata']['name']}.{release.namespace}.svc:50051" in notes.split()
        assert spec["subdomain"] == service["metadata"]["name"]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        assert {"--backend=cuda", "--allow-unauthenticated"} <= set(container["args"])
        assert f"--metrics-listen=[::]:{pod['metadata']['annotations']['prometheus.io/port']}" in container["args"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        user = "USER {runAsUser}:{runAsGroup}\n".format(**spec["securityContext"])
        assert user in (ROOT / "deploy/docker/Dockerfile").read_text()


def test_values_reach_the_pods(release):
    release.install(EVERYTHING)
    pod = release.pods(3)[0]
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    for name in ["affinity", "imagePullSecrets", "nodeSelector", "priorityClassName", "topologySpreadConstraints"]:
        assert spec[name] == EVERYTHING[name]
    assert (spec["runtimeClassName"], spec["tolerations"][0]["key"]) == ("nvidia", "gpu")
    assert pod["metadata"]["labels"]["team"] == "serving"
    assert pod["metadata"]["annotations"] == {"note": "a: b", "attnd/model-config": EVERYTHING["modelConfig"]}
    assert (container["image"], container["imagePullPolicy"]) == ("team/attnd:7", "Always")
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/h100": "1"}
    assert "--drain-timeout=60s" in container["args"]
    assert "--allow-unauthenticated" not in container["args"]
    assert spec["terminationGracePeriodSeconds"] == 70


def test_a_cache_file_has_a_volume_and_the_time_to_use_it(release):
    flags = {"layer": ["window=8,count=2", "head_dim=256"], "host-cache-size": "1GiB"}
    release.install(TOKEN | {"cacheFile": {"size": "4Gi", "seconds": 100}, "flags": flags})
    spec = release.pods()[0]["spec"]
    [container], [claim] = spec["containers"], release.call("GET", "persistentvolumeclaims")["items"]
    wanted = ["--cache-file=/var/lib/attnd/cache", "--layer=window=8,count=2", "--layer=head_dim=256"]
    assert [each for each in container["args"] if each in wanted] == wanted
    assert {"name": "cache", "mountPath": "/var/lib/attnd"} in container["volumeMounts"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}} in spec["volumes"]
    assert claim["spec"]["resources"]["requests"] == {"storage": "4Gi"}
    assert (spec["terminationGracePeriodSeconds"], container["startupProbe"]["failureThreshold"]) == (115, 200)


def test_the_cpu_backend_asks_for_no_gpu(release):
    release.install(OPEN | SMALL)
    assert "limits" not in release.pods()[0]["spec"]["containers"][0]["resources"]


def test_the_pod_monitor_finds_the_pods(cluster, release):
    """The operator's definition is not at hand, so this one takes any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": "podmonitors.monitoring.coreos.com"}
    cluster.call(
        "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": definition}
    )
    eventually(lambda: definition["group"] in str(cluster.call("GET", "/apis")))

    release.install(OPEN | {"metrics": {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}})
    monitor, [pod] = release.call("GET", "podmonitors/attnd", api="apis/monitoring.coreos.com/v1"), release.pods()
    spec, labels = monitor["spec"], pod["metadata"]["labels"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert spec["selector"]["matchLabels"].items() <= labels.items()
    assert f'job="{labels[spec["jobLabel"]]}"' in (ROOT / "deploy/monitoring/alerts.yml").read_text()
    assert spec["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]["port"]


def test_an_upgrade_replaces_no_pod_until_it_is_deleted(release):
    def is_new(pod):
        return "--layers=2" in pod["spec"]["containers"][0]["args"]

    release.install(OPEN | {"replicas": 2})
    for pod in release.pods(2):
        release.make_ready(pod)
    upgraded = OPEN | {"replicas": 2, "flags": {"layers": 2}}
    assert "until you delete it" in release.install(upgraded)
    eventually(
        lambda: release.call("GET", "statefulsets/attnd", api="apis/apps/v1")["status"]["observedGeneration"] > 1
    )
    release.pods(2, where=lambda pod: not is_new(pod))

    release.call("DELETE", "pods/attnd-0")
    release.make_ready(*release.pods(1, where=is_new))
    release.install(upgraded | {"updateStrategy": "RollingUpdate"})
    release.pods(2, where=is_new)


@pytest.mark.parametrize(("values", "evicted"), [({}, 1), ({"disruptionBudget": {"maxUnavailable": 0}}, 0)])
def test_the_budget_limits_evictions(release, values, evicted):
    release.install(OPEN | {"replicas": 3} | values)
    for pod in release.pods(3):
        release.make_ready(pod)
    budget = "poddisruptionbudgets/attnd"
    eventually(lambda: release.call("GET", budget, api="apis/policy/v1")["status"]["currentHealthy"] == 3)
    assert sum(release.can_evict(f"attnd-{i}") for i in range(3)) == evicted


@pytest.mark.parametrize(
    ("values", "needed"),
    [
        (OPEN, []),
        (TOKEN, [["ATTND_TOKEN_FILE"]]),
        (TLS, [["ATTND_TOKEN_FILE"], ["ATTND_TLS_CA"]]),
        (MUTUAL_TLS, [["ATTND_TLS_CERT", "ATTND_TLS_KEY"]]),
        (TOKEN | MUTUAL_TLS, [["ATTND_TOKEN_FILE"], ["ATTND_TLS_CERT", "ATTND_TLS_KEY"]]),
    ],
    ids=["open", "token", "tls", "mutual-tls", "mutual-tls-and-token"],
)
def test_the_container_serves_and_passes_its_probes(start, values, needed):
    container = start(values | SMALL)
    assert report(container.attnctl("smoke"))["ok"]
    for credentials in needed:
        assert report(container.attnctl("smoke", without=credentials))["exit_code"] in (3, 4)
    assert all(map(container.passes, PROBES))

    container.process.terminate()
    assert container.process.wait(timeout=15) == 0
    assert not any(map(container.passes, PROBES))


def test_the_model_and_the_flags_reach_the_daemon(start):
    status = report(start(EVERYTHING | {"backend": "cpu"}).attnctl("status"))
    assert status["cache"].items() >= {"layers": 3, "kv_heads": 4, "head_dim": 64, "bytes": 170 * 49152}.items()
    assert (status["limits"]["context"], status["batch_invariant"]) == (2000000, True)


def test_the_probes_pass_a_busy_daemon_and_fail_a_frozen_one(start):
    container = start(TLS | {"backend": "cpu", "flags": {"cpu-threads": 1, "max-connections": 4, "max-calls": 4}})
    load = container.attnctl("load", "--clients=2", "--context=2048", "--rows=4", "--depth=32", "--seconds=3")
    while load.poll() is None:
        assert container.passes("livenessProbe", timeout=5)
        time.sleep(0.1)
    assert report(load)["steps_per_second"] > 0

    squatters = [socket.create_connection(("127.0.0.1", container.port("grpc"))) for _ in range(4)]
    assert report(container.attnctl("status"))["exit_code"] == 3
    assert all(map(container.passes, PROBES))
    for squatter in squatters:
        squatter.close()

    freeze(container.process)
    assert not container.passes("livenessProbe", timeout=1)
