"""The `tensor-contracts` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import inspect
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import tensor_contracts as tc
from tensor_contracts.integrations.cli_arguments import Misuse, load, sizes_from, spec_from

CLEAN, VIOLATIONS, MISUSE, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    try:
        words, program = _apart_from_program(list(sys.argv[1:] if argv is None else argv))
        given = argparse.Namespace(owns_process=argv is None, program=program)
        options = _parser().parse_args(words, given)
    except SystemExit as stop:
        return int(stop.code or CLEAN)
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except SystemExit as stop:  # its status may be 0, which would pass for "clean"
        traceback.print_exc()
        print(
            f"tensor-contracts: error: the target called sys.exit({stop.code!r})", file=sys.stderr
        )
        return MISUSE
    except Exception as error:
        # Any other status would pass for a verdict on the data or the model.
        if not isinstance(error, (Misuse, TypeError, ValueError)):
            traceback.print_exc()
        elif isinstance(error, Misuse) and error.__cause__ is not None:
            traceback.print_exception(error.__cause__)
        print(f"tensor-contracts: error: {error}", file=sys.stderr)
        return MISUSE
    return status


def _apart_from_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and those of the program that `infer` is to run."""
    at = words.index("--") if words[:1] == ["infer"] and "--" in words else len(words)
    return words[:at], words[at + 1 :]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensor-contracts",
        description="Watch a training script, write its contracts, or check a dataset or a model.",
        epilog="Exit status: 0 clean, 1 violations or findings, 2 misuse.",
    )
    version = importlib.metadata.version("tensor-contracts")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    where = "pkg.mod:name or file.py:name, of"

    watch = commands.add_parser(
        "watch",
        help="run a training script unchanged, and report its faults",
        usage="%(prog)s [options] (script.py | -m module) [arguments of the script]",
        epilog="Exit status: 1 on findings, 2 for misuse, or else the script's own.",
    )
    watch.add_argument(
        "--ignore", action="append", default=[], metavar="CHECKS", help="such as logits,mode"
    )
    watch.add_argument("--strict", action="store_true", help="stop the script at the first finding")
    watch.add_argument("--json", metavar="FILE", help="also write the findings to this file")
    watch.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    watch.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    watch.set_defaults(run=_watch)

    infer = commands.add_parser(
        "infer",
        help="run a program, and write contracts for the functions that it calls",
        usage="%(prog)s PACKAGE... [options] -- (script.py | -m module) [arguments of the script]",
        epilog="Exit status: 0 if done, 1 if the program or a write failed, 2 for misuse.",
    )
    infer.add_argument("packages", nargs="+", metavar="PACKAGE", help="a name to import, or a path")
    infer.add_argument("--write", action="store_true", help="apply the diff")
    infer.add_argument(
        "--style",
        type=str.lower,
        choices=("contract", "jaxtyping"),
        default="contract",
        help="specs in the decorator, or in annotations",
    )
    infer.set_defaults(run=_infer)

    audit = commands.add_parser("audit", help="read a whole dataset and report every bad sample")
    audit.add_argument("target", help=f"{where} a dataset, a loader or what makes one")
    audit.add_argument("--spec", help="a spec, a tuple or dict of them, or pkg.mod:name of one")
    audit.add_argument(
        "--against", metavar="TARGET", help="a second one, such as the validation set"
    )
    audit.add_argument("--workers", type=int, default=0, metavar="N", help="DataLoader workers")
    audit.add_argument("--limit", type=int, metavar="N", help="stop after N samples or batches")
    audit.add_argument("--json", action="store_true", help="print the report as JSON")
    audit.set_defaults(run=_audit)

    verify = commands.add_parser(
        "verify",
        help="run a model on inputs made from its contract",
        usage="%(prog)s target [options]",  # --sizes would swallow a target that came after it
    )
    verify.add_argument("target", help=f"{where} a function, a model or what makes one")
    verify.add_argument(
        "--sizes", nargs="+", action="extend", default=[], metavar="NAME=SIZE", help="fix sizes"
    )
    verify.add_argument("--backend", help="numpy, torch, tensorflow or jax")
    verify.add_argument("--independent", metavar="NAME", help="the axis whose samples must not mix")
    verify.add_argument("--causal", metavar="NAME", help="the axis along which nothing looks ahead")
    verify.add_argument(
        "--backward", action="store_true", help="gradients must be finite and reach every weight"
    )
    verify.set_defaults(run=_verify)
    return parser


def _watch(options: argparse.Namespace) -> int:
    from tensor_contracts.integrations.cli_watch import watch_script

    return watch_script(options)


def _infer(options: argparse.Namespace) -> int:
    from tensor_contracts.integrations.cli_infer import infer_contracts

    return infer_contracts(options)


def _audit(options: argparse.Namespace) -> int:
    from tensor_contracts.backends.datasets import ranks
    from tensor_contracts.data.audit.report import as_data

    with _printing_to_stderr() if options.json else contextlib.nullcontext():
        spec = None if options.spec is None else spec_from(options.spec)
        source = load(options.target)
        other = None if options.against is None else load(options.against)
        if other is None and options.against is not None:
            raise Misuse(f"--against takes a dataset or a loader, and {options.against} is None.")
        with _joined_ranks():
            source, other = _data(source, options.target), _data(other, options.against)
            report = tc.audit(
                source, spec, against=other, workers=options.workers, limit=options.limit
            )
            rank = ranks()[0]
    if rank == 0:
        print(json.dumps(as_data(report), indent=2) if options.json else report, flush=True)
    # torchrun ends every rank once one fails, which could be before the first has printed.
    return CLEAN if report.ok or rank else VIOLATIONS


def _data(target: Any, path: str) -> Any:
    """`target`, or the data that it makes. The audit calls a generator function for each pass."""
    holds_samples = any(hasattr(target.__class__, name) for name in ("__getitem__", "__iter__"))
    if inspect.isgeneratorfunction(target) and not _needs(target):
        return target
    is_factory = callable(target) and (inspect.isclass(target) or not holds_samples)
    return _made_by(target, path) if is_factory else target


def _verify(options: argparse.Namespace) -> int:
    from tensor_contracts.training.verify.target import contract_on

    sizes, target = sizes_from(options.sizes), load(options.target)
    is_factory = inspect.isfunction(target) and contract_on(target) is None
    if inspect.isclass(target) or (is_factory and not _needs(target)):
        target = _made_by(target, options.target)
    try:
        asked = ("backend", "independent", "causal", "backward")
        print(tc.verify(target, sizes=sizes, **{name: getattr(options, name) for name in asked}))
    except tc.ContractError as error:
        print(error)
        return VIOLATIONS
    return CLEAN


def _needs(factory: Any) -> str:
    """What a call with no arguments lacks."""
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        return str(error)
    except ValueError:  # it has no signature to tell by
        pass
    return ""


def _made_by(factory: Any, path: str) -> Any:
    if missing := _needs(factory):
        raise Misuse(f"{path} is {missing}. Name an instance, or a function that makes one.")
    try:
        return factory()
    except Exception as error:
        raise Misuse(f"calling {path} raised {type(error).__name__}: {error}") from error


def _joined_ranks() -> contextlib.AbstractContextManager[None]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return contextlib.nullcontext()
    from tensor_contracts.backends.torch.loaders import process_group

    return process_group()


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Whatever the user's code prints, in workers and C libraries too, stays out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


if __name__ == "__main__":
    sys.exit(main())
