"""Adding contracts to the source of one file. All else in it stays as it is, to the byte."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import PositionProvider

from tensor_contracts.infer.code.definitions import Definition
from tensor_contracts.infer.proposal import Proposal
from tensor_contracts.infer.writing.annotations import annotation, can_be_an_annotation
from tensor_contracts.infer.writing.imports import Imports, with_import
from tensor_contracts.infer.writing.printing import LINE_LENGTH, Code, contract_code, dataset_code

# To F722 a jaxtyping shape is a faulty annotation. RUF100 would object where that rule is off.
_FOR_LINTERS = "# ruff: noqa: F722, RUF100"


class NotEditable(Exception):
    """The file cannot be edited safely. The text says why."""


class Addition(NamedTuple):
    definition: Definition
    proposal: Proposal
    is_dataset: bool


class _Edit(NamedTuple):
    decorator: list[str]  # its lines
    annotations: dict[str, str]


def with_contracts(
    source: bytes, additions: Sequence[Addition], style: str, is_local: Callable[[str], bool]
) -> bytes:
    """`is_local` tells the project's own packages from those that are installed."""
    try:
        module = cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise NotEditable(f"LibCST cannot parse line {error.raw_line}") from None
    if module.bytes != source:
        raise NotEditable("LibCST would not write it back as it is")
    targets = [
        (x.definition.owner if x.is_dataset else None) or x.definition.node for x in additions
    ]
    imports = Imports(ast.parse(source), min(target.lineno for target in targets))
    edits = {
        target.lineno: _edit(addition, target.col_offset, style, imports)
        for target, addition in zip(targets, additions, strict=True)
    }
    module = cst.MetadataWrapper(module, unsafe_skip_copy=True).visit(_Decorating(edits, module))
    for line in imports.lines():
        module = with_import(module, line, is_local)
    if any(edit.annotations for edit in edits.values()) and b"F722" not in source:
        comment = cst.EmptyLine(comment=cst.Comment(_FOR_LINTERS))
        lines = list(module.header)
        at = max((i + 1 for i, line in enumerate(lines) if line.comment), default=0)
        module = module.with_changes(header=[*lines[:at], comment, *lines[at:]])
    # Only a literal can hold a character that the file's encoding lacks.
    return module.code.encode(module.encoding, "backslashreplace")


def _edit(addition: Addition, column: int, style: str, imports: Imports) -> _Edit:
    (definition, proposal, is_dataset), package = addition, imports.module("tensor_contracts", "tc")
    annotations: dict[str, str] = {}
    code: Code
    if is_dataset:
        code = dataset_code(proposal.returns, package)
    else:
        forms = {**proposal.forms, "return": proposal.returns}
        for name in _to_annotate(definition, proposal) if style == "jaxtyping" else ():
            is_optional = name in definition.defaults_to_none()
            draft = proposal.drafts[name]
            # A longer one would have to be broken into lines, which the decorator can be.
            text = annotation(draft, copy.deepcopy(imports), is_optional)
            if column + len(f"    {name}: {text}=None,") <= LINE_LENGTH:
                annotations[name] = annotation(draft, imports, is_optional)
                del forms[name]
        returns = forms.pop("return", "...")
        code = contract_code(forms, returns, definition.positional(), package)
    return _Edit(code.lines(LINE_LENGTH - column - len("@")), annotations)


def _to_annotate(definition: Definition, proposal: Proposal) -> list[str]:
    """What has a spec that jaxtyping can say, and no annotation yet."""
    bare = [one.arg for one in definition.parameters if one.annotation is None]
    declared = [name for name in bare if name in proposal.forms]
    if proposal.returns != "..." and definition.node.returns is None and not definition.yields():
        declared.append("return")
    return [name for name in declared if can_be_an_annotation(proposal.drafts[name])]


class _Decorating(cst.CSTTransformer):
    """Puts each decorator beneath those that are there, which may change the signature."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: dict[int, _Edit], module: cst.Module) -> None:
        self._edits, self._module = edits, module
        self._indents: list[str] = []

    def visit_IndentedBlock(self, node: cst.IndentedBlock) -> None:
        self._indents.append(self._module.default_indent if node.indent is None else node.indent)

    def leave_IndentedBlock(self, original_node: Any, updated_node: Any) -> Any:
        self._indents.pop()
        return updated_node

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> bool:
        return False

    def leave_FunctionDef(self, original_node: Any, updated_node: Any) -> Any:
        edit = self._edits.get(self.get_metadata(PositionProvider, original_node).start.line)
        if edit is None:
            return updated_node
        decorators = [*updated_node.decorators, cst.Decorator(self._expression(edit.decorator))]
        updated_node = updated_node.with_changes(decorators=decorators)
        return self._annotated(updated_node, edit.annotations) if edit.annotations else updated_node

    leave_ClassDef = leave_FunctionDef

    def _expression(self, lines: list[str]) -> cst.BaseExpression:
        """LibCST adds the indentation of the block to each line."""
        module = self._module
        depths = [(len(line) - len(line.lstrip())) // 4 for line in lines]
        indented = [
            module.default_indent * n + x.lstrip() for n, x in zip(depths, lines, strict=True)
        ]
        return cst.parse_expression(
            module.default_newline.join(indented), module.config_for_parsing
        )

    def _annotated(self, node: cst.FunctionDef, annotations: dict[str, str]) -> cst.FunctionDef:
        hints = {x: cst.Annotation(cst.parse_expression(text)) for x, text in annotations.items()}
        changes = {
            kind: [_with_hint(one, hints.get(one.name.value)) for one in getattr(node.params, kind)]
            for kind in ("posonly_params", "params", "kwonly_params")
        }
        node = node.with_changes(
            params=node.params.with_changes(**changes), returns=hints.get("return", node.returns)
        )
        return self._fitted(node)

    def _fitted(self, node: cst.FunctionDef) -> cst.FunctionDef:
        """With a parameter on each line, if the signature was one line and has grown too long."""
        bare = node.with_changes(decorators=(), leading_lines=(), lines_after_decorators=())
        header = self._module.code_for_node(bare.with_changes(body=cst.IndentedBlock([])))
        lines = header.splitlines()[:-1]  # without the body's "pass"
        if len(lines) > 1 or len("".join(self._indents) + lines[0]) <= LINE_LENGTH:
            return node
        inner = cst.SimpleWhitespace(self._module.default_indent)
        to_next = cst.ParenthesizedWhitespace(indent=True, last_line=inner)
        parameters = node.params
        every = [x for x in parameters.children if hasattr(x, "comma")]
        for at, old in enumerate(every):
            end = to_next if at + 1 < len(every) else cst.ParenthesizedWhitespace(indent=True)
            new = old.with_changes(comma=cst.Comma(whitespace_after=end))
            parameters = parameters.with_changes(**_replacing(parameters, old, new))
        return (
            node.with_changes(params=parameters, whitespace_before_params=to_next)
            if every
            else node
        )


def _with_hint(parameter: cst.Param, hint: cst.Annotation | None) -> cst.Param:
    if hint is None:
        return parameter
    spaced = parameter.equal if parameter.default is None else cst.AssignEqual()
    return parameter.with_changes(annotation=hint, equal=spaced)


def _replacing(parameters: cst.Parameters, old: Any, new: Any) -> dict[str, Any]:
    changes = {}
    for kind in (
        "posonly_params",
        "posonly_ind",
        "params",
        "star_arg",
        "kwonly_params",
        "star_kwarg",
    ):
        held = getattr(parameters, kind)
        if isinstance(held, Sequence):
            changes[kind] = [new if one is old else one for one in held]
        elif held is old:
            changes[kind] = new
    return changes
