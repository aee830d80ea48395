"""This handler counts the devices."""

from collections.abc import Sequence
from typing import Any

from tpu_engine.protocol.stages.plan import DeviceCount, DevicesJob


def run(job: DevicesJob, devices: Sequence[Any]) -> DeviceCount:
    return DeviceCount(devices=len(devices))
