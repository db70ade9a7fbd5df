"""Importing the model or method that a user names, and telling when it has changed."""

import ast
import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bdlrun.errors import BdlrunError, UsageError


def split_function(path: str) -> tuple[str, str]:
    """`file.py:name`, `module:name` or `module.name`, as the module and the name."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module or not name.isidentifier() or name == "py":
        raise UsageError(f"{path!r} names no function. Write file.py:function or module.function.")
    return module, name


def load_module(name: str) -> ModuleType:
    """A local file is read afresh, so that the code that runs is the code that was digested."""
    file = _local_file(name)
    with _searching(file.parent if file else Path.cwd()), blamed_on(f"Importing {name}"):
        if file is None:
            return importlib.import_module(name)
        module = ModuleType(f"bdlrun_user_{file.stem}")
        module.__file__, sys.modules[module.__name__] = str(file), module
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        return module


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(
            f"{module.__file__} defines no function {name!r}. Add it, or name another."
        )
    return function


def source_digest(name: str) -> str:
    """Of the module's file, and of those that it imports from the folder it was found in."""
    file, depth = _local_file(name), 0
    if file is None:
        file = Path(load_module(name).__file__ or "")
        depth = name.count(".") + (file.name == "__init__.py")
    root, found, waiting = file.parents[depth], {}, [file]
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found[path] = path.read_bytes()
            waiting += _imported_files(path, root) if path.suffix == ".py" else []
    return hashlib.sha256(b"\0".join(sorted(found.values()))).hexdigest()


@contextmanager
def blamed_on(action: str) -> Iterator[None]:
    """Report a failure in the user's code as their mistake, with the line that it came from."""
    try:
        yield
    except BdlrunError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise UsageError(f"{action} failed{place}: {type(error).__name__}: {error}") from error


def _local_file(name: str) -> Path | None:
    if name.endswith(".py"):
        if not (file := Path(name).expanduser()).is_file():
            raise UsageError(f"{name} does not exist. Give its path from the current folder.")
        return file.resolve()
    file = Path(f"{name}.py")
    return file.resolve() if file.is_file() else None


def _imported_files(file: Path, root: Path) -> list[Path]:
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


@contextmanager
def _searching(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
