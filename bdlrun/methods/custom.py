"""`method=custom`: the config keys that name a user's own method, and loading it."""

import inspect
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from bdlrun.checks import at_least, is_number, positive, setting
from bdlrun.core import user_code
from bdlrun.core.network.definition import object_digest
from bdlrun.errors import UsageError
from bdlrun.methods.base import Keys, Method
from bdlrun.methods.markov_chain import MarkovChain
from bdlrun.problem import Problem

# The fields of `MarkovChain`, which are keys of their own and not among the `options`.
_CHAIN_KEYS = ("steps", "burn_in", "chains", "budget", "is_mcmc", "compile")


@dataclass(kw_only=True)
class Custom(Keys):
    """A subclass of `Method` in a file of your own, or the two functions `init` and `step`.

    Args:
        module: `file.py` or `package.module`. Add `:Class` if it defines several methods.
        name: What tables call it. None is the name of the class, or else of the file.
        steps: As for `MarkovChain`. None leaves it to the method, as for the next five keys.
        burn_in: As for `MarkovChain`.
        chains: As for `MarkovChain`.
        budget: As for `MarkovChain`.
        is_mcmc: As for `MarkovChain`.
        compile: As for `MarkovChain`.
        options: Passed by name to the class, or to both functions.
    """

    module: str | None = None
    name: str | None = None
    steps: int | None = setting(None, positive)
    burn_in: int | None = setting(None, at_least, 0)
    chains: int | None = setting(None, positive)
    budget: int | None = setting(None, positive)
    is_mcmc: bool | None = None
    compile: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)
    # The method as an object. It is not a field, since a stored run cannot hold it.
    given = cast(Any, None)

    length_key = "steps"
    needs_float32 = True
    amount_keys = ("steps", "burn_in", "chains", "budget", "compile")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.module and not self.name:
            file, class_name = self._file_and_class()
            self.name = class_name or Path(file.removesuffix(".py")).name

    @classmethod
    def of(cls, method: Method[Any]) -> "Custom":
        """The keys for a method given as an object.

        Its plain fields are stored as `options`, so that tables can tell its runs apart.
        """
        values = {name: getattr(method, name) for name in _field_names(method)}
        options = {
            key: value
            for key, value in values.items()
            if key not in _CHAIN_KEYS and (is_number(value) or isinstance(value, bool | str))
        }
        keys = {key: values[key] for key in _CHAIN_KEYS if key in values}
        custom = cls(name=type(method).__name__, options=options, **keys)
        custom.given = method
        return custom

    def resolved(self) -> "Custom":
        if self.given is not None:
            return self
        method = self._loaded()
        keys: dict[str, Any] = {key: getattr(method, key, None) for key in _CHAIN_KEYS}
        return replace(self, **keys)

    def code_digests(self) -> dict[str, str]:
        if self.given is not None:
            # The keys already tell apart two objects of one class.
            known = {*self.options, *_CHAIN_KEYS, "_as_given"}
            others = {name: value for name, value in vars(self.given).items() if name not in known}
            return {"method_code": object_digest((type(self.given), others))}
        return {"method_code": user_code.source_digest(self._file_and_class()[0], True)}

    def bind(self, problem: Problem, seed: int) -> Method[Any]:
        return (self.given or self._loaded()).bind(problem, seed)

    def _file_and_class(self) -> tuple[str, str]:
        if not self.module:
            raise UsageError(
                "method=custom needs method.module, the file or module that defines your method."
            )
        file, _, name = self.module.rpartition(":")
        return (file, name) if file and name.isidentifier() else (self.module, "")

    def option_names(self) -> set[str] | None:
        """The options that its class or its `step` takes, or None if it takes any."""
        found = self._definition()
        if not isinstance(found, list):
            return set(_field_names(found))
        parameters = list(inspect.signature(found[1]).parameters.values())
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return {parameter.name for parameter in parameters[2:]}

    def _definition(self) -> Any:
        """What the user's file defines: the class, or a list of the two functions."""
        file, class_name = self._file_and_class()
        module = user_code.load_module(file)
        classes = {
            name: value
            for name, value in vars(module).items()
            if inspect.isclass(value)
            and issubclass(value, Method)
            and (name == class_name if class_name else value.__module__ == module.__name__)
        }
        if not class_name and (not classes or hasattr(module, "step")):
            return [user_code.function_in(module, name) for name in ("init", "step")]
        if len(classes) != 1:
            found = f"several methods, {', '.join(classes)}" if classes else f"no {class_name}"
            raise UsageError(f"{file} defines {found}. Name a subclass of Method, as {file}:NAME.")
        return next(iter(classes.values()))

    def _loaded(self) -> Method[Any]:
        found = self._definition()
        keys = {key: value for key in _CHAIN_KEYS if (value := getattr(self, key)) is not None}
        if isinstance(found, list):
            return _TwoFunctions(functions=found, options=self.options, **keys)
        names = _field_names(found)
        if unknown := [key for key in keys | self.options if key not in names]:
            raise UsageError(
                f"{found.__name__} has no field {unknown[0]}. Its fields are {', '.join(names)}. "
                "Is it marked @dataclass(kw_only=True)?"
            )
        with user_code.blamed_on(f"Making {found.__name__}"):
            return found(**keys | self.options)


def _field_names(method: Any) -> list[str]:
    return [key.name for key in fields(method) if key.init]


@dataclass(kw_only=True)
class _TwoFunctions(MarkovChain):
    """A chain that a file defines by the functions `init` and `step`."""

    functions: list[Any]
    options: dict[str, Any]

    _names = "init", "step"

    def first_state(self) -> Any:
        return self.functions[0](self.problem, self.chains, **self.options)

    def transition(self, state: Any) -> tuple[Any, Tensor]:
        return self.functions[1](self.problem, state, **self.options)
