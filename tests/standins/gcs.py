"""Cloud Storage on loopback, for the real gcsfs and tensorstore clients."""

import io
import json
import logging
import re
import select
import threading
import uuid
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pytest

BUCKET = "podtune-test"


class GcsServer(ThreadingHTTPServer):
    """The emulator's handlers, with outages, held writes, and room for the many connections of a checkpoint."""

    request_queue_size = 512

    def __init__(self):
        from gcp_storage_emulator import server
        from gcp_storage_emulator.exceptions import NotFound
        from gcp_storage_emulator.handlers.buckets import create_bucket
        from gcp_storage_emulator.storage import Storage

        storage, turn, emulator = Storage(use_memory_fs=True), threading.Lock(), self
        create_bucket(BUCKET, storage)
        logging.getLogger("gcp_storage_emulator").setLevel("CRITICAL")

        class Handler(server.RequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if "Content-Length" in self.headers:
                    self.rfile = io.BytesIO(body)
                if self.command in ("POST", "PUT") and not self.wait_while_held(body):
                    return
                if status := emulator.refuse(unquote(self.path)):
                    emulator.refused += 1
                    self.send_error(status)
                    return
                with turn:  # The emulator's storage is not thread-safe.
                    if self.fails_precondition(body):
                        self.send_error(412)
                    else:
                        server.Router(self).handle(self.command)

            def wait_while_held(self, body):
                """False if the client died meanwhile. The object's name is in the URL or at the start of the body."""
                write = unquote(self.path) + body[:1000].decode(errors="replace")
                try:
                    while emulator.hold(write):
                        emulator.held[self] = write
                        if select.select([self.connection], [], [], 0.05)[0]:
                            return False
                    return True
                finally:
                    emulator.held.pop(self, None)

            def fails_precondition(self, body):
                expected = parse_qs(urlparse(self.path).query).get("ifGenerationMatch")
                if self.command == "GET" or expected is None:
                    return False
                current = self.current_generation(body)
                is_not_found = self.command == "DELETE" and current == "0"
                return expected != [current] and not is_not_found

            def current_generation(self, body=b""):
                url = urlparse(self.path)
                query = parse_qs(url.query)
                name = query.get("name", [unquote(url.path.partition("/o/")[2])])[0]
                if query.get("uploadType") == ["multipart"]:  # The first part is the object's description.
                    name = json.loads(re.search(rb"^\{.*\}", body, re.MULTILINE)[0])["name"]
                try:
                    return storage.get_file_obj(BUCKET, name)["generation"]
                except NotFound:
                    return "0"

            def end_headers(self):
                """The emulator leaves out the generation, which tensorstore needs to rewrite a manifest."""
                if self.command == "GET" and (generation := self.current_generation()) != "0":
                    self.send_header("x-goog-generation", generation)
                    self.send_header("x-goog-metageneration", "1")
                super().end_headers()

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        super().__init__(("127.0.0.1", 0), lambda *arguments: Handler(storage, *arguments))
        self.refused, self.held = 0, {}
        self.mend()
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"STORAGE_EMULATOR_HOST": url, "TENSORSTORE_GCS_HTTP_URL": url, "TENSORSTORE_GCS_BACKEND": "gcs"}

    def mend(self):
        self.refuse = lambda url: None  # Or an HTTP status.
        self.hold = lambda write: False  # A test that holds a write back has stopped the writer at a known place.

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


@pytest.fixture(scope="session")
def gcs_server():
    """One for the session, because tensorstore reads its address once a process."""
    with GcsServer() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def gcs(gcs_server):
    """An empty gs:// prefix, which this process and its children can reach."""
    yield f"gs://{BUCKET}/{uuid.uuid4().hex[:12]}"
    gcs_server.mend()
