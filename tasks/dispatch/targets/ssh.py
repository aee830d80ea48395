"""With `compute.target: ssh`, jobs run on hosts that exist already, given as a list or as the name of a TPU."""

from tasks.dispatch.findings import Finding
from tasks.dispatch.launch.connection import Host, ssh_host
from tasks.dispatch.pod import config
from tasks.dispatch.targets.bucket_checks import examine_bucket
from tasks.dispatch.targets.remote import RemoteTarget
from tpu_engine.protocol.events import OnEvent
from tpu_engine.recipe.compute import Compute


class SshTarget(RemoteTarget):
    """podtune neither creates nor deletes these hosts. The Cloud TPU client is slow to import, so it comes late."""

    is_replaceable = False

    @classmethod
    def resolve(cls, compute: Compute) -> Compute:
        return compute if compute.hosts or compute.tpu else config.applied_to(compute)

    def examine(self, store_root: str | None) -> list[Finding]:
        tpu = self.compute.cloud_tpu
        return examine_bucket(store_root, tpu.zone if tpu else [])

    def find(self) -> list[Host]:
        tpu = self.compute.cloud_tpu
        if not tpu:
            return [ssh_host(name, name, self.compute.ssh) for name in self.compute.hosts]
        from tasks.dispatch.targets.cloud_tpu import provisioning

        assert tpu.name
        return provisioning.ready_hosts(tpu, self.compute.ssh, tpu.name)

    def acquire(self, on_event: OnEvent) -> list[Host]:
        tpu = self.compute.cloud_tpu
        if not tpu:
            return self.find()
        from tasks.dispatch.targets.cloud_tpu import provisioning

        assert tpu.name
        return provisioning.hosts(provisioning.require(tpu, tpu.name), tpu, self.compute.ssh)

    def release(self, patience: float) -> None:
        self.stop_job(patience)
