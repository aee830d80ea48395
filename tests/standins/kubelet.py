"""A node of a real Kubernetes control plane. There is no container runtime, so a pod's command is a local process."""

import base64
import contextlib
import datetime
import json
import os
import select
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import psutil
import requests

MARK = "STANDIN_POD"  # In the environment of every process of a pod, however it has detached itself.
PULL_FAILURES = {
    "absent": ("ErrImagePull", 'failed to resolve reference "absent": absent: not found'),
    "private": ("ImagePullBackOff", 'Back-off pulling image "private": failed to authorize: 403 Forbidden'),
}
SYN_STREAM, SYN_REPLY, PING, FIN = 1, 2, 6, 1  # Of SPDY/3, in which the API server asks a node for `exec`.


class Container:
    def __init__(self, pod, folder, env):
        (self.spec,) = pod["spec"]["containers"]
        self.uid, self.folder, self.told_to_stop = pod["metadata"]["uid"], folder, None
        (folder / "root").mkdir(parents=True)
        self.env = {**env, "HOME": str(folder / "root"), MARK: self.uid}
        mounts = tuple(mount["mountPath"] for mount in self.spec["volumeMounts"])
        for variable in self.spec["env"]:
            value = variable.get("value", "")  # The Job controller adds one that refers to a field.
            self.env[variable["name"]] = f"{folder}{value}" if value.startswith(mounts) else value
        self.main = self.start(self.spec["command"], stdin=subprocess.DEVNULL)

    def start(self, command, **streams):
        return subprocess.Popen(command, env=self.env, cwd=self.folder, start_new_session=True, **streams)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.uid:
                    found.append(process)
        return found

    def remove(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.main.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class Kubelet(ThreadingHTTPServer):
    """It runs the pods of one namespace, on all the nodes that `add_node` registers.

    `env` stands for what every image sets. Of the images, those in `PULL_FAILURES` cannot be pulled, and
    `distroless` has no shell.
    """

    daemon_threads = True

    def __init__(self, control_plane, namespace, folder, env):
        super().__init__(("127.0.0.1", 0), ExecHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(control_plane.certificate, control_plane.key)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.api, self.namespace, self.folder, self.env = control_plane.request, namespace, folder, env
        self.containers, self.execs = {}, []  # By pod name; every exec's command and connection.
        self.stopped = threading.Event()
        self.syncing = threading.Thread(target=self.keep_in_step, daemon=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        self.syncing.start()
        return self

    def __exit__(self, *error):
        self.stopped.set()
        self.syncing.join()
        self.shutdown()
        self.server_close()
        for container in self.containers.values():
            container.remove()

    def add_node(self, name, labels, chips=4):
        capacity = {"google.com/tpu": str(chips), "cpu": "100", "memory": "100Gi", "pods": "10"}
        capacity["ephemeral-storage"] = "43Gi"  # GKE leaves pods about this much of a boot disk of 100 GB.
        status = {
            "capacity": capacity,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
        }
        spec = {"taints": [{"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}]}
        self.api(
            "POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}
        )

    def processes(self):
        return [process for container in list(self.containers.values()) for process in container.processes()]

    def drop_connections(self):
        for _, connection in self.execs:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Below TLS, which other threads are using.

    def keep_in_step(self):
        while not self.stopped.wait(0.3):
            for pod in self.api("GET", f"/api/v1/namespaces/{self.namespace}/pods")["items"]:
                if pod["spec"].get("nodeName"):
                    try:
                        self.sync(pod)
                    except requests.HTTPError as error:  # It has changed meanwhile, or its Secret is yet to come.
                        print("kubelet:", error)

    def sync(self, pod):
        name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        container = self.containers.get(name)
        if container:
            if is_deleted and not container.told_to_stop:
                container.told_to_stop = time.monotonic()
                container.main.terminate()
                self.tell(pod, "Normal", "Killing", "Stopping container worker")
            grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
            if container.told_to_stop and time.monotonic() - container.told_to_stop > grace:
                container.main.kill()
            if container.main.poll() is not None:
                self.containers.pop(name).remove()
                self.report(pod, "Failed", {"terminated": {"exitCode": container.main.returncode, "reason": "Error"}})
        elif is_deleted and pod["status"]["phase"] != "Failed":
            self.report(pod, "Failed", {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}})
        elif is_deleted:
            self.api("DELETE", path_of(pod) + "?gracePeriodSeconds=0")
        elif pod["status"]["phase"] == "Pending":
            self.start(pod)

    def start(self, pod):
        (spec,), name = pod["spec"]["containers"], pod["metadata"]["name"]
        if spec["image"] in PULL_FAILURES:
            reason, message = PULL_FAILURES[spec["image"]]
            return self.report(pod, "Pending", {"waiting": {"reason": reason, "message": message}})
        if spec["image"] == "distroless":
            ending = {"exitCode": 128, "reason": "StartError", "message": 'exec: "sh": executable file not found'}
            return self.report(pod, "Failed", {"terminated": ending})
        env = dict(self.env)
        for source in spec["envFrom"]:
            path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/secrets/{source['secretRef']['name']}"
            env |= {
                key: base64.b64decode(value).decode() for key, value in self.api("GET", path).get("data", {}).items()
            }
        self.containers[name] = Container(pod, self.folder / name, env)
        self.tell(pod, "Normal", "Started", "Started container worker")
        return self.report(pod, "Running", {"running": {}})

    def report(self, pod, phase, state):
        (spec,) = pod["spec"]["containers"]
        container = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0, "state": state}
        status = {"phase": phase, "containerStatuses": [container | {"ready": phase == "Running"}]}
        if phase == "Running":
            rank = int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
            status["podIP"] = f"127.0.0.{rank + 2}"
        self.api("PATCH", path_of(pod) + "/status", {"status": status})

    def tell(self, pod, kind, reason, message):
        facts = pod["metadata"]
        subject = {"kind": "Pod", "name": facts["name"], "namespace": facts["namespace"], "uid": facts["uid"]}
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {"involvedObject": subject, "type": kind, "reason": reason, "message": message, "lastTimestamp": now}
        path = f"/api/v1/namespaces/{facts['namespace']}/events"
        self.api("POST", path, {"metadata": {"generateName": facts["name"]}, **event})

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


def path_of(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


class ExecHandler(BaseHTTPRequestHandler):
    """The client opens four streams in a fixed order, so their headers need not be read."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        url = urlparse(self.path)
        container = self.server.containers.get(url.path.split("/")[3])  # /exec/NAMESPACE/POD/CONTAINER
        if not container:
            return self.send_error(404)
        self.send_response(101)
        for header in ("Connection: Upgrade", "Upgrade: SPDY/3.1", "X-Stream-Protocol-Version: v4.channel.k8s.io"):
            self.send_header(*header.split(": "))
        self.end_headers()
        self.close_connection, self.turn, self.headers_out = True, threading.Lock(), zlib.compressobj()
        frames = self.data_frames()
        status, _, stdout, stderr = (next(frames)[0] for _ in range(4))
        command = parse_qs(url.query)["command"]
        self.server.execs.append((command, self.connection))
        process = container.start(command, bufsize=0, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE))
        threading.Thread(target=self.send_output, args=(process, status, stdout, stderr), daemon=True).start()
        with process.stdin:
            for _, flags, data in frames:
                with contextlib.suppress(OSError, ValueError):
                    os.write(process.stdin.fileno(), data)
                if flags & FIN:
                    process.stdin.close()

    do_GET = do_POST

    def data_frames(self):
        """Each as its stream, flags and bytes. A stream's opening counts as an empty frame."""
        streams = []
        while len(head := self.receive(8)) == 8:
            word, size = struct.unpack(">II", head)
            flags, body = size >> 24, self.receive(size & 0xFFFFFF)
            if word >> 31 and word & 0xFFFF == SYN_STREAM:
                streams.append(int.from_bytes(body[:4]))
                no_headers = self.headers_out.compress(bytes(4)) + self.headers_out.flush(zlib.Z_SYNC_FLUSH)
                self.send_frame(0x80030000 | SYN_REPLY, body[:4] + no_headers)
                yield streams[-1], 0, b""
            elif word >> 31 and word & 0xFFFF == PING:
                self.send_frame(word, body)
            elif word in streams[1:2]:  # Only stdin brings any.
                yield word, flags, body

    def receive(self, size):
        """Up to the connection's end. OpenSSL does not let one thread read a connection while another writes it."""
        data = b""
        while len(data) < size:
            with self.turn:
                is_waiting = self.connection.pending()
            if not is_waiting:
                poll = select.poll()
                poll.register(self.connection, select.POLLIN)
                poll.poll()
            with self.turn:
                if not (more := self.connection.recv(size - len(data))):
                    break
            data += more
        return data

    def send_frame(self, word, body, flags=0):
        with self.turn, contextlib.suppress(OSError, ValueError):
            self.wfile.write(struct.pack(">II", word, flags << 24 | len(body)) + body)

    def send_output(self, process, status, stdout, stderr):
        def copy(pipe, stream):
            with pipe:
                while chunk := pipe.read(2**15):
                    self.send_frame(stream, chunk)
            self.send_frame(stream, b"", FIN)

        errors = threading.Thread(target=copy, args=(process.stderr, stderr), daemon=True)
        errors.start()
        copy(process.stdout, stdout)
        errors.join()
        report = {"status": "Success"}
        if code := process.wait():
            cause = {"reason": "ExitCode", "message": str(code if code > 0 else 128 - code)}
            report = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": [cause]}}
        self.send_frame(status, json.dumps(report).encode())
        self.send_frame(status, b"", FIN)

    def log_message(self, *arguments):
        """Quiet."""
