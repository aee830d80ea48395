"""This program does for a pod what ssh does for a VM: `python pod_exec.py NAMESPACE POD CONTAINER COMMAND`.

It passes on the three streams and the exit code, and exits with 255 if the connection fails. It is started several
times for each host and stage, so it imports neither podtune nor the Kubernetes client, and its caller signs in for it.
"""

import json
import os
import select
import socket
import ssl
import sys
from typing import Any, TypedDict
from urllib.parse import urlencode

import websocket

VARIABLE = "PODTUNE_CLUSTER"  # It holds a `Cluster`, as JSON.
CONNECTION_FAILED = 255
TIMEOUT_SECONDS = 60
# In this protocol, each message begins with the number of its channel. The earlier ones cannot end stdin.
PROTOCOL = "v5.channel.k8s.io"
STDIN, STDOUT, STDERR, STATUS, CLOSE = b"\0", b"\1", b"\2", b"\3", b"\xff"


class Cluster(TypedDict):
    """This says where an API server is, and how to sign in to it."""

    url: str
    authorization: str | None  # This is the value of the HTTP header.
    tls: dict[str, Any]  # These are websocket-client's `sslopt`.


def execute(cluster: Cluster, namespace: str, pod: str, container: str, command: str) -> int:
    query = {"container": container, "command": ["sh", "-c", command], "stdin": 1, "stdout": 1, "stderr": 1}
    path = f"/api/v1/namespaces/{namespace}/pods/{pod}/exec?{urlencode(query, doseq=True)}"
    headers = {"Sec-WebSocket-Protocol": f"{PROTOCOL},v4.channel.k8s.io"}  # An old cluster answers, and can be named.
    if cluster["authorization"]:
        headers["Authorization"] = cluster["authorization"]
    url = cluster["url"].replace("http", "ws", 1) + path
    session = websocket.create_connection(url, TIMEOUT_SECONDS, header=headers, sslopt=cluster["tls"])
    if (session.getheaders() or {}).get("sec-websocket-protocol") != PROTOCOL:
        raise ConnectionError(f"the cluster does not speak {PROTOCOL}")
    return _exit_code(_relay(session))


def _relay(session: websocket.WebSocket) -> bytes:
    """Copy the three streams until the command ends, and return the cluster's report of that."""
    connection = session.sock
    assert connection
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":  # Otherwise a dead link is noticed only after about 15 minutes.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * TIMEOUT_SECONDS)
    outputs = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
    inputs = [sys.stdin.fileno()]
    while True:
        is_buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()  # select cannot see those bytes.
        if is_buffered or connection in select.select([connection, *inputs], [], [])[0]:
            kind, message = session.recv_data(control_frame=True)
            if kind == websocket.ABNF.OPCODE_CLOSE:
                raise ConnectionError("the connection was closed")
            channel, content = message[:1], message[1:]
            if kind != websocket.ABNF.OPCODE_BINARY or not content:
                continue
            if channel == STATUS:
                return content
            if channel in outputs:
                outputs[channel].write(content)
                outputs[channel].flush()
        elif chunk := os.read(sys.stdin.fileno(), 2**15):
            session.send_binary(STDIN + chunk)
        else:
            session.send_binary(CLOSE + STDIN)
            inputs = []


def _exit_code(report: bytes) -> int:
    status = json.loads(report)
    if status["status"] == "Success":
        return 0
    if status.get("reason") != "NonZeroExitCode":
        raise ConnectionError(status.get("message"))
    return int(status["details"]["causes"][0]["message"])


if __name__ == "__main__":
    try:
        sys.exit(execute(json.loads(os.environ[VARIABLE]), *sys.argv[1:]))
    except Exception as error:
        print(error, file=sys.stderr)
        sys.exit(CONNECTION_FAILED)
