"""With `compute.target: tpu`, a Cloud TPU slice is created for the run, and deleted after it."""

from tasks.dispatch.findings import Finding
from tasks.dispatch.launch.connection import Host
from tasks.dispatch.targets.bucket_checks import examine_bucket
from tasks.dispatch.targets.remote import RemoteTarget
from tpu_engine.protocol.events import OnEvent
from tpu_engine.recipe.compute import Tpu


class CloudTpuTarget(RemoteTarget):
    """This target is a run's own slice. The Cloud TPU client is slow to import, so it comes late."""

    is_replaceable = True
    boot_seconds = 300

    @property
    def tpu(self) -> Tpu:
        assert self.compute.tpu
        return self.compute.tpu

    def examine(self, store_root: str | None) -> list[Finding]:
        from tasks.dispatch.targets.cloud_tpu.checks import examine_project

        findings = examine_project(self.compute, self.slice_name, is_for_run=True)
        return findings + examine_bucket(store_root, self.tpu.zone)

    def find(self) -> list[Host]:
        from tasks.dispatch.targets.cloud_tpu import provisioning

        return provisioning.ready_hosts(self.tpu, self.compute.ssh, self.slice_name)

    def acquire(self, on_event: OnEvent) -> list[Host]:
        from tasks.dispatch.targets.cloud_tpu import api, provisioning
        from tasks.dispatch.targets.cloud_tpu.queue import SliceQueue

        queue = SliceQueue(self.compute, self.slice_name, self.lease_uri, on_event, self.is_resuming)
        try:
            node = queue.obtain(self.queue_seconds())
        except api.NoCapacity:
            self.time_limit.check()
            raise
        return provisioning.hosts(node, self.tpu, self.compute.ssh)

    def release(self, patience: float) -> None:
        from tasks.dispatch.targets.cloud_tpu import provisioning

        try:
            if patience:  # Otherwise deleting the slice stops the job soon enough.
                self.stop_job(patience)
        finally:  # Ctrl-C cuts the save short, and must not leave the slice.
            provisioning.delete(self.tpu, self.slice_name)
