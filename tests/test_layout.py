import ast
import functools
import graphlib
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tpu_engine.recipe.schema import METHODS, Recipe

ROOT = Path(__file__).parents[1]
NEVER = {
    "deployments": set(),
    "flows": {"deployments", "jax", "torch"},
    "tasks": {"deployments", "flows", "jax", "torch"},
    "tpu_engine": {"deployments", "flows", "tasks", "prefect", "torch"},
}
# The engine's folders, from the top. Each imports only from those after it.
ENGINE = [
    *("__main__", "worker", "serving", "inference", "planning", "training", "evaluation", "methods"),
    *(
        "generation",
        "weights",
        "models",
        "data",
        "hardware",
        "protocol",
        "storage",
        "recipe",
        "paths",
        "errors",
        "imports",
    ),
]
SOURCE = [path for folder in NEVER for path in (ROOT / folder).rglob("*.py")]


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def modules(path):
    """All that a file imports, inside functions too."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    found = {(path, name.partition(".")[0]) for path in SOURCE for name in modules(path)}
    wrong = {(path, name) for path, name in found if name in NEVER[path.relative_to(ROOT).parts[0]]}
    # The one exception: the reader of .bin checkpoints.
    assert not {
        (path, name) for path, name in wrong if not (name == "torch" and "weights_only=True" in path.read_text())
    }


def test_the_engines_folders_import_downwards():
    upwards = []
    for path in set((ROOT / "tpu_engine").rglob("*.py")) - {ROOT / "tpu_engine/__init__.py"}:
        own = ENGINE.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        used = [name for name in modules(path) if name.startswith("tpu_engine.")]
        upwards += [(path, name) for name in used if ENGINE.index(name.split(".")[1]) < own]
    # The one exception: the recipe has a field for each method's settings, which lie in that method's folder.
    schema = ROOT / "tpu_engine/recipe/schema.py"
    settings = [f"tpu_engine.methods.{name}.settings.{name.title()}" for name in METHODS if name in Recipe.model_fields]
    assert set(upwards) == {(schema, name) for name in settings}


def test_a_method_imports_at_the_top_of_its_files_but_to_load_its_objective():
    hidden = set()
    for path in (ROOT / "tpu_engine/methods").rglob("*.py"):
        tree = ast.parse(path.read_text())
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        hidden |= {(module_name(path), getattr(node, "module", None)) for node in imports if node not in tree.body}
    assert hidden == {(f"tpu_engine.methods.{name}.method", f"tpu_engine.methods.{name}.objective") for name in METHODS}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def modules_in(*folders):
    return ", ".join(module_name(path) for folder in folders for path in sorted((ROOT / folder).glob("*.py")))


def test_no_imports_run_in_a_circle():
    paths = {module_name(path): path for path in SOURCE}
    graph = {}
    for module, path in paths.items():
        imported = {name if name in paths else name.rpartition(".")[0] for name in modules(path)}
        graph[module] = imported & paths.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)  # A circle raises.


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("tpu_engine.recipe", {"jax", "prefect", "transformers"}),
        ("tpu_engine.worker.agent", {"jax", "numpy", "pydantic", "fsspec", "tpu_engine.recipe"}),
        ("flows.cli", {"jax", "prefect", "transformers", "numpy"}),
        ("flows.finetune, flows.stages", {"jax", "transformers", "datasets", "ml_dtypes"}),
        pytest.param(
            modules_in("tpu_engine/models/spec", "tpu_engine/models/families", "tpu_engine/models/layers"),
            {"jax", "prefect", "transformers"},
            id="model descriptions",
        ),
        ("tpu_engine.methods.dpo.settings", {"jax", "prefect", "transformers", "numpy"}),
        (", ".join(f"tpu_engine.methods.{name}.method" for name in METHODS), {"jax", "prefect", "transformers"}),
        (
            "tpu_engine.worker.handlers.train, tpu_engine.worker.handlers.export, tpu_engine.worker.handlers.evaluate",
            {"prefect", "torch", "transformers"},
        ),
    ],
)
def test_an_import_loads_nothing_heavy_and_opens_no_connection(modules, absent):
    program = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("network")
        raise OSError
sys.addaudithook(refuse)
import {modules}
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"network", *absent} & set(loaded.split())


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {
    canonicalize_name(requirement.name): requirement
    for group in (*PROJECT["optional-dependencies"].values(), PROJECT["dependencies"])
    for requirement in map(Requirement, group)
}
# For each library, the one file that goes beyond its documented interface, and the names that it uses to do so.
PRIVATE = {
    "gcsfs": ("tpu_engine/storage/conditional.py", "GenerationMismatchError ifGenerationMatch"),
    "huggingface-hub": (
        "tpu_engine/storage/hub.py",
        "upload_info post_lfs_batch_info http_backoff parse_ratelimit_headers",
    ),
    "jaxlib": ("tpu_engine/planning/programs/compiler.py", "load_pjrt_plugin_dynamically make_c_api_device_topology"),
    "jax": ("tpu_engine/models/kernels/splash.py", "splash_attention_mask_info fwd_mask_info"),
    "lm-eval": ("tpu_engine/evaluation/harness.py", "get_rolling_token_windows make_disjoint_window"),
    "orbax-checkpoint": ("tpu_engine/storage/orbax_internals.py", "_METADATA commit_success.txt async_save"),
    "prefect": (
        "tasks/prefect_internals.py",
        "prefect.exceptions.Abort prefect.exceptions.Pause prefect.exceptions.TerminationSignal",
    ),
    "sacrebleu": ("tpu_engine/evaluation/intervals.py", "_extract_corpus_statistics _compute_score_from_stats"),
    "tensorstore": ("tpu_engine/weights/loading.py", "experimental_collect_matching_metrics"),
    "transformers": ("tpu_engine/models/spec/config.py", "modeling_auto"),
}


@functools.cache
def names_used(path):
    """The names that a file imports, whole and in parts, with its attributes, its keywords and its strings."""
    names = {part for name in modules(path) for part in (name, *name.split("."))}
    for node in nodes(path):
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                names.add(name)
    return names


@pytest.mark.parametrize("library", PRIVATE)
def test_a_librarys_private_names_are_in_one_file_and_under_an_upper_bound(library):
    home, names = PRIVATE[library]
    for name in names.split():
        assert [path for path in SOURCE if name in names_used(path)] == [ROOT / home], name
    versions = DECLARED[library].specifier
    assert any(clause.operator == "<" for clause in versions)
    assert re.search(rf"^{library}==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1] in versions


def test_no_other_name_of_a_library_begins_with_an_underscore():
    allowed = {"_replace", "_asdict", "_fields", "_exit"}  # Python documents these.
    allowed |= {name for _, names in PRIVATE.values() for name in names.split()}
    used = []
    for path in SOURCE:
        used += [(path, part) for name in modules(path) for part in name.split(".")]
        for node in nodes(path):
            match node:
                case ast.FunctionDef(name=name) | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                    allowed.add(name)  # It is one of our own.
                case ast.Attribute(attr=name):
                    used.append((path, name))
    assert not [(path, name) for path, name in used if re.match("_[^_]", name) and name not in allowed]


def test_the_declared_libraries_are_those_that_the_source_imports():
    packages = {name.partition(".")[0] for path in SOURCE for name in modules(path)}
    installed = metadata.packages_distributions()
    imported = set()
    for package in packages - NEVER.keys() - sys.stdlib_module_names:
        providers = set(map(canonicalize_name, installed.get(package, [package])))
        assert providers & DECLARED.keys(), f"{package} is imported, and is not in pyproject.toml"
        imported |= providers
    # transformers imports the first, and does not require it. Of the others, only files are used.
    assert DECLARED.keys() - imported == {"sentencepiece", "jax-cuda13-pjrt", "nvidia-cuda-nvcc"}


def test_a_flows_messages_suit_prefects_form_too():
    """Only the command's own modules may speak of its options and of the terminal."""
    of_the_terminal = re.compile(r"(?<!\w)--(set|vary|by|tpu|gpu|hlo)\b|Ctrl-C|(same|this) command")
    commands = ("flows/cli/", "flows/local_server", "tasks/first_recipe", "tasks/dispatch/pod/", "tpu_engine/serving/")
    found = []
    for path in (path for folder in ("flows", "tasks", "tpu_engine") for path in (ROOT / folder).rglob("*.py")):
        if path.relative_to(ROOT).as_posix().startswith(commands):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        texts = [node for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings]
        found += [f"{path.name}:{node.lineno}" for node in texts if of_the_terminal.search(str(node.value))]
    assert not found
