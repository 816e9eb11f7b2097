"""Running a program in one way, and comparing that with its plain run."""

import collections
import contextlib
import dataclasses
import functools
import gc
import threading
import warnings
from collections.abc import Callable

import tensor_contracts as tc
from tests.transparency import frameworks
from tests.transparency.snapshots import snapshot
from tests.transparency.ways import PLAIN, WAYS


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    watchable: bool = False  # its framework is one that `watch` serves
    faulty: bool = False  # it makes a NaN and goes on, so `watch` must warn and change nothing
    suspect: bool = False  # it has a silent fault, of which `watch` must warn in any mode
    unchecked: str = ""  # words of an UncheckedWarning that is right for it

    @property
    def name(self):
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"


class Programs(list):
    """The programs of one file. As a decorator it adds one, with any options of `Program`."""

    def __init__(self, **options):
        super().__init__()
        self._options = options

    def __call__(self, function=None, **options):
        if function is None:
            return functools.partial(self, **options)
        self.append(Program(function, **self._options, **options))
        return function


def cases(programs):
    """Each program with each way that serves it, by a name for the two."""
    pairs = ((program, way) for program in programs for way in WAYS if way.serves(program))
    return {f"{program.name}-{way.name}": (program, way) for program, way in pairs}


class Run:
    """What a program is given. The package's docstring says how to use it."""

    def __init__(self, way):
        self.way, self.record, self.was_watched = way, {}, False
        self._times_kept, self._counts = collections.Counter(), collections.Counter()
        self._subjects, self._added, self._activations = [], {}, []
        self._lock, self._trying_out = threading.Lock(), False

    def declare(self, subject, *specs, verify=None, **named):
        """`specs` and `named` go to `tc.contract`, and the dict `verify` to `tc.verify`."""
        before = set(getattr(subject, "__dict__", ()))
        declared = self.way.declare(subject, specs, named)
        # An instance has to keep its contract somewhere. Nothing may be added after this.
        self._added[id(declared)] = set(getattr(declared, "__dict__", ())) - before
        self._subjects.append(declared)
        self._trying_out = True
        self.way.try_out(declared, verify or {})
        self._trying_out = False
        return declared

    def watched(self, model, optimizer=None):
        self._subjects.append([model, optimizer])
        self.was_watched = True
        return self.way.around(model, optimizer)

    def keep(self, name, value):
        """A name may be used again, as in each step. The value is returned."""
        if not self._trying_out:
            self._times_kept[name] += 1
            self.record |= snapshot(value, f"{name} #{self._times_kept[name]}", self._added)
        return value

    def counter(self, name):
        """The calls that `verify` makes are not counted, since it is meant to run the model."""

        def count(*args, **kwargs):
            with self._lock:
                self._counts[name] += not self._trying_out

        return count

    def activation(self, tensor):
        if not self._trying_out:
            self._activations.append(frameworks.life_of(tensor))
        return tensor

    def end_step(self):
        self._activations = [is_alive for is_alive in self._activations if is_alive()]
        self.keep("activations alive after a step", len(self._activations))

    def finish(self):
        self.end_step()
        self.keep("attributes", self._subjects)
        self.keep("hook counts", dict(+self._counts))
        self.keep("random state", frameworks.random_state())
        self.keep("global state", frameworks.global_state())


@contextlib.contextmanager
def _without_collection():
    """An activation in a reference cycle holds its memory too, until some later collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_once(program, way):
    """The record of one run, and what was wrong with the run in itself."""
    run = Run(way)
    frameworks.reset()
    with (
        warnings.catch_warnings(record=True) as caught,
        tc.configure(mode=way.mode),
        _without_collection(),
    ):
        warnings.simplefilter("always")
        program.function(run)
        run.finish()
    wrong = _wrong_warnings(program, way, caught)
    if way.uses_watch and not run.was_watched:
        wrong.append("the program watched nothing")
    return run.record, wrong


def _wrong_warnings(program, way, caught):
    faults = [str(one.message) for one in caught if one.category is tc.ContractWarning]
    gaps = [str(one.message) for one in caught if one.category is tc.UncheckedWarning]
    wrong = [text for text in gaps if not (program.unchecked and program.unchecked in text)]
    if not ((program.faulty or program.suspect) and way.uses_watch):
        wrong += faults
    elif not faults:
        return ["the fault gave no warning"]
    return [f"warning: {text}" for text in wrong]


@functools.cache
def _plain_record(program):
    record, wrong = run_once(program, PLAIN)
    alive = [count for name, count in record.items() if name.startswith("activations alive")]
    assert not wrong and not any(alive), f"{program.name} fails by itself: {wrong or alive}"
    return record


def disturbances(program, way):
    """A line for each thing that differs from the plain run. An error of the program is raised."""
    plain = _plain_record(program)
    record, wrong = run_once(program, way)
    for name in {**plain, **record}:
        expected, found = plain.get(name, "nothing"), record.get(name, "nothing")
        if found != expected:
            wrong.append(f"{name}: {found}, and in the plain run {expected}")
    return wrong
