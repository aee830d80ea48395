"""This module makes the few requests that podtune needs in a Kubernetes namespace, through the official client."""

import contextlib
import copy
import json
import os
import ssl
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
from google.api_core.exceptions import RetryError
from google.api_core.retry import Retry
from kubernetes import client, config
from kubernetes.client import ApiException

from tasks.dispatch.launch.connection import Host
from tasks.dispatch.targets.gke import pod_exec
from tasks.dispatch.targets.gke.manifests import CONTAINER, Manifest
from tasks.dispatch.targets.gke.records import ClusterEvent, JobState, PodState
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Gke

IN_CLUSTER = "in-cluster"
OUTAGE_SECONDS = 600
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
GET_CREDENTIALS = "`gcloud container clusters get-credentials CLUSTER --location LOCATION`"
RBAC_REMEDY = "Bind your account to the Role in deployments/gke/rbac.yaml, in this namespace"
# This is all that podtune does in a namespace: the verbs for each API group and resource.
RIGHTS = {
    ("batch", "jobs"): ("create", "get", "patch", "delete"),
    ("", "services"): ("create",),
    ("", "secrets"): ("create",),
    ("", "pods"): ("list",),
    ("", "pods/exec"): ("get", "create"),
    ("", "events"): ("list",),
}


class NoSuchObject(Exception):
    """The cluster answered 404."""


class ObjectExists(Exception):
    """The cluster answered 409."""


def resolved(settings: Gke) -> Gke:
    """Fill in the context and the namespace, so that a lease still finds its Job after `kubectl config` changes."""
    try:
        contexts, current = config.list_kube_config_contexts(_kubeconfig())
    except config.ConfigException:
        contexts, current = [], None
    name = settings.context or (current["name"] if current else IN_CLUSTER)
    namespaces = {context["name"]: context["context"].get("namespace") or "default" for context in contexts}
    if os.environ.get("KUBERNETES_SERVICE_HOST") and OWN_NAMESPACE.exists():
        namespaces[IN_CLUSTER] = OWN_NAMESPACE.read_text().strip()
    if name not in namespaces:
        lacks = f"no context {name}" if settings.context else "no current context"
        raise BadInput(f"compute.gke.context: {_kubeconfig()} has {lacks}. Run {GET_CREDENTIALS}")
    return settings.model_copy(update={"context": name, "namespace": settings.namespace or namespaces[name]})


class Namespace:
    """This client works in one namespace.

    A request sits out an outage for `patience` seconds, and a refusal gets its remedy.
    """

    def __init__(self, settings: Gke) -> None:
        assert settings.context and settings.namespace
        self.context = settings.context
        self.name = settings.namespace
        self.patience: float = OUTAGE_SECONDS
        try:
            self.api = _connect(self.context)
        except config.ConfigException as error:
            raise BadInput(f"compute.gke.context: {error}. Run {GET_CREDENTIALS}") from None
        self.core = client.CoreV1Api(self.api)
        self.batch = client.BatchV1Api(self.api)

    def with_patience(self, seconds: float) -> "Namespace":
        other = copy.copy(self)
        other.patience = seconds
        return other

    def job(self, name: str) -> JobState | None:
        try:
            found = self._call(self.batch.read_namespaced_job, name, self.name)
        except NoSuchObject:
            return None
        return JobState.of(found)

    def pods(self, labels: dict[str, str]) -> list[PodState]:
        """List the pods that have these labels, in the order of their ranks."""
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        found = self._call(self.core.list_namespaced_pod, self.name, label_selector=selector)
        return sorted(map(PodState.of, found.items), key=lambda pod: pod.rank)

    def events(self) -> list[ClusterEvent]:
        return [ClusterEvent.of(event) for event in self._call(self.core.list_namespaced_event, self.name).items]

    def create(self, manifest: Manifest) -> None:
        """Create the object, unless it is there."""
        methods: dict[str, Callable[..., Any]] = {
            "Job": self.batch.create_namespaced_job,
            "Service": self.core.create_namespaced_service,
            "Secret": self.core.create_namespaced_secret,
        }
        try:
            with contextlib.suppress(ObjectExists):
                self._call(methods[manifest["kind"]], self.name, manifest)
        except NoSuchObject as error:
            raise BadInput(f"compute.gke.namespace: {error}") from None

    def set_deadline(self, name: str, seconds: int) -> None:
        change = [{"op": "replace", "path": "/spec/activeDeadlineSeconds", "value": seconds}]
        with contextlib.suppress(NoSuchObject):
            self._call(self.batch.patch_namespaced_job, name, self.name, change)

    def delete_job(self, name: str) -> None:
        """Ask for a Job's deletion. It stays until all that it owns is gone."""
        with contextlib.suppress(NoSuchObject):
            self._call(self.batch.delete_namespaced_job, name, self.name, propagation_policy="Foreground")

    def missing_rights(self) -> list[str]:
        review = client.AuthorizationV1Api(self.api).create_self_subject_access_review
        missing = []
        for (group, path), verbs in RIGHTS.items():
            resource, _, subresource = path.partition("/")
            for verb in verbs:
                asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
                answer = self._call(review, {"spec": {"resourceAttributes": {"namespace": self.name, **asked}}})
                if not answer.status.allowed:
                    missing.append(f"{verb} {path}")
        return missing

    def host(self, name: str, pod: str) -> Host:
        command = (sys.executable, "-P", pod_exec.__file__, self.name, pod, CONTAINER)
        return Host(name, command, environment=self._exec_environment)

    def _exec_environment(self) -> dict[str, str]:
        """Tell `pod_exec` how to reach the cluster, with this client's present credentials."""
        settings = self.api.configuration
        try:
            token = settings.get_api_key_with_prefix("BearerToken")
        except Exception:  # It cannot be renewed just now. The cluster will refuse, and the caller will try again.
            token = None
        tls = {
            "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
            "check_hostname": settings.verify_ssl,
            "ca_certs": settings.ssl_ca_cert,
            "certfile": settings.cert_file,
            "keyfile": settings.key_file,
            "server_hostname": settings.tls_server_name,
        }
        cluster = pod_exec.Cluster(url=settings.host, authorization=token, tls=tls)
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), settings.proxy) if settings.proxy else {}
        return {pod_exec.VARIABLE: json.dumps(cluster), **proxies}

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        patiently = Retry(predicate=_is_transient, initial=0.5, maximum=10, timeout=self.patience)
        try:
            return patiently(lambda: method(*arguments, **options, _request_timeout=30.0))()
        except RetryError as error:
            cause = _message(error.cause) if isinstance(error.cause, ApiException) else error.cause
            raise PodtuneError(f"the cluster {self.context} has failed for {self.patience:.0f} s: {cause}") from None
        except ApiException as error:
            raise _explained(error) from None


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _connect(context: str) -> client.ApiClient:
    if context != IN_CLUSTER:
        return config.new_client_from_config(_kubeconfig(), context, persist_config=False)
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    return client.ApiClient(configuration)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, ApiException):
        return error.status == 429 or error.status >= 500
    return isinstance(error, urllib3.exceptions.HTTPError)


def _explained(error: ApiException) -> Exception:
    said = _message(error)
    if error.status == 404:
        return NoSuchObject(said)
    if error.status == 409:
        return ObjectExists(said)
    if error.status == 401:
        return BadInput(f"the cluster does not accept your login. Run `gcloud auth login`, and {GET_CREDENTIALS}")
    if error.status == 403 and " cannot " in said:  # Quotas and policies word their refusals otherwise.
        return BadInput(f"{said}\n{RBAC_REMEDY}")
    return BadInput(f"the cluster refuses: {said}")


def _message(error: ApiException) -> str:
    try:
        return json.loads(error.body or "")["message"]
    except (ValueError, KeyError):  # The body is a proxy's page, or there is none.
        return f"{error.status} {error.reason}"
