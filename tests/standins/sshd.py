"""Hosts on loopback: each is a real sshd with an address, a host key and a home folder of its own."""

import contextlib
import getpass
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.offline import SETTINGS
from tests.quick_compiles import compiler_env
from tests.waiting import free_port, is_alive, is_listening, kill_tree, wait_for

# As the reaper of its orphans, sshd keeps every process of its host below it, detached or not.
AS_REAPER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"


def new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class SshHost:
    def __init__(self, name, address, port, folder, env):
        self.name, self.address, self.folder, self.home = name, address, folder, folder / "home"
        self.home.mkdir(parents=True)
        self.public_key = new_key(folder / "host_key")
        compiling = compiler_env(shares_programs=True)
        env = {**SETTINGS, **compiling, "CLOUDSDK_CONFIG": os.devnull, "HOME": str(self.home), **env}
        self.env = env
        assignments = " ".join('"{}={}"'.format(name, value.replace('"', '\\"')) for name, value in env.items())
        (folder / "sshd_config").write_text(
            f"ListenAddress {address}:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/authorized_keys\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"PermitUserRC no\nMaxStartups 100\nKexAlgorithms curve25519-sha256\nSetEnv {assignments}\n"
        )
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert sshd, "these tests need OpenSSH's server: apt-get install openssh-server"
        command = [sshd, "-D", "-f", folder / "sshd_config", "-E", folder / "sshd.log"]
        self.sshd = subprocess.Popen([sys.executable, "-c", AS_REAPER, *command], stdin=subprocess.DEVNULL)
        wait_for(lambda: is_listening(port, address) or self.sshd.poll() is not None)
        assert self.sshd.poll() is None, (folder / "sshd.log").read_text()

    def admit(self, public_key):
        (self.folder / "authorized_keys").write_text(public_key)

    def processes(self, ending=None):
        """All that runs on this host; with `ending`, those with an argument that ends so."""
        found = []
        for process in psutil.Process(self.sshd.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if is_alive(process) and (not ending or any(word.endswith(ending) for word in process.cmdline())):
                    found.append(process)
        return found

    def jobs(self):
        """Without their children, which look like them for a moment after a fork."""
        with contextlib.suppress(psutil.NoSuchProcess):
            found = self.processes("/job.json")
            return [job for job in found if job.parent() not in found]
        return self.jobs()

    def drop_connections(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()

    def power_off(self):
        """Nothing runs, nobody gets in, and the disk is lost."""
        self.admit("")
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.rmtree(self.home)
        self.home.mkdir()


@dataclass
class Cluster:
    hosts: list[SshHost]
    config: Path
    key: Path

    def compute(self, count=2, **changes):
        """A recipe's `compute` for the first `count` hosts, which use this Python instead of installing one."""
        return {"target": "ssh", "hosts": [host.name for host in self.hosts[:count]], **self.access(), **changes}

    def access(self):
        ssh = {"config": str(self.config), "key": str(self.key), "user": getpass.getuser()}
        return {"ssh": ssh, "python": sys.executable, "platform": "cpu"}

    def processes(self, ending=None):
        return [process for host in self.hosts for process in host.processes(ending)]

    def jobs(self):
        return [job for host in self.hosts for job in host.jobs()]


@contextlib.contextmanager
def running_cluster(folder, env, count=2):
    """`env` is every host's environment, or a function from a host's name to its own."""
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Root's sshd wants it, and only its service makes it.
    port, hosts, public_key = free_port(), [], new_key(folder / "key")
    try:
        for index in range(count):
            name = f"host{index}"
            own_env = env(name) if callable(env) else env
            hosts.append(SshHost(name, f"127.0.0.{index + 2}", port, folder / name, own_env))
            hosts[-1].admit(public_key)
        (folder / "known_hosts").write_text("".join(f"[{h.address}]:{port} {h.public_key}" for h in hosts))
        (folder / "ssh_config").write_text(
            "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in hosts)
            + f"Host *\n  Port {port}\n  UserKnownHostsFile {folder}/known_hosts\n  IdentitiesOnly yes\n"
        )
        yield Cluster(hosts, folder / "ssh_config", folder / "key")
    finally:
        for host in hosts:
            kill_tree(host.sshd)


@pytest.fixture
def cluster(tmp_path_factory, gcs_server):
    """Two hosts that can reach the storage emulator, which counts their traffic under "host0" and "host1"."""
    with running_cluster(tmp_path_factory.mktemp("cluster"), gcs_server.env_for) as running:
        yield running
