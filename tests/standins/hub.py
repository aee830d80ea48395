"""As much of the Hub's HTTP API as the real client needs to publish."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

TOKEN = "hf_standin"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.token, self.role = f"http://127.0.0.1:{self.server_port}", TOKEN, "write"
        self.repos, self.blobs, self.failing_commits = {}, {}, 0

    def create(self, name, private, files=None):
        return self.repos.setdefault(name, {"private": private, "files": files or {}, "commits": [], "tags": {}})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        allowed = path.startswith("/blobs/") or self.headers.get("Authorization") == f"Bearer {self.server.token}"
        status, answer = self.route(f"{self.command} {path}", body) if allowed else (401, {"error": "Invalid token"})
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def route(self, request, body):
        hub = self.server
        if request == "GET /api/whoami-v2":
            return 200, {"name": "me", "auth": {"accessToken": {"role": hub.role}}}
        if request == "POST /api/validate-yaml":
            return 200, {}
        if request == "POST /api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.create(name, bool(asked.get("private") or asked.get("visibility") == "private"))
            return status, {"url": f"{hub.url}/{name}"}
        if request.startswith("PUT /blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if request.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return 200, {
                "objects": [{**o, "actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]
            }
        found = re.fullmatch(r"\w+ /api/models/([^/]+/[^/]+)(?:/(\w+)/(.*))?", request)
        if not found or found[1] not in hub.repos:
            return 404, {"error": "Not found"}
        repo = hub.repos[found[1]]
        if found[2] == "preupload":
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in json.loads(body)["files"]
            }
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if found[2] == "commit":
            return self.commit(found[1], repo, body)
        if found[2] == "tag":
            repo["tags"][json.loads(body)["tag"]] = found[3]
            return 200, {}
        siblings = [{"rfilename": name} for name in repo["files"]]
        return 200, {"id": found[1], "private": repo["private"], "siblings": siblings}

    def commit(self, name, repo, body):
        hub = self.server
        if hub.failing_commits:
            hub.failing_commits -= 1
            return 500, {"error": "Try again"}
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del repo["files"][value["path"]]
            elif kind != "header":
                repo["files"][value["path"]] = (
                    hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        repo["commits"].append(oid := hashlib.sha1(body + bytes(len(repo["commits"]))).hexdigest())
        return 200, {"commitOid": oid, "commitUrl": f"{hub.url}/{name}/commit/{oid}"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """For child processes: the client reads its endpoint when it is imported."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_XET": 1}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield server
        server.shutdown()
