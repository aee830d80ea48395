"""A user's Python file is found with the modules beside it that it imports, and they are run from their text.

A job runs the text that was pinned, never the files, which may have changed since or be on another machine.
"""

import ast
import builtins
import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.decoding import decode
from tpu_engine.storage import store

T = TypeVar("T")
NEVER_NEIGHBOURS = {*sys.stdlib_module_names, "tpu_engine"}
PACKAGE_FILE = "/__init__.py"

ReadSource = Callable[[str], str | None]
"""Such a function gives the text of the file at a path, or None if there is no such file."""
ChooseNodes = Callable[[str, ast.Module], Iterable[ast.AST]]
"""Such a function gives those nodes of the file at a path whose imports count."""


def read_code(functions: list[str], kind: str = "function") -> dict[str, str]:
    """Read the file of each FILE.py:NAME and its neighbours, and return their text by path. Nothing is run."""
    read = functools.cache(_read_source)
    code = {}
    for function in functions:
        path, _, name = function.rpartition(":")
        if read(path) is None:
            raise BadInput(f"{path}:{name}: no such file")
        file = UserFile(path, read)
        nodes = ast.walk(_parse(file.source, path))
        if not any(name in (getattr(node, key, None) for key in ("name", "id", "asname")) for node in nodes):
            raise BadInput(f"{path} has no {kind} {name}")
        code[path] = file.source
        code |= {store.join(file.folder, neighbour): text for neighbour, text in file.neighbours.items()}
    return code


def load_named(name: str, code: Mapping[str, str]) -> Any:
    """Run the file of FILE.py:NAME from its pinned text, and return what it has under that name."""
    return load_all_named([name], code)[name]


def load_all_named(names: Iterable[str], code: Mapping[str, str]) -> dict[str, Any]:
    """Load each FILE.py:NAME. A file runs once, so that what it has under several names shares its variables."""
    run = functools.cache(lambda path: UserFile(path, code.get).run())
    loaded = {}
    for name in names:
        path, _, attribute = name.rpartition(":")
        with blaming_user_code(name):
            loaded[name] = getattr(run(path), attribute)
    return loaded


def call_user_code(name: str, action: Callable[[], T]) -> T:
    with blaming_user_code(name):
        return action()


@contextlib.contextmanager
def blaming_user_code(name: str) -> Iterator[None]:
    """Report a failure with `name`, and with its line in that name's file."""
    path = name.rpartition(":")[0]
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f" at line {lines[-1]}" if lines else ""
        raise PodtuneError(f"{name} failed{where}: {type(error).__name__}: {error}") from error


def _read_source(path: str) -> str | None:
    try:
        return decode(store.read_bytes(path), path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def _parse(source: str, path: str) -> ast.Module:
    try:
        return ast.parse(source, path)
    except SyntaxError as error:
        raise BadInput(f"{path}, line {error.lineno}: {error.msg}") from None


def _all_nodes(path: str, tree: ast.Module) -> Iterable[ast.AST]:
    return ast.walk(tree)


class UserFile:
    """This is a file that a recipe names, with all that it imports, however indirectly. Nothing is run to find that."""

    def __init__(self, path: str, read: ReadSource, choose: ChooseNodes = _all_nodes) -> None:
        self.path = path
        self.folder = path.rpartition("/")[0]
        self.source = read(path) or ""
        self.neighbours: dict[str, str] = {}  # This has each one's text, by its path in the folder.
        self.libraries: set[str] = set()  # These are the other top-level names, without Python's own.
        waiting = [(path, self.source)]
        while waiting:
            importer, source = waiting.pop()
            package = importer.removeprefix(f"{self.folder}/").split("/")[:-1]
            imported = set()
            for module in _imported(choose(importer, _parse(source, importer)), package):
                imported.add(module[0])
                for name, text in self._files_of(module, importer, read):
                    if name not in self.neighbours:
                        self.neighbours[name] = text
                        waiting.append((store.join(self.folder, name), text))
            self.libraries |= {name for name in imported if not self.is_neighbour(name, importer)} - NEVER_NEIGHBOURS

    def is_neighbour(self, top_level: str, importer: str) -> bool:
        """Say whether a name means a module in the folder. A file that imports its own name wraps that library."""
        if self._is_own_name(top_level, importer):
            return False
        return any(name == f"{top_level}.py" or name.startswith(f"{top_level}/") for name in self.neighbours)

    def _is_own_name(self, top_level: str, importer: str) -> bool:
        return importer == store.join(self.folder, f"{top_level}.py")

    def _files_of(self, module: list[str], importer: str, read: ReadSource) -> Iterator[tuple[str, str]]:
        """Yield the name and the text of each file that importing a dotted name runs."""
        if module[0] in NEVER_NEIGHBOURS or self._is_own_name(module[0], importer):
            return
        for depth in range(1, len(module) + 1):
            stem = "/".join(module[:depth])
            for name in (stem + PACKAGE_FILE, f"{stem}.py"):
                text = read(store.join(self.folder, name))
                if text is not None:
                    yield name, text
                    break

    def run(self) -> ModuleType:
        """Run the file as a module. Its neighbours are in a package of their own, so they hide no other module."""
        importer = _NeighbourImporter(self)
        if importer.package not in sys.modules:
            sys.meta_path.append(importer)
            sys.modules[importer.package] = importlib.util.module_from_spec(
                ModuleSpec(importer.package, None, is_package=True)
            )
        module = ModuleType(f"{importer.package}.__named_in_recipe__")
        module.__package__ = importer.package
        sys.modules[module.__name__] = module
        importer.execute(module, self.path, self.source)
        return module


def _imported(nodes: Iterable[ast.AST], package: list[str]) -> Iterator[list[str]]:
    """Yield the parts of each name that may be a module. `package` is where the importing file lies in the folder."""
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name.split(".") for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level) if level <= len(package) + 1:
                parent = package[: len(package) + 1 - level] if level else []
                parent = parent + (module.split(".") if module else [])
                yield from ([*parent, alias.name] for alias in aliases)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                yield name.split(".")


class _NeighbourImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """This imports a file's neighbours from their text. It is asked last, so it hides no installed module."""

    def __init__(self, file: UserFile) -> None:
        self.file = file
        self.package = f"podtune_user_{store.digest([file.path, file.source, file.neighbours])}"

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        stem = fullname.removeprefix(f"{self.package}.").replace(".", "/")
        if any(name.startswith(f"{stem}/") for name in self.file.neighbours):
            return ModuleSpec(fullname, self, loader_state=stem + PACKAGE_FILE, is_package=True)
        if f"{stem}.py" in self.file.neighbours:
            return ModuleSpec(fullname, self, loader_state=f"{stem}.py")
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        name = module.__spec__.loader_state
        source = self.file.neighbours.get(name, "")  # A package needs no __init__.py.
        self.execute(module, store.join(self.file.folder, name), source)

    def execute(self, module: ModuleType, path: str, source: str) -> None:
        def import_name(
            name: str,
            globals: Mapping[str, object] | None = None,
            locals: Mapping[str, object] | None = None,
            fromlist: Sequence[str] | None = (),
            level: int = 0,
        ) -> ModuleType:
            top_level = name.partition(".")[0]
            if level or not self.file.is_neighbour(top_level, path):
                return __import__(name, globals, locals, fromlist, level)
            imported = __import__(f"{self.package}.{name}", fromlist=fromlist)
            return imported if fromlist else sys.modules[f"{self.package}.{top_level}"]

        module.__file__ = path
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_name}
        exec(compile(source, path, "exec"), vars(module))
