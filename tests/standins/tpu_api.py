"""The Cloud TPU API on loopback, for the real client. Requests and answers go through the API's own message types."""

import itertools
import json
import re
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import pytest

TPU = {"project": "p", "zone": ["zone-a", "zone-b"], "type": "v5e-16"}
ZONE = r"projects/[^/]+/locations/[^/]+"
ROUTES = {
    "CreateQueuedResource": ("POST", rf"/v2/({ZONE})/queuedResources"),
    "ListQueuedResources": ("GET", rf"/v2/({ZONE})/queuedResources"),
    "GetQueuedResource": ("GET", rf"/v2/({ZONE}/queuedResources/[^/]+)"),
    "DeleteQueuedResource": ("DELETE", rf"/v2/({ZONE}/queuedResources/[^/]+)"),
    "GetNode": ("GET", rf"/v2/({ZONE}/nodes/[^/]+)"),
    "ListLocations": ("GET", r"/v2/(projects/[^/]+)/locations"),
}
NEXT = {"WAITING_FOR_RESOURCES": "PROVISIONING", "PROVISIONING": "ACTIVE"}
DELETABLE = ("ACCEPTED", "FAILED", "SUSPENDED")  # Without `force`.
# The quota and capacity texts are the service's own, from public bug reports.
QUOTA = "Quota limit 'TPUV6EPreemptiblePerProjectPerRegionForTPUAPI' has been exceeded. Limit: 0 in region us-east5."
CAPACITY = "There is no more capacity in the zone"
PASSING = {429: "Quota exceeded: Maximum number of requests per minute", 503: "The service is currently unavailable."}
REFUSALS = {
    "no quota": (429, QUOTA),
    "denied": (403, "Permission 'tpu.nodes.create' denied"),
    "disabled": (403, "Cloud TPU API has not been used in project 1 before or it is disabled."),
}


class Refusal(Exception):
    """Its arguments are an HTTP status and a message."""


class TpuApi(ThreadingHTTPServer):
    """A request moves on by one state each time it is read.

    `zones` says how a zone behaves: `open`, `full` (requests wait), `slow` (they stay in PROVISIONING), `fails`,
    `no quota later` (the create operation fails), or a key of `REFUSALS`.
    """

    def __init__(self):
        from google.cloud import tpu_v2

        super().__init__(("127.0.0.1", 0), _Handler)
        self.types, self.turn, self.numbers = tpu_v2, threading.RLock(), itertools.count(1001)
        self.zones = {"zone-a": "open", "zone-b": "open"}
        self.resources, self.nodes, self.created = {}, {}, []
        self.errors = deque()  # HTTP statuses with which to refuse the next requests.
        self.lose_next_answer = False
        self.hosts, self.host_count = [], 2

    def CreateQueuedResource(self, parent, query, body):
        resource = self.types.QueuedResource.from_json(body)  # An unknown field is an error.
        resource.name = f"{parent}/queuedResources/{query['queuedResourceId'][0]}"
        (spec,) = resource.tpu.node_spec
        mood, operation = (
            self.zones.get(parent.split("/")[-1], "denied"),
            {"name": f"{parent}/operations/1", "done": True},
        )
        if mood in REFUSALS:
            raise Refusal(*REFUSALS[mood])
        if spec.parent != parent or not spec.node.runtime_version or spec.node.accelerator_type.startswith("v5e-"):
            raise Refusal(400, "Invalid node spec")
        if resource.name in self.resources:
            raise Refusal(409, "Already exists")
        if mood == "no quota later":
            return {**operation, "error": {"code": 8, "message": QUOTA}}
        resource.state.state = "WAITING_FOR_RESOURCES"
        self.resources[resource.name] = resource
        self.created.append(resource)
        if self.lose_next_answer:
            self.lose_next_answer = False
            raise Refusal(503, PASSING[503])
        kind = "type.googleapis.com/google.cloud.tpu.v2.QueuedResource"
        return {**operation, "response": {"@type": kind, **_plain(resource)}}

    def GetQueuedResource(self, name, query, body):
        resource = _found(self.resources, name)
        answer, state, mood = _plain(resource), resource.state.state.name, self.zones[name.split("/")[3]]
        if state == "DELETING":
            del self.resources[name]
        elif mood == "fails":
            resource.state = {"state": "FAILED", "failed_data": {"error": {"code": 8, "message": CAPACITY}}}
        elif state in NEXT and (mood, state) not in (("full", "WAITING_FOR_RESOURCES"), ("slow", "PROVISIONING")):
            resource.state.state = NEXT[state]
            if NEXT[state] == "ACTIVE":
                (spec,) = resource.tpu.node_spec
                self.add_node(f"{spec.parent}/nodes/{spec.node_id}", spec.node)
        return answer

    def DeleteQueuedResource(self, name, query, body):
        resource = _found(self.resources, name)
        state = resource.state.state.name
        if state == "PROVISIONING" or (state not in DELETABLE and query.get("force") != ["true"]):
            raise Refusal(400, f"DeleteQueuedResource is not supported when state is {state}")
        resource.state.state = "DELETING"
        self._remove_node(name)
        return {"name": f"{name.split('/queuedResources')[0]}/operations/2"}

    def ListQueuedResources(self, parent, query, body):
        return {"queuedResources": [_plain(r) for name, r in self.resources.items() if name.startswith(f"{parent}/")]}

    def GetNode(self, name, query, body):
        return _plain(_found(self.nodes, name))

    def ListLocations(self, project, query, body):
        """One zone a page."""
        zones, page = list(self.zones), int(query.get("pageToken", ["0"])[0])
        location = {"name": f"{project}/locations/{zones[page]}", "locationId": zones[page]}
        return {"locations": [location], "nextPageToken": str(page + 1) if page + 1 < len(zones) else ""}

    def add_node(self, name, node=None):
        node = self.types.Node(node, name=name, id=next(self.numbers), state="READY")
        for host in self.hosts[: self.host_count]:
            node.network_endpoints.append({"ip_address": host.address, "access_config": {"external_ip": host.address}})
            if "ssh-keys" in node.metadata:
                host.admit(node.metadata["ssh-keys"].partition(":")[2])
        self.nodes[name] = node

    def preempt(self):
        """Take every active slice away, as the service does with spot capacity."""
        with self.turn:
            for name, resource in self.resources.items():
                if resource.state.state.name == "ACTIVE":
                    resource.state = {"state": "SUSPENDED", "state_initiator": "SERVICE"}
                    self._remove_node(name)

    def _remove_node(self, resource_name):
        if self.nodes.pop(resource_name.replace("/queuedResources/", "/nodes/"), None):
            for host in self.hosts:
                host.power_off()

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


def _plain(message):
    return json.loads(type(message).to_json(message))


def _found(things, name):
    if name not in things:
        raise Refusal(404, f"Resource '{name}' was not found")
    return things[name]


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, url = self.server, urlparse(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with api.turn:
                if api.errors:
                    raise Refusal(api.errors[0], PASSING[api.errors.popleft()])
                status, answer = 200, self.route(api, url, body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"code": refusal.args[0], "message": refusal.args[1]}}
        except Exception as error:
            status, answer = 400, {"error": {"code": 400, "message": repr(error)}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def route(self, api, url, body):
        for name, (method, pattern) in ROUTES.items():
            if method == self.command and (match := re.fullmatch(pattern, url.path)):
                return getattr(api, name)(match[1], parse_qs(url.query), body)
        raise Refusal(400, f"the stand-in has no {self.command} {url.path}")

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        """Quiet."""


@pytest.fixture
def tpu_api(monkeypatch):
    """Set `hosts` to a cluster's to give its slices machines."""
    with TpuApi() as api:
        monkeypatch.setenv("PODTUNE_TPU_EMULATOR_HOST", f"http://127.0.0.1:{api.server_port}")
        threading.Thread(target=api.serve_forever, args=(0.02,), daemon=True).start()
        yield api
        api.shutdown()


@pytest.fixture
def on_tpu(cluster, tpu_api):
    """A recipe's `compute` for a slice whose machines are the cluster's hosts. They admit only its key."""
    tpu_api.hosts = cluster.hosts
    for host in cluster.hosts:
        host.power_off()
    return {"target": "tpu", "tpu": TPU, **cluster.access()}
