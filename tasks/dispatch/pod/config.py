"""`podtune pod configure` saves a `compute` section here, for commands and recipes that name no hosts."""

import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tpu_engine.errors import BadInput
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.problems import explain
from tpu_engine.recipe.reader import with_value
from tpu_engine.recipe.strict_yaml import parse_yaml
from tpu_engine.storage import store


def pod_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "podtune" / "pod.yaml"


def applied_to(compute: Compute) -> Compute:
    """Return the saved section, overridden by whatever in `compute` differs from the defaults."""
    if not pod_file().exists():
        raise BadInput("no hosts: give compute.hosts or compute.tpu in the recipe, or run `podtune pod configure`")
    saved = parse_yaml(pod_file().read_bytes(), str(pod_file()))
    try:
        return Compute.model_validate({**saved, **compute.model_dump(exclude_defaults=True)})
    except ValidationError as error:
        raise BadInput(f"{pod_file()}: " + "\n".join(map(explain, error.errors()))) from None
    except TypeError as error:
        raise BadInput(f"{pod_file()}: {error}") from None


def configure(changes: dict[str, Any]) -> dict[str, Any]:
    """Apply dotted `changes` to the saved pod. Naming hosts forgets the TPU, and the other way round."""
    path = pod_file()
    saved = parse_yaml(path.read_bytes(), str(path)) if path.exists() else {}
    if not changes:
        return saved
    has_hosts = "hosts" in changes or "hosts" in saved
    slice_keys = {key for key in changes if key.startswith("tpu.")}
    if has_hosts:
        slice_keys.discard("tpu.type")  # Listed hosts may have a type.
    if slice_keys:
        saved.pop("hosts", None)
        saved.setdefault("tpu", {}).setdefault("name", "podtune-pod")
    elif "hosts" in changes:
        saved.pop("tpu", None)
        saved.get("ssh", {}).pop("via", None)
    for key, value in changes.items():
        saved = with_value(saved, key, value)
    try:
        compute = Compute.model_validate({**saved, "target": "ssh"})
    except ValidationError as error:
        raise BadInput("\n".join(map(explain, error.errors()))) from None
    if not (compute.hosts or compute.tpu):
        raise BadInput("give --hosts, or --project and --zone")
    saved = compute.model_dump(mode="json", exclude_defaults=True)
    store.write_bytes(str(path), yaml.safe_dump(saved, sort_keys=False).encode())
    return saved
