"""A real Kubernetes control plane on loopback: etcd, the API server, the scheduler and the Job's controllers."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import yaml

from tests.offline import SETTINGS
from tests.quick_compiles import compiler_env
from tests.standins.kubelet import Kubelet
from tests.waiting import free_port, kill_tree, wait_for

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".kubernetes" / "bin"
RBAC = list(yaml.safe_load_all((ROOT / "deployments/gke/rbac.yaml").read_text()))
ADMIN_TOKEN = "admin-token"
CONTROLLERS = "job,serviceaccount,garbagecollector,ttl-after-finished,resourcequota"
SPOT_V5P_16 = {
    "cloud.google.com/gke-tpu-accelerator": "tpu-v5p-slice",
    "cloud.google.com/gke-tpu-topology": "2x2x2",
    "cloud.google.com/gke-spot": "true",
}


class ControlPlane:
    def __init__(self, folder, servers):
        assert PROGRAMS.exists(), "these tests need Kubernetes: `make test-full` installs it"
        self.folder, self.servers = folder, servers
        self.certificate, self.key = folder / "certificate.pem", folder / "key.pem"
        subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], capture_output=True
        )
        (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
        self.url = f"https://127.0.0.1:{port}"
        self.start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        self.start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.0.0.0/24",
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=self.key,
            service_account_signing_key_file=self.key,
            kubelet_preferred_address_types="InternalIP",
            disable_admission_plugins="TaintNodesByCondition",  # No controller would lift a new node's taint.
        )
        wait_for(self.is_ready, pause=0.3)
        common = {
            "kubeconfig": self.kubeconfig(folder / "admin", ADMIN_TOKEN),
            "secure_port": 0,
            "leader_elect": "false",
        }
        self.start("kube-controller-manager", controllers=CONTROLLERS, **common)
        self.start("kube-scheduler", **common)

    def start(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{program}.log").open("w") as log:
            self.servers.append(subprocess.Popen([PROGRAMS / program, *words], stdout=log, stderr=log))

    def is_ready(self):
        assert all(server.poll() is None for server in self.servers), f"see the logs in {self.folder}"
        with contextlib.suppress(requests.RequestException):
            return self.request("GET", "/readyz")

    def request(self, method, path, body=None):
        """As the administrator."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": f"application/{kind}"}
        answer = requests.request(method, self.url + path, json=body, headers=headers, verify=str(self.certificate))
        if not answer.ok:
            raise requests.HTTPError(answer.text)
        return answer.json() if "json" in answer.headers["Content-Type"] else answer.text

    def kubeconfig(self, path, token, namespace="default"):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        path.write_text(json.dumps(config))
        return path


@dataclass
class Gke:
    """A namespace with the shipped RBAC, and two nodes that make a spot v5p-16."""

    plane: ControlPlane
    kubelet: Kubelet
    namespace: str

    def compute(self, **changes):
        """A recipe's `compute`. The pods use this Python instead of installing the libraries."""
        return {"target": "gke", "tpu": {"type": "v5p-16"}, "python": sys.executable, "platform": "cpu", **changes}

    def path(self, resource):
        group = {"jobs": "apis/batch/v1", "roles": "apis/rbac.authorization.k8s.io/v1"}
        group["rolebindings"] = group["roles"]
        return f"/{group.get(resource.partition('/')[0], 'api/v1')}/namespaces/{self.namespace}/{resource}"

    def create(self, manifest):
        return self.plane.request("POST", self.path(manifest["kind"].lower() + "s"), manifest)

    def list(self, *resources):
        return [item for resource in resources for item in self.plane.request("GET", self.path(resource))["items"]]

    def token(self, account):
        return self.plane.request("POST", self.path(f"serviceaccounts/{account}/token"), {"spec": {}})["status"][
            "token"
        ]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.plane.request("POST", self.path(f"pods/{name}/eviction"), eviction)

    def is_empty(self):
        return not self.list("jobs", "services", "secrets", "pods") and not self.kubelet.processes()


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    servers = []
    try:
        yield ControlPlane(tmp_path_factory.mktemp("kubernetes"), servers)
    finally:
        for server in reversed(servers):
            kill_tree(server)


@pytest.fixture
def gke(control_plane, gcs_server, tmp_path_factory, monkeypatch):
    """This process and its children sign in as the shipped service account, which has the shipped Role alone."""
    folder = tmp_path_factory.mktemp("nodes")
    image = {**SETTINGS, **gcs_server.env_for("pods"), "PATH": os.defpath, "CLOUDSDK_CONFIG": os.devnull}
    namespace = f"test-{uuid.uuid4().hex[:8]}"
    with Kubelet(control_plane, namespace, folder, image | compiler_env()) as kubelet:
        cluster = Gke(control_plane, kubelet, namespace)
        control_plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": cluster.namespace}})
        for manifest in RBAC:
            cluster.create(manifest)
        for number in range(2):
            kubelet.add_node(f"node-{number}", SPOT_V5P_16)
        kubeconfig = control_plane.kubeconfig(folder / "kubeconfig", cluster.token("podtune"), cluster.namespace)
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        yield cluster
        for resource in ("jobs", "pods"):
            control_plane.request("DELETE", cluster.path(resource) + "?gracePeriodSeconds=0")
        control_plane.request("DELETE", "/api/v1/nodes")
