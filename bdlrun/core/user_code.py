"""Importing the Python file that a user names, and telling when it has changed.

In a notebook or a sweep, one process imports a user's files many times, and the user may edit
them in between. Python's own cache of modules would then run the old code.
"""

import ast
import csv
import hashlib
import importlib
import importlib.metadata
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bdlrun.errors import BdlrunError, UsageError

# A file whose path starts with one of these belongs to Python, a library or bdlrun.
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
_IMPORT_SYSTEM = ("<frozen importlib", importlib.__file__)
# A module that the user imported themselves is outdated if its file is newer than this.
_STARTED = time.time_ns()
# For each user's module that was imported through here: the folder searched and the file's version.
_imported: dict[str, tuple[str, tuple[int, bytes]]] = {}


def split_function(path: str) -> tuple[str, str]:
    """Splits `file.py:name`, `module:name` or `module.name` into the module and the name."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module or not name.isidentifier() or name == "py":
        raise UsageError(f"{path!r} names no function. Write file.py:function or module.function.")
    return module, name


def load_module(name: str) -> ModuleType:
    """Imports a module or a file. A file is read afresh, as are its imports if one was edited."""
    file = _local_file(name)
    with importing_beside(name), blamed_on(f"Importing {name}"):
        if file is None:
            return importlib.import_module(name)
        module = ModuleType(f"bdlrun_user_{file.stem}")
        module.__file__, sys.modules[module.__name__] = str(file), module
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        return module


@contextmanager
def importing_beside(name: str) -> Iterator[None]:
    """Makes imports inside the block find the current files in the folder of the module `name`."""
    file = _local_file(name)
    folder = str(file.parent if file else Path.cwd())
    _forget_outdated_modules(folder)
    _NEIGHBOURS.watch(folder)
    known_modules = set(sys.modules)
    outer_folder, _NEIGHBOURS.current = _NEIGHBOURS.current, folder
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
        _NEIGHBOURS.current = outer_folder
        for new in set(sys.modules) - known_modules:
            if source := users_file(sys.modules[new]):
                _imported[new] = folder, _version(source)


class _Neighbours:
    """An import finder for the files beside a user's function, which may import them much later."""

    def __init__(self) -> None:
        self._folders: set[str] = set()
        # Inside `importing_beside`, this folder is searched no matter who imports.
        self.current: str | None = None

    def watch(self, folder: str) -> None:
        self._folders.add(folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next((file for file in files if not file.startswith(_IMPORT_SYSTEM)), "")
        parents = map(str, Path(importer).parents)
        folder = next((parent for parent in parents if parent in self._folders), None)
        folder = folder if folder and is_users(importer) else self.current
        if folder is None:
            return None
        spec = PathFinder.find_spec(name, path or [folder])
        if spec is None or spec.origin is None:  # a mere folder does not hide a library
            spec = PathFinder.find_spec(name, path) or spec
        if spec and spec.origin and spec.origin.endswith(".py") and is_users(spec.origin):
            _imported[name] = folder, _version(spec.origin)
            spec.loader = _FromSource(name, spec.origin)
        return spec


class _FromSource(SourceFileLoader):
    """Ignores cached bytecode, whose timestamp of whole seconds would miss a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


_NEIGHBOURS = _Neighbours()


def users_file(module: ModuleType | None) -> str | None:
    """The module's source, unless that is part of Python, of a library or of bdlrun."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) and file.endswith(".py") and is_users(file) else None


def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or _is_installed(file))


@cache
def _is_installed(file: str) -> bool:
    """Whether an installer put the file where it is, as `pip install --target` does."""
    path = Path(file)
    return any(
        path.relative_to(folder).as_posix() in _installed_in(folder) for folder in path.parents
    )


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files in the installer's records, which leave out the sources of an editable project."""
    packages = importlib.metadata.distributions(path=[str(folder)])
    records = (csv.reader((package.read_text("RECORD") or "").splitlines()) for package in packages)
    return frozenset(row[0] for rows in records for row in rows if row)


def _forget_outdated_modules(folder: str) -> None:
    """If one is outdated, all that were imported through here go, since they may hold its parts."""
    outdated = set()
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not (source := users_file(module)):
            continue
        if name in _imported:
            is_outdated = _imported[name] != (folder, _version(source))
        else:
            is_neighbour = source.startswith(folder) and not name.startswith("bdlrun_user_")
            is_outdated = is_neighbour and _version(source)[0] > _STARTED
        if is_outdated:
            outdated.add(name)
    if outdated:
        for name in outdated | _imported.keys():
            sys.modules.pop(name, None)
        _imported.clear()


def _version(source: str) -> tuple[int, bytes]:
    with suppress(OSError):
        return Path(source).stat().st_mtime_ns, Path(source).read_bytes()
    return 0, b""


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(
            f"{module.__file__} defines no function {name!r}. Add it, or name another."
        )
    return function


def load_function(path: str) -> Callable[..., Any]:
    """The function that `file.py:name`, `module:name` or `module.name` names."""
    module, name = split_function(path)
    return function_in(load_module(module), name)


def source_digest(name: str, with_packages: bool = False) -> str:
    """A hash of the module's file, and of those that it imports from the folder it was found in.

    `with_packages` adds the `__init__.py` of the packages above those, which format 1 left out.
    """
    file, depth = _local_file(name), 0
    if file is None:
        file = Path(load_module(name).__file__ or "")
        depth = name.count(".") + (file.name == "__init__.py")
    root = file.parents[depth]
    sources, waiting = {}, [file]
    while waiting:
        path = waiting.pop()
        if path in sources or not path.is_file():
            continue
        sources[path] = path.read_bytes()
        if path.suffix == ".py":
            waiting += _imported_files(path, root)
        if with_packages:
            waiting += [folder / "__init__.py" for folder in path.parents if root in folder.parents]
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()


@contextmanager
def blamed_on(action: str) -> Iterator[None]:
    """Reports a failure in the user's code as their mistake, with the line that it came from."""
    try:
        yield
    except BdlrunError:
        raise
    except Exception as error:
        users_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if is_users(frame.filename) and not frame.filename.startswith("<")
        ]
        last = users_frames[-1] if users_frames else None
        place = f" at {last.filename}, line {last.lineno}" if last is not None else ""
        raise UsageError(f"{action} failed{place}: {type(error).__name__}: {error}") from error


def _local_file(name: str) -> Path | None:
    if name.endswith(".py"):
        if not (file := Path(name).expanduser()).is_file():
            raise UsageError(f"{name} does not exist. Give its path from the current folder.")
        return file.resolve()
    file = Path(f"{name}.py")
    return file.resolve() if file.is_file() else None


def _imported_files(file: Path, root: Path) -> list[Path]:
    """Every path that one of the file's imports could mean, whether or not it exists."""
    with blamed_on(f"Reading {file}"):
        tree = ast.parse(file.read_bytes(), file.name)
    stems = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            stems += [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            module = start.joinpath(*(node.module or "").split("."))
            stems += [module, *(module / alias.name for alias in node.names)]
    return [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")]
