"""`tc.install_import_hook`: a contract on all that a package annotates, as it is imported."""

from __future__ import annotations

import ast
import dataclasses
import re
import sys
import types as _types
from collections.abc import Iterable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.enforce import classes, frames
from tensor_contracts.enforce.errors import UncheckedWarning
from tensor_contracts.enforce.terms import Terms, title_of
from tensor_contracts.enforce.wrapper import wrap
from tensor_contracts.spec.errors import SpecError

_DECORATOR = "__tensor_contracts__"
_LEFT_ALONE = re.compile(r"(?:\w+\.)*(?:contract|overload|no_type_check)\b")
_COMPILES_ITSELF = re.compile(r"(?:numba|nb|triton|cuda)\.|njit\b")


def install_import_hook(*packages: str | Iterable[str], types: bool = False) -> ImportHook:
    """Put a contract on each function and dataclass of `packages` that has a tensor annotation.

    It holds for the modules that are imported from now on. The result has `uninstall()`, and is
    a context manager. `types=True` has beartype check those functions' other annotations.
    """
    hook = ImportHook(package_names(packages), types)
    if types:
        from tensor_contracts.enforce import typechecks  # noqa: F401
    early = [
        name
        for name, module in list(sys.modules.items())
        if hook.covers(name) and _is_past_hooking(module)
    ]
    if early:
        more = f" and {len(early) - 3} more" * (len(early) > 3)
        _warn(", ".join(sorted(early)[:3]) + more, "it was imported before the hook was installed")
    sys.meta_path.insert(0, hook)
    return hook


def package_names(packages: Iterable[Any]) -> tuple[str, ...]:
    """The names in `packages`, each of which may be a list, or a text with commas or spaces."""
    names: list[str] = []
    for one in packages:
        if isinstance(one, (list, tuple, set)):
            names += package_names(one)
        elif isinstance(one, str):
            names += one.replace(",", " ").split()
        else:
            raise TypeError(f"A package is given by its name, not as a {type(one).__name__}.")
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is no name to import, such as my_package or my_package.nn.")
        if name.partition(".")[0] == "tensor_contracts":
            raise ValueError("tensor_contracts cannot be put under its own hook.")
    if not names:
        raise ValueError("Name at least one package.")
    return tuple(dict.fromkeys(names))


def _is_past_hooking(module: Any) -> bool:
    """A package whose `__init__` installs the hook means it for the modules beneath."""
    spec = getattr(module, "__spec__", None)
    if spec is None or type(spec.loader) is not SourceFileLoader:
        return False
    return not getattr(spec, "_initializing", False)


def _warn(where: str, why: str) -> None:
    frames.warn(UncheckedWarning(f"Not checked in {where}:\n  the annotations: {why}"))


class ImportHook:
    """Finds nothing itself: it changes the loader of what the other finders find."""

    def __init__(self, packages: tuple[str, ...], types: bool) -> None:
        self.packages, self.types = packages, types

    def covers(self, module: str) -> bool:
        return any(module == name or module.startswith(f"{name}.") for name in self.packages)

    def uninstall(self) -> None:
        """Modules that are imported already keep their contracts."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def __enter__(self) -> ImportHook:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: _types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.covers(name):
            return None
        others = (f for f in sys.meta_path if hasattr(f, "find_spec") and type(f) is not ImportHook)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or not spec.has_location or isinstance(spec.loader, ExtensionFileLoader):
            return spec
        if type(spec.loader) is SourceFileLoader:
            hooks = [one for one in sys.meta_path if isinstance(one, ImportHook)]
            types = any(hook.types for hook in hooks if hook.covers(name))
            spec.loader = _Loader(name, spec.loader.path, types)
        elif not type(spec.loader).__module__.startswith("_pytest."):  # which takes test modules
            _warn(name, f"it is loaded by {type(spec.loader).__name__}, not from a source file.")
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, types: bool) -> None:
        super().__init__(name, path)
        self._types = types

    def get_code(self, fullname: str) -> _types.CodeType:
        """Cached bytecode is neither read nor written, since other runs share it."""
        tree = ast.parse(self.get_data(self.path), self.path)
        if _decorate(tree):
            source = ast.alias("with_types" if self._types else "without_types", _DECORATOR)
            tree.body.insert(_after_futures(tree), ast.ImportFrom(__name__, [source], 0))
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)


def _after_futures(tree: ast.Module) -> int:
    futures = [n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    return len(futures) + (ast.get_docstring(tree) is not None)


def _decorate(tree: ast.Module) -> bool:
    """Beneath a function's decorators, which may hide it; above a class's, which make its fields."""
    changed = False
    for node in ast.walk(tree):
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            continue
        theirs = [ast.unparse(decorator) for decorator in node.decorator_list]
        if any(map(_LEFT_ALONE.match, theirs)):
            continue
        ours: ast.expr = ast.Name(_DECORATOR, ast.Load())
        if isinstance(node, ast.ClassDef):
            if node.decorator_list or node.bases:
                first = (node.decorator_list or [node])[0]
                node.decorator_list.insert(0, _placed(ours, first))
                changed = True
        elif node.returns or any(getattr(arg, "annotation", None) for arg in ast.walk(node.args)):
            if any(map(_COMPILES_ITSELF.match, theirs)):
                ours = ast.Attribute(ours, "leave", ast.Load())
            node.decorator_list.append(_placed(ours, node))
            changed = True
    return changed


def _placed(expression: ast.expr, at: ast.stmt | ast.expr) -> ast.expr:
    for node in ast.walk(expression):
        if isinstance(node, ast.expr):
            node.lineno = node.end_lineno = at.lineno
            node.col_offset = node.end_col_offset = at.col_offset
    return expression


class _Decorator:
    """What a module under the hook knows as `__tensor_contracts__`."""

    def __init__(self, types: bool) -> None:
        self._terms = Terms(types=types, implicit=True)

    @tracing.machinery
    def __call__(self, target: Any) -> Any:
        if tracing.compiling():
            return target  # a def inside compiled code: Dynamo cannot trace making a contract
        try:
            if isinstance(target, _types.FunctionType):
                return wrap(target, self._terms) if classes.is_annotated(target) else target
            if isinstance(target, type) and dataclasses.is_dataclass(target):
                self._on_dataclass(target)
        except SpecError as error:
            _warn(title_of(target), str(error))
        return target

    def _on_dataclass(self, cls: type) -> None:
        is_new = "__dataclass_fields__" in vars(cls) or "__init__" in vars(cls)
        if is_new and not classes.checks_fields(cls):
            fields = classes.fields_as_function(cls)
            if classes.is_annotated(fields):
                classes.check_fields(cls, wrap(fields, self._terms))

    def leave(self, function: Any) -> Any:
        if classes.is_annotated(function):
            _warn(title_of(function), "its compiler takes the function only as it was written.")
        return function


without_types, with_types = _Decorator(False), _Decorator(True)
