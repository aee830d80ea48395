"""`podtune pod doctor` finds what would stop a run on these hosts, without starting one."""

import uuid
from collections.abc import Iterator

from huggingface_hub import errors, whoami

from tasks.dispatch.findings import Finding
from tasks.dispatch.launch.bootstrap import set_up
from tasks.dispatch.launch.connection import Host, on_all
from tasks.dispatch.launch.libraries import Extras, extras_for, pinned_versions
from tasks.dispatch.launch.tokens import block_name, load_wandb_key, tokens
from tpu_engine.errors import BadInput, HostFailure
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store
from tpu_engine.worker.installed import package_names, unmet_requirements
from tpu_engine.worker.messages import GpuAnswer


def examine(compute: Compute, hosts: list[Host], location: str | None, recipe: Recipe | None) -> list[Finding]:
    """Check this machine's tokens and store, and then every host."""
    findings = [*_tokens(recipe), *_secrets(compute)]
    probe = location and store.join(location, f".doctor-{uuid.uuid4().hex}")
    try:
        if probe:
            store.write_bytes(probe, b"")
    except Exception as error:
        findings.append(Finding("here", "store", False, f"cannot write to {location}: {error}"))
        probe = None
    if not location:
        findings.append(Finding("here", "store", True, "not checked: give --store or --recipe"))
    extras = extras_for(recipe) if recipe else ()
    try:
        for found in on_all(hosts, lambda host: list(_host(host, compute, extras, probe))):
            findings += found
        return findings
    finally:
        if probe:
            store.remove(probe)


def _tokens(recipe: Recipe | None) -> Iterator[Finding]:
    """Check that the tokens are there and work. The findings never show a token."""
    needed = {"HF_TOKEN": bool(recipe and recipe.publish), "WANDB_API_KEY": False}
    try:
        if recipe:
            load_wandb_key(recipe)  # It also finds the key of `wandb login`.
    except BadInput:
        needed["WANDB_API_KEY"] = True
    found = tokens()
    for name, is_needed in needed.items():
        if name not in found:
            yield Finding("here", name, not is_needed, "not set, and the recipe needs it" if is_needed else "not set")
        elif name != "HF_TOKEN":
            yield Finding("here", name, True, "set")
        else:
            try:
                yield Finding("here", name, True, f"signed in as {whoami(found[name])['name']}")
            except errors.HfHubHTTPError as error:
                yield Finding("here", name, False, f"the Hub refuses it ({error.response.status_code})")


def _secrets(compute: Compute) -> Iterator[Finding]:
    """Look for `compute.secrets` in the environment. Only a flow reads Secret blocks, so a missing one is a warning."""
    found = tokens(compute.secrets)
    for name in compute.secrets:
        if name in found:
            yield Finding("here", name, True, "set")
        else:
            yield Finding.warning("here", name, f"not set, so a run needs the Secret block {block_name(name)}")


def _host(host: Host, compute: Compute, extras: Extras, probe: str | None) -> Iterator[Finding]:
    check = "ssh"
    try:
        agent = set_up(host, compute, install=False)
        yield Finding(host.name, check, True, "connected")

        check = "versions"
        ours = pinned_versions(extras)
        theirs = agent.versions(list(ours))
        differ = [
            f"{name} {theirs[name]} (here {version})" for name, version in ours.items() if theirs[name] != version
        ]
        detail = f"{', '.join(differ[:5])}: run `podtune pod setup`" if differ else f"jax {theirs['jax']}, as here"
        yield Finding(host.name, check, not differ, detail)

        if compute.packages:
            check = "packages"
            unmet = unmet_requirements(compute.packages, agent.versions(package_names(compute.packages)))
            yield Finding(host.name, check, not unmet, f"lacks {', '.join(unmet)}" if unmet else "installed")

        check = "tpu"
        tpu = agent.tpu()
        state = agent.status()
        if state.running:
            yield Finding(host.name, check, True, f"busy with {state.job or 'a local run'}; a new run would wait")
        elif tpu.holders:
            yield Finding(host.name, check, False, f"held by {tpu.holders}: `podtune pod kill --all` ends that")
        else:
            is_missing = compute.wanted_platform() == "tpu" and not tpu.chips
            yield Finding(host.name, check, not is_missing, f"{tpu.chips} chip(s), no lock held")

        if compute.wanted_platform() in ("auto", "cuda"):
            check = "gpu"
            gpu = agent.gpu()
            if gpu.gpus or compute.platform == "cuda":
                yield _gpu_finding(host, compute, gpu)

        if probe:
            check = "store"
            problem = agent.check_store(probe).problem
            yield Finding(host.name, check, not problem, problem or "reads and writes")
    except (HostFailure, BadInput) as error:
        yield Finding(host.name, check, False, str(error))


def _gpu_finding(host: Host, compute: Compute, gpu: GpuAnswer) -> Finding:
    if not gpu.gpus:
        return Finding(host.name, "gpu", False, "none, or NVIDIA's driver is not loaded")
    if gpu.has_plugin:
        return Finding(host.name, "gpu", True, f"{gpu.gpus} GPU(s), and JAX's CUDA plugin")
    remedy = "set compute.platform: cuda, and run `podtune pod setup`"
    if compute.python:
        remedy = f"install podtune's cuda extra in {compute.python}"
    return Finding(host.name, "gpu", False, f"{gpu.gpus} GPU(s), which JAX cannot use: {remedy}")
