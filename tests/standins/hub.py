"""As much of the Hub's HTTP API as the real client needs to read a model, whole or by ranges, and to publish one."""

import base64
import collections
import hashlib
import json
import math
import os
import re
import select
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

from tests.standins import xet

TOKEN = "hf_standin"
XET_TOKEN = "xet_standin"
BLOCK_BYTES = 2**16
RESET_SECONDS = 0  # A client that has asked too often is told to wait this long, and adds a second.


@dataclass
class HubTraffic:
    """One client's requests, and the bytes of their bodies."""

    requests: int = 0
    resolved: int = 0  # These requests asked for a file's URL. The real Hub allows 5,000 in five minutes.
    uploaded: int = 0
    downloaded: int = 0


class Hub:
    """The Hub on loopback. Use it in a `with` block.

    Clients are told apart by port. `url` is that of the client "orchestrator", and `url_for("hosts")` opens another:
    give it to the hosts as `HF_ENDPOINT` in `compute.env`. `traffic["hosts"]` then counts what they moved.

    As on the real Hub, large files are read from another server, at signed addresses, and uploaded through Xet
    unless the client turns that off.
    """

    def __init__(self):
        self.token, self.role = TOKEN, "write"
        self.scopes = None  # For a fine-grained token: the owners and repositories that it may write to.
        self.read_only = set()  # Repositories that the account may not write to.
        self.repos, self.failing_commits = {}, 0
        self.bytes_per_second = None  # For each connection.
        self.part_bytes = None  # Without Xet, a larger blob is uploaded in parts.
        self.signature = "first"  # An address with another has expired.
        self.is_over_limit = lambda request: False  # Such a request, as "METHOD /path", is answered with 429.
        self.is_full = False  # The account has no storage left.
        self.xorbs = {}
        self.hold = lambda oid: False  # A test that holds an upload back has stopped the client at a known place.
        self.held = set()  # The blobs that are waiting so.
        self.uploads = []  # The SHA-256 of each blob that has arrived whole, as often as it did.
        self.traffic = collections.defaultdict(HubTraffic)
        self.lock, self.ports, self.parts = threading.Lock(), {}, {}
        self.url = self.url_for("orchestrator")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for port in self.ports.values():
            port.shutdown()
            port.server_close()

    def url_for(self, client, server="hub"):
        with self.lock:
            if (client, server) not in self.ports:
                port = self.ports[client, server] = HubPort(self, client)
                threading.Thread(target=port.serve_forever, args=(0.05,), daemon=True).start()
        return self.ports[client, server].url

    def create(self, name, private, files=None):
        """A repository. Its `blobs` are the large files that Git LFS knows, which Xet's join only at their commit."""
        new = {"private": private, "files": files or {}, "commits": [], "tags": {}, "blobs": {}, "in_xet": {}}
        return self.repos.setdefault(name, new)

    def add_model(self, name, folder):
        """A public repository with a folder's files."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return self.create(name, False, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def head(self, name):
        commits = self.repos[name]["commits"]
        first = repr([name, sorted(self.repos[name]["files"])])
        return commits[-1] if commits else hashlib.sha1(first.encode()).hexdigest()


class HubPort(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, hub, client):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.client, self.url = hub, client, f"http://127.0.0.1:{self.server_port}"

    def count(self, what, amount):
        with self.hub.lock:
            traffic = self.hub.traffic[self.client]
            setattr(traffic, what, getattr(traffic, what) + amount)
        if self.hub.bytes_per_second and what in ("uploaded", "downloaded"):
            time.sleep(amount / self.hub.bytes_per_second)

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def respond(self):
        hub = self.server.hub
        self.server.count("requests", 1)
        body = self.receive()
        path = unquote(urlparse(self.path).path)
        if found := re.fullmatch(r"/blobs/([^/]+/[^/]+)/(\w+)(?:/(\d+))?", path):  # A signed URL takes no token.
            self.take_blob(hub.repos[found[1]], found[2], found[3], body)
        elif found := re.fullmatch(r"/signed/(\w+)/([^/]+/[^/]+)/(.+)", path):
            self.send_signed(found[1], found[2], found[3])
        elif found := re.fullmatch(r"/xet/([^/]+/[^/]+)/(.+)", path):
            self.send_json(*self.take_from_xet(hub.repos[found[1]], found[2], body))
        elif self.headers.get("Authorization") != f"Bearer {hub.token}":
            self.send_json(401, {"error": "Invalid token"})
        elif hub.is_over_limit(f"{self.command} {path}"):
            self.send_json(429, {"error": "Too many requests"}, {"RateLimit": f'"api";r=0;t={RESET_SECONDS}'})
        elif found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            self.resolve(found[1], found[2])
        else:
            self.send_json(*self.route(f"{self.command} {path}", body))

    do_HEAD = do_GET = do_POST = do_PUT = do_DELETE = respond

    def receive(self):
        body, size = bytearray(), int(self.headers.get("Content-Length", 0))
        while len(body) < size:
            block = self.rfile.read(min(BLOCK_BYTES, size - len(body)))
            if not block:
                raise ConnectionError
            self.server.count("uploaded", len(block))
            body += block
        return bytes(body)

    def send(self, status, content, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for start in () if self.command == "HEAD" else range(0, len(content), BLOCK_BYTES):
            block = content[start : start + BLOCK_BYTES]
            self.server.count("downloaded", len(block))
            self.wfile.write(block)

    def send_json(self, status, answer, headers=None):
        self.send(status, json.dumps(answer).encode(), {"Content-Type": "application/json", **(headers or {})})

    def resolve(self, name, path):
        hub = self.server.hub
        self.server.count("resolved", 1)
        content = hub.repos.get(name, {"files": {}})["files"].get(path)
        if content is None:
            return self.send_json(404, {"error": "Not found"}, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha256(f"{hub.head(name)}/{path}".encode()).hexdigest()
        headers = {"X-Repo-Commit": hub.head(name), "ETag": f'"{etag}"'}
        if not is_large(path, len(content)) or "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.send_content(content, headers)
        address = f"{hub.url_for(self.server.client, 'storage')}/signed/{hub.signature}/{name}/{path}"
        linked = {"Location": address, "X-Linked-Size": len(content), "X-Linked-ETag": headers["ETag"]}
        return self.send(302, b"", headers | linked)

    def send_signed(self, signature, name, path):
        hub = self.server.hub
        if signature != hub.signature or "Authorization" in self.headers:
            return self.send_json(403, {"error": "The signature has expired, or a token came with it"})
        return self.send_content(hub.repos[name]["files"][path], {})

    def send_content(self, content, headers):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return self.send(200, memoryview(content), headers)
        start, end = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return self.send(206, memoryview(content)[start:end], headers)

    def take_blob(self, repo, oid, part, body):
        hub = self.server.hub
        if part:
            hub.parts[oid, int(part)] = body
            return self.send_json(200, {}, {"ETag": part})
        if self.command == "POST":
            body = b"".join(hub.parts.pop((oid, sent["partNumber"])) for sent in json.loads(body)["parts"])
        if hashlib.sha256(body).hexdigest() != oid:
            return self.send_json(400, {"error": "The content does not have this SHA-256"})
        self.wait_while_held(oid)
        repo["blobs"][oid] = body
        hub.uploads.append(oid)
        return self.send_json(200, {})

    def take_from_xet(self, repo, route, body):
        hub = self.server.hub
        if self.headers.get("Authorization") != f"Bearer {XET_TOKEN}":
            return 401, {}
        if route.startswith("v1/xorbs/"):
            hub.xorbs[route.rpartition("/")[2]] = xet.chunks_of(body)
            return 200, {"was_inserted": True}
        if route != "v1/shards":
            return 404, {}
        for oid, content in xet.files_of(body, hub.xorbs):
            if hashlib.sha256(content).hexdigest() != oid:
                return 400, {"error": "The content does not have this SHA-256"}
            self.wait_while_held(oid)
            repo["in_xet"][oid] = content
            hub.uploads.append(oid)
        return 200, {"result": 1}

    def wait_while_held(self, oid):
        hub = self.server.hub
        try:
            while hub.hold(oid):
                hub.held.add(oid)
                if select.select([self.connection], [], [], 0.05)[0]:  # The client has died.
                    raise ConnectionError
        finally:
            hub.held.discard(oid)

    def route(self, request, body):
        hub = self.server.hub
        if request == "GET /api/whoami-v2":
            token = {"role": hub.role}
            if hub.scopes is not None:
                scoped = [{"entity": {"name": name}, "permissions": ["repo.write"]} for name in hub.scopes]
                token = {"role": "fineGrained", "fineGrained": {"scoped": scoped}}
            orgs = [{"name": "writers", "roleInOrg": "write"}, {"name": "readers", "roleInOrg": "read"}]
            return 200, {"name": "me", "isPro": False, "orgs": orgs, "auth": {"accessToken": token}}
        if request == "POST /api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.create(name, bool(asked.get("private") or asked.get("visibility") == "private"))
            return status, {"url": f"{self.server.url}/{name}"}
        if found := re.fullmatch(r"POST /(.+)\.git/info/lfs/objects/batch", request):
            return 200, {"objects": [self.upload_action(found[1], blob) for blob in json.loads(body)["objects"]]}
        found = re.fullmatch(r"\w+ /api/models/([^/]+/[^/]+)(?:/([\w-]+)/(.*))?", request)
        if not found or found[1] not in hub.repos:
            return 404, {"error": "Not found"}
        repo = hub.repos[found[1]]
        if found[2] == "auth-check":
            return (403, {"error": "Forbidden"}) if found[1] in hub.read_only else (200, {})
        if found[2] == "preupload":
            modes = {
                f["path"]: "lfs" if is_large(f["path"], f["size"]) else "regular" for f in json.loads(body)["files"]
            }
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if found[2] == "xet-write-token":
            if hub.is_full:
                return 403, {"error": "Private repository storage limit reached"}
            storage = f"{hub.url_for(self.server.client, 'storage')}/xet/{found[1]}"
            return 200, {"casUrl": storage, "accessToken": XET_TOKEN, "exp": 2**32}
        if found[2] == "commit":
            return self.commit(found[1], repo, body)
        if found[2] == "tag":
            repo["tags"][json.loads(body)["tag"]] = found[3]
            return 200, {}
        siblings = [{"rfilename": name} for name in repo["files"]]
        facts = {"id": found[1], "private": repo["private"], "usedStorage": repo.get("used", 0)}
        return 200, {**facts, "sha": hub.head(found[1]), "siblings": siblings}

    def upload_action(self, name, blob):
        """Git LFS's answer for one blob, which has no action if the repository has it."""
        hub = self.server.hub
        if blob["oid"] in hub.repos[name]["blobs"]:
            return blob
        upload = {"href": f"{self.server.url}/blobs/{name}/{blob['oid']}"}
        if hub.part_bytes and blob["size"] > hub.part_bytes:
            numbers = range(1, math.ceil(blob["size"] / hub.part_bytes) + 1)
            upload["header"] = {"chunk_size": str(hub.part_bytes), **{n: f"{upload['href']}/{n}" for n in numbers}}
        return {**blob, "actions": {"upload": upload}}

    def commit(self, name, repo, body):
        hub = self.server.hub
        if hub.failing_commits:
            hub.failing_commits -= 1
            return 500, {"error": "Try again"}
        files = dict(repo["files"])
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                if is_large(value["path"], len(files[value["path"]])):
                    return 400, {"error": f"{value['path']} is too large for Git"}
            elif kind == "lfsFile":
                if value["oid"] in repo["in_xet"]:
                    repo["blobs"][value["oid"]] = repo["in_xet"][value["oid"]]
                if value["oid"] not in repo["blobs"]:
                    return 400, {"error": f"{value['path']} names a blob that was not uploaded"}
                files[value["path"]] = repo["blobs"][value["oid"]]
        repo["files"].clear()
        repo["files"].update(files)
        repo["commits"].append(oid := hashlib.sha1(body + bytes(len(repo["commits"]))).hexdigest())
        return 200, {"commitOid": oid, "commitUrl": f"{self.server.url}/{name}/commit/{oid}"}


def is_large(path, size):
    return path.endswith(".safetensors") or size > 10**7


def connect(patch, url):
    """Point this process's client at a Hub. It read its variables when it was imported."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HF_HUB_DISABLE_XET", os.environ.get("HF_HUB_DISABLE_XET", "0") != "0")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """For child processes: the client reads its endpoint when it is imported."""
    with Hub() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_XET": 0}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield server
