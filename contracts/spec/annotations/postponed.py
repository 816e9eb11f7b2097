"""Evaluating annotations that are kept as text."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import resolve_name
from types import CodeType, GenericAlias, UnionType
from typing import Any, NamedTuple

from tensor_contracts.backends import registry
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.structures import Spec

_LOOKS_LIKE_A_SPEC = re.compile(
    r"""Annotated\[ | PyTree\[ | PRNGKeyArray | ,\s*f?['"][^'"]*['"]\s*,?\s*\]
    | ^\s*(?:[\w.]*\.)?(?:b?float|u?int|bool|complex)\d*\[""",
    re.VERBOSE,
)
_LITERAL = re.compile(r"Literal\[[^\]]*\]")
_FRAMEWORKS = [one.name for one in registry.frameworks_with("tensor_classes")]
_HOLD_NO_SPECS = frozenset({*sys.stdlib_module_names, *_FRAMEWORKS, "transformers"})


class Unresolved(Exception):
    """An annotation that cannot be evaluated.

    It is `evident` if its text shows a spec, and not just a name that may hold one.
    """

    def __init__(self, text: str, error: Exception) -> None:
        super().__init__(f"{text[:100]} cannot be resolved ({str(error)[:200]})")
        self.evident = bool(_LOOKS_LIKE_A_SPEC.search(_LITERAL.sub("", text)))
        self.is_prose = isinstance(error, SyntaxError) and not self.evident


class Scope(NamedTuple):
    """The globals where an annotation was written, and what else it can see."""

    module: dict[str, Any]
    others: Callable[[], Mapping[str, Any]] = dict

    def evaluate(self, text: str, guess: bool = False) -> Any:
        """The value of an annotation's text. `guess` also tries TYPE_CHECKING imports."""
        try:
            code = _compiled(text)
            others = self.others()
            # A class's alias hides a global. Its method `list`, or a field's default, does not.
            seen = {n: others[n] for n in code.co_names if n in others and _is_hint(others[n])}
            missing = [n for n in code.co_names if not (n in self.module or hasattr(builtins, n))]
            others = {**(_guesses(self.module, missing) if guess and missing else {}), **others}
            return eval(code, self.module, seen | {n: others[n] for n in missing if n in others})
        except SpecError:
            raise
        except Exception as error:
            raise Unresolved(text, error) from None


def _is_hint(value: object) -> bool:
    kinds = (type, GenericAlias, UnionType, Spec)
    return isinstance(value, kinds) or type(value).__module__ in ("typing", "typing_extensions")


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    text = text.strip()
    return compile(f"({text},)[0]" if text[:1] == "*" else text, "<annotation>", "eval")


def scope_of(function: Callable[..., Any]) -> Scope:
    """The scope of the annotations of any callable."""
    inner: Any = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    if not (inspect.isroutine(inner) or isinstance(inner, type)):
        inner = inspect.unwrap(type(inner).__call__)
    module = getattr(inner, "__globals__", {})
    return Scope(module, functools.partial(_seen_by_function, inner, module))


def scope_of_field(cls: type, name: str) -> Scope:
    """The scope of the class, `cls` or a base, that annotates the field."""
    owner = next((b for b in cls.__mro__ if name in vars(b).get("__annotations__", ())), cls)
    return Scope(globals_of(owner.__module__), functools.partial(_seen_by_class, owner))


def scope_of_variable(variable: Any, used_in: Scope) -> Scope:
    """The scope of a type variable's bound, which may be another module than the one using it."""
    home = globals_of(variable.__module__)
    is_elsewhere = home is not used_in.module and home.get(variable.__name__) is variable
    return Scope(home) if is_elsewhere else used_in


def globals_of(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def type_parameters(owner: object) -> dict[str, Any]:
    return {one.__name__: one for one in getattr(owner, "__type_params__", ())}


def _seen_by_class(cls: type) -> dict[str, Any]:
    return {**vars(cls), cls.__name__: cls, **type_parameters(cls)}


def _seen_by_function(function: Any, module: dict[str, Any]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    holder: Mapping[str, Any] = module
    for part in getattr(function, "__qualname__", "").split(".")[:-1]:
        if not isinstance(holder.get(part), type):
            break
        holder = names = _seen_by_class(holder[part])
    return {**names, **type_parameters(function)}


class _Inert(type):
    """A class that holds no spec, and neither do its attributes."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return tuple[item]


_INERT = _Inert("Inert", (), {})


def _guesses(module: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """What the module's source says of `names`. Nothing is imported to find out."""
    source = "".join(linecache.getlines(module.get("__file__") or "", module))
    origins, found = _origins(source), dict[str, Any]()
    for name in filter(origins.__contains__, names):
        path, attribute = origins[name]
        package = str(module.get("__package__")) if path.startswith(".") else path
        if not path or package.partition(".")[0] in _HOLD_NO_SPECS:
            found[name] = _INERT
            continue
        with contextlib.suppress(ImportError, KeyError):
            home = sys.modules[resolve_name(path, module.get("__package__"))]
            found[name] = vars(home)[attribute] if attribute else home
    return found


@functools.lru_cache(maxsize=32)
def _origins(source: str) -> dict[str, tuple[str, str]]:
    """The module and attribute that each name is imported from; none for a class with no fields."""
    origins: dict[str, tuple[str, str]] = {}
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                path = "." * node.level + (node.module or "")
                origins |= {one.asname or one.name: (path, one.name) for one in node.names}
            elif isinstance(node, ast.Import):
                for one in node.names:
                    top = one.name.partition(".")[0]
                    origins[one.asname or top] = (one.name if one.asname else top, "")
            elif isinstance(node, ast.ClassDef) and not node.decorator_list:
                if not any(isinstance(line, ast.AnnAssign) for line in node.body):
                    origins[node.name] = ("", "")
    return origins
