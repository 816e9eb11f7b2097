"""The ways to run a program. Each must leave it as the plain way does."""

import contextlib
import inspect

import tensor_contracts as tc
from tensor_contracts.backends import registry
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.infer.recording.recorder import Recorder
from tensor_contracts.infer.recording.wrapper import recording


class Way:
    """The plain way, which uses nothing of the package."""

    name = "plain"
    mode = "raise"
    uses_contracts = uses_watch = False

    def serves(self, program):
        """Whether `program` is to be run in this way."""
        if self.uses_watch and not program.watchable:
            return False
        return not (program.faulty and self.uses_watch and self.mode == "raise")

    def declare(self, subject, specs, named):
        """What the program goes on with in place of `subject`."""
        return tc.contract(*specs, **named)(subject) if self.uses_contracts else subject

    def try_out(self, subject, options):
        """Do something with the declared `subject` before the program uses it."""

    def around(self, model, optimizer):
        """The context that the program trains in."""
        return tc.watch(model, optimizer) if self.uses_watch else contextlib.nullcontext()


class UnderContracts(Way):
    name = "contracts"
    uses_contracts = True


class UnderWatch(Way):
    name = "watch"
    uses_watch = True


class UnderBothWarning(Way):
    name = "warn"
    mode = "warn"
    uses_contracts = uses_watch = True


class UnderBothDeferring(Way):
    name = "defer"
    uses_contracts = uses_watch = True

    def serves(self, program):
        """TensorFlow's graphs always defer, and the way "warn" has them."""
        return super().serves(program) and not program.name.startswith(
            ("in_keras", "in_tensorflow")
        )

    def around(self, model, optimizer):
        return tc.watch(model, optimizer, defer=True)


class AfterVerify(UnderContracts):
    name = "verify"

    def try_out(self, subject, options):
        tc.verify(subject, **options)


class UnderRecord(Way):
    name = "record"

    def serves(self, program):
        return program.watchable

    def around(self, model, optimizer):
        """A program of JAX may watch a step, which has no layers."""
        return tc.record(model) if registry.layers_of(model) else super().around(model, optimizer)


class UnderInfer(Way):
    """Each plain function that would get a contract records its calls, as under the command."""

    name = "infer"

    def serves(self, program):
        return not program.faulty

    def declare(self, subject, specs, named):
        if not inspect.isfunction(subject):
            return subject
        declared = DeclaredFunction(subject, ContractArguments(implicit=True), False)
        return recording(declared, Recorder(declared.parameters))


PLAIN = Way()
WAYS = [UnderContracts(), UnderWatch(), UnderBothWarning(), UnderBothDeferring(), AfterVerify()]
WAYS += [UnderRecord(), UnderInfer()]
