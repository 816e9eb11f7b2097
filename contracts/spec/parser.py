"""The parser of `dtype[shape] clauses | ... if condition else ...`."""

from __future__ import annotations

import functools

from tensor_contracts.backends import registry
from tensor_contracts.spec import devices, dtypes
from tensor_contracts.spec.conditions import ConditionParser
from tensor_contracts.spec.devices import NamedDevice
from tensor_contracts.spec.dtypes import DTypes
from tensor_contracts.spec.errors import SpecError, did_you_mean
from tensor_contracts.spec.nodes import (
    ANYTHING,
    NOTHING,
    PROPERTIES,
    Axis,
    Conditional,
    Node,
    TensorSpec,
    either,
)
from tensor_contracts.spec.sizes import Read
from tensor_contracts.spec.value_clauses import ClauseParser, known_clauses

MAX_RANK = 64
_CONTINUES_AN_AXIS = frozenset(("+", "-", "*", "//", "%", "**", "/", "(", ".", "="))
_ENDS_AN_OPTION = ("", "|", "if", "else", ")")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Node:
    """The spec that `text` spells."""
    return _Parser(text).spec()


def parse_device(text: str) -> NamedDevice | Read:
    """A device on its own, with or without its `@`."""
    parser = _Parser(text)
    parser.accept("@")
    device = parser.device()
    parser.finish()
    return device


@functools.lru_cache(maxsize=256)
def _plain_dtypes(word: str) -> DTypes | None:
    """The dtypes that one word stands for. It is cached, as most specs use the same few."""
    names = dtypes.dtypes_named(word.lower(), None)
    return None if names is None else DTypes(names, ())


class _Parser(ClauseParser, ConditionParser):
    _runs_at: tuple[int, ...] = ()  # in the shape just read, if it has several runs

    def spec(self) -> Node:
        node = self._conditional()
        if self.token:
            self.finish(*{clause.word for clause in known_clauses().values()}, *PROPERTIES)
        return node

    def _conditional(self) -> Node:
        conditions, branches = [], [self._alternatives()]
        while self.token and self.accept("if"):
            conditions.append(self.condition())
            if not self.accept("else"):
                raise self.error("Expected else. To allow anything otherwise, end with: else ...")
            branches.append(self._alternatives())
        return Conditional(tuple(conditions), tuple(branches)) if conditions else branches[0]

    def _alternatives(self) -> Node:
        options = [self._option()]
        while self.accept("|"):
            options.append(self._option())
        return options[0] if len(options) == 1 else either(*options)

    def _option(self) -> Node:
        if self.token.lower() in ("none", "...") and self.following().lower() in _ENDS_AN_OPTION:
            return ANYTHING if self.take() == "..." else NOTHING
        if self.token == "(" and self.has_word("if"):
            self._descend()
            self.take()
            node = self._conditional()
            self.expect(")", "to close (")
            self._depth -= 1
            return node
        return self._tensor()

    def _tensor(self) -> TensorSpec:
        first = self.index
        allowed, framework = (None, None) if self.token == "[" else self._dtypes()
        axes, many_at = self._shape()
        device = None
        clauses = []
        properties: tuple[str, ...] = ()
        while self.token not in ("", "|"):
            if self.token == "@":
                if device is not None:
                    raise self.error("A tensor has one device.")
                self.take()
                device = self.device()
            elif clause := known_clauses().get(self.token.lower()):
                self.take()
                self.sizes, self.many_at = [axis.size for axis in axes], many_at
                clauses.append(clause.parse(self))
            elif self.token.lower() in PROPERTIES:
                properties = self._with_property(properties, allowed)
            elif not (self.accept(",") or self.accept("and") or self.accept(";")):
                self._refuse_bare_device()
                break
        text = self.text_from(first)
        per_item = "?" in text and any(axis.is_per_item for axis in axes)
        derived = self._runs_at, per_item
        return TensorSpec(
            axes, allowed, framework, device, tuple(clauses), many_at, text, properties, *derived
        )

    def _with_property(self, earlier: tuple[str, ...], allowed: DTypes | None) -> tuple[str, ...]:
        properties = {*earlier, self.token.lower()}
        if properties >= {"requires_grad", "detached"}:
            raise self.error("No tensor both requires a gradient and is detached.")
        if "requires_grad" in properties and allowed is not None and not allowed.like:
            if allowed.names.isdisjoint(dtypes.GROUPS["inexact"]):
                raise self.error("Only a float or a complex tensor can require a gradient.")
        self.take()
        return tuple(sorted(properties))

    def axis(self) -> int:
        name = "?" + self.following() if self.token == "?" else self.token
        if self._runs_at and name in self.sizes[self._runs_at[0] : self._runs_at[-1] + 1]:
            raise self.error(
                f"{name} has no fixed place, with a run of axes on each side. "
                "Name an axis before the first run or after the last, or give a number."
            )
        return super().axis()

    def _refuse_bare_device(self) -> None:
        if self.token.lower() in devices.KINDS:
            raise self.error(f"A device follows @. Did you mean @{self.token.lower()}?")

    def _dtypes(self) -> tuple[DTypes | None, str | None]:
        if self.following() == "[" and (plain := _plain_dtypes(self.token)):
            self.take()
            return plain, None
        names: frozenset[str] = frozenset()
        like: list[Read] = []
        framework, any_dtype = None, False
        while True:
            at = self.index
            if len(self.token) > 1 and self.token[0] in "'\"" and self.following() in "[|":
                names |= {self.take()[1:-1]}  # a dtype that only its own library knows
                if self.accept("|"):
                    continue
                return DTypes(names, tuple(like)), framework
            if not self.token.isidentifier():
                raise self._no_brackets()
            path = self.path("dtype")
            words = [path.root, *(str(key) for _, key in path.steps)]
            if len(words) > 1 and words[-1].lower() == "dtype":
                like.append(path._replace(steps=path.steps[:-1]))
            else:
                framework = self._framework(words[:-1], framework, at)
                word = words[-1].lower()
                if word == "any":
                    any_dtype = True
                else:
                    names |= self._dtype(word, framework)
            if not self.accept("|"):
                return None if any_dtype else DTypes(names, tuple(like)), framework

    def _framework(self, prefix: list[str], earlier: str | None, at: int) -> str | None:
        if not prefix:
            return earlier
        spelled = ".".join(prefix).lower()
        names = registry.names_by_prefix()
        framework = names.get(spelled)
        if framework is None:
            near = did_you_mean(spelled, [one for one in names if "." not in one])
            raise self.error(f"Unknown framework {spelled!r}.{near}", at)
        if earlier not in (None, framework):
            raise self.error("Give each framework its own shape: np.int8[b] | tf.int8[b].", at)
        return framework

    def _dtype(self, word: str, framework: str | None) -> frozenset[str]:
        names, at = dtypes.dtypes_named(word, framework), self.index - 1
        if names is not None:
            return names
        if word in dtypes.AMBIGUOUS:
            raise self.error(f"{word} is ambiguous: write {dtypes.AMBIGUOUS[word]}.", at)
        if "[" not in self.text:
            raise self._no_brackets(at)
        if word in ("optional", "union"):
            raise self.error("Join alternatives with |, as in float[b c] | None.", at)
        near = did_you_mean(word, dtypes.SPELLINGS) or " Leave the dtype out to allow any."
        raise self.error(f"Unknown dtype {word[:30]!r}.{near}", at)

    def _no_brackets(self, at: int | None = None) -> SpecError:
        if "[" in self.text:
            return self.error("Expected a dtype, or [ to open the shape.", at)
        dtype, shape = self.text_from(0) if at is None else "", self.text.strip()
        shape = " ".join(shape[len(dtype) :].strip(" ()").split()) or "..."
        near = f" Did you mean {dtype}[{shape}]?" if len(self.text) < 60 else ""
        return self.error(f"Expected [: a shape stands in square brackets.{near}", at)

    def _shape(self) -> tuple[tuple[Axis, ...], int | None]:
        if self.token != "[":
            raise self._no_brackets()
        self.take()
        axes: list[Axis] = []
        runs: list[int] = []
        while self.token != "]":
            if not self.token:
                raise self.error("Expected ] to close the shape.")
            at, axis = self.index, self._axis()
            if axis.many:
                if axis.takes_any_length and any(axes[i].takes_any_length for i in runs):
                    problem = "A shape has one ... or *#name at most, or it could be cut anywhere."
                    raise self.error(problem, at)
                runs.append(len(axes))
            axes.append(axis)
            if len(axes) - bool(runs) > MAX_RANK:
                raise self.error(f"A shape has at most {MAX_RANK} axes.", at)
            if self.token == ",":
                self.take()
        self.take()
        self._runs_at = tuple(runs) if len(runs) > 1 else ()
        return tuple(axes), runs[0] if runs else None

    def _axis(self) -> Axis:
        if self.token.isidentifier():
            following = self.following()
            if following == "=":  # a label, as in rows=3
                self.move_to(self.index + 2)
            elif following not in _CONTINUES_AN_AXIS and self.token.lower() not in ("_", "none"):
                return Axis(self.take())
        elif self.token.isdigit() and self.following() in ("]", ","):
            return Axis(self.whole_number("a size of at most 20 digits"))
        if self.accept("..."):
            return Axis(None, many=True)
        marks = ""
        while self.token in ("*", "#") and self.token not in marks:
            marks += self.take()
        many, at = "*" in marks, self.index
        if self.token.lower() in ("_", "none"):
            self.take()
            return Axis(None, many)
        if self.token == "-":
            if self.following() != "1":
                raise self.error("A size is not negative. To subtract, write a-b or a - b.")
            self.move_to(at + 2)
            return Axis(None, many)
        size = self.size(spaced=True)
        if many and isinstance(size, Read):
            size = size._replace(use="sizes")
        elif many and not isinstance(size, str):
            raise self.error("A * that starts an axis takes a name. To multiply, write a*b.", at)
        return Axis(size, many, "#" in marks)

    def device(self) -> NamedDevice | Read:
        if not self.token.isidentifier():
            raise self.error(f"Expected an argument, or a device: {', '.join(devices.KINDS)}.")
        if self.token.lower() not in devices.KINDS or self.following() == ".":
            read = self.path("device")
            if self.token == ":":
                near = did_you_mean(read.root, devices.KINDS)
                raise self.error(f"Unknown device {read.root!r}.{near}", self.index - 1)
            return read
        kind = self.take().lower()
        if not self.accept(":"):
            return NamedDevice(kind)
        if self.token == "-":
            raise self.error("Expected the device's number.")
        return NamedDevice(kind, self.whole_number("the device's number"))
