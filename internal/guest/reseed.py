"""Gives each clone of a VM its own random numbers. Installed by openenvvm.

Python loads this as `sitecustomize`. It notes which generators were seeded from
the system's entropy, and seeds those again when the agent signals after a
restore. A generator that was seeded on purpose keeps its stream, unless the
clone is a fork that is to go its own way.

It runs at the start of every Python in the guest, back to 3.7, so it imports
next to nothing until it is needed.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

# These are repeated in python.go.
SIGNALS = PREPARE, RESEED_UNSEEDED, RESEED_ALL, RESEED_NONE = 60, 61, 62, 63
ANSWER_SOCKET = "\0openenvvm-reseed"

# How many recent states or seeds are remembered, so that memory stays flat.
REMEMBERED = 256


def remember(recent: dict[int, None], value: int) -> None:
    recent[value] = None
    if len(recent) > REMEMBERED:
        recent.pop(next(iter(recent)), None)


class Stdlib:
    """Follows `random` and every `random.Random`, through their seed and state methods."""

    def __init__(self, random: ModuleType) -> None:
        import functools
        import weakref

        self.seed = seed = random.Random.seed
        getstate, setstate = random.Random.getstate, random.Random.setstate
        self.unseeded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.all: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Libraries save the state, seed for a moment and put the state back.
        saved_states: dict[int, None] = {}

        @functools.wraps(seed)
        def noting_seed(self_: Any, a: Any = None, version: int = 2) -> None:
            seed(self_, a, version)
            self.note(self_, a is None)

        @functools.wraps(getstate)
        def noting_getstate(self_: Any) -> Any:
            state = getstate(self_)
            if id(self_) in self.unseeded:
                remember(saved_states, hash(state[1]))
            return state

        @functools.wraps(setstate)
        def noting_setstate(self_: Any, state: Any) -> None:
            setstate(self_, state)
            self.note(self_, hash(tuple(state[1])) in saved_states)

        shared = random._inst
        for method in (noting_seed, noting_getstate, noting_setstate):
            setattr(random.Random, method.__name__, method)
            setattr(random, method.__name__, getattr(shared, method.__name__))
        self.note(shared, True)
        # Python itself reseeds the shared generator in a forked child.
        os.register_at_fork(after_in_child=lambda: self.note(shared, True))

    def note(self, generator: Any, from_entropy: bool) -> None:
        self.all[id(generator)] = generator
        if from_entropy:
            self.unseeded[id(generator)] = generator
        else:
            self.unseeded.pop(id(generator), None)

    def prepare(self) -> None:
        pass

    def reseed(self, everything: bool) -> None:
        for generator in list((self.all if everything else self.unseeded).values()):
            self.seed(generator)


class Numpy:
    """Follows numpy's generators, whose types cannot be patched, by the entropy that they draw."""

    def __init__(self, bit_generator: Any) -> None:
        self.module = bit_generator
        self.drawn: dict[int, None] = {}
        # All that existed at the snapshot, and those of them that came from entropy.
        self.frozen: list[Any] = []
        self.sequences: list[Any] = []
        self.generators: list[Any] = []
        # Entropy drawn here ends in this mark, so no list of it has to grow.
        self.mark = int.from_bytes(os.urandom(4), "big")
        randbits = bit_generator.randbits

        def marking_randbits(bits: int) -> int:
            entropy: int = randbits(bits) >> 32 << 32 | self.mark
            remember(self.drawn, entropy)
            return entropy

        bit_generator.randbits = marking_randbits

    def from_entropy(self, sequence: Any) -> bool:
        entropy = getattr(sequence, "entropy", None)
        return isinstance(entropy, int) and entropy & 0xFFFFFFFF == self.mark

    def twister_keys(self) -> set[bytes]:
        """Return the early states of the twisters that recent entropy would seed.

        The legacy `seed()` forgets what it was given, so its state is all there is to go by.
        """
        keys = set()
        for entropy in list(self.drawn):
            twister = sys.modules["numpy.random"].MT19937(entropy)
            for _ in range(REMEMBERED):
                keys.add(twister.state["state"]["key"][1:5].tobytes())
                twister.random_raw(624, output=False)
        return keys

    def find(self) -> list[Any]:
        """Return the generators and seeds that the collector has not been told to leave alone."""
        import gc

        kinds = (self.module.BitGenerator, self.module.SeedSequence, sys.modules["numpy.random"].RandomState)
        return [item for item in gc.get_objects() if issubclass(type(item), kinds)]

    def prepare(self) -> None:
        random = sys.modules["numpy.random"]
        self.frozen = found = self.find()
        bit_generators = [item for item in found if isinstance(item, self.module.BitGenerator)]
        self.generators = [item for item in bit_generators if self.from_entropy(item._seed_seq)]
        legacy = [item for item in bit_generators if item._seed_seq is None and isinstance(item, random.MT19937)]
        if legacy:
            keys = self.twister_keys()
            self.generators += [item for item in legacy if item.state["state"]["key"][1:5].tobytes() in keys]

        owned = {id(item._seed_seq) for item in self.generators}
        self.sequences = [item for item in found if self.from_entropy(item) and id(item) not in owned]
        self.drop_spare_normals(found, self.generators)

    def drop_spare_normals(self, found: list[Any], generators: list[Any]) -> None:
        """A RandomState keeps the second of each pair of normal numbers for later."""
        for item in found:
            if isinstance(item, sys.modules["numpy.random"].RandomState) and item._bit_generator in generators:
                if item.get_state(legacy=False)["has_gauss"]:
                    item.standard_normal()

    def reseed(self, everything: bool) -> None:
        sequences, generators = self.sequences, self.generators
        if everything:
            found = self.frozen + self.find()
            sequences = [item for item in found if isinstance(item, self.module.SeedSequence)]
            generators = [item for item in found if isinstance(item, self.module.BitGenerator)]
            self.drop_spare_normals(found, generators)
        for sequence in sequences:
            sequence.__init__(spawn_key=sequence.spawn_key, pool_size=sequence.pool_size)
        for generator in generators:
            generator.__init__()


class Torch:
    """Follows torch's default generator, which tells the seed that it last got."""

    def __init__(self, torch: Any) -> None:
        self.generator = torch.default_generator
        self.entropy = self.generator.initial_seed()
        seed = torch.seed

        def noting_seed() -> Any:
            self.entropy = seed()
            return self.entropy

        noting_seed.__doc__ = seed.__doc__
        torch.seed = torch.random.seed = noting_seed

    def prepare(self) -> None:
        pass

    def reseed(self, everything: bool) -> None:
        if everything or self.generator.initial_seed() == self.entropy:
            # Its own seed() may read a generator that was opened before the snapshot.
            self.entropy = int.from_bytes(os.urandom(7), "big")
            self.generator.manual_seed(self.entropy)


WATCHED: dict[str, Callable[[Any], Stdlib | Numpy | Torch]] = {
    "random": Stdlib,
    "numpy.random.bit_generator": Numpy,
    "torch": Torch,
}
followers: list[Stdlib | Numpy | Torch] = []


def follow(module: ModuleType) -> None:
    try:
        followers.append(WATCHED[module.__name__](module))
    except AttributeError:
        pass  # the program's own module of that name


class Finder:
    """An import hook that changes nothing but to follow the watched modules once they have run."""

    def __init__(self) -> None:
        self.finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in WATCHED or name in self.finding:
            return None
        self.finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self.finding.discard(name)
        loader: Any = spec and spec.loader
        # Only a loader that serves this one file may be changed.
        if getattr(loader, "name", None) == name:
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                run(module)
                follow(module)

            loader.exec_module = exec_module
        return spec


def on_signal(number: int, _frame: Any) -> None:
    import gc

    failure = ""
    if number == PREPARE:
        gc.unfreeze()
        gc.collect()
    for follower in followers if number != RESEED_NONE else []:
        try:
            follower.prepare() if number == PREPARE else follower.reseed(number == RESEED_ALL)
        except Exception as error:  # it would otherwise surface in the program, anywhere
            failure = repr(error)
    if number == PREPARE:
        # A collection writes to every object, so each clone would copy the whole heap.
        gc.freeze()
    # OpenSSL keeps a generator too, and clones must not send the same TLS secrets.
    if number != PREPARE and "_ssl" in sys.modules:
        sys.modules["_ssl"].RAND_add(os.urandom(32), 32)

    import _socket

    answer = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        answer.sendto(bytes([number]) + failure.encode()[:1000], ANSWER_SOCKET)
    except OSError:
        pass  # the agent gives up on its own
    finally:
        answer.close()


def run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have found without this one."""
    machinery = sys.modules["_frozen_importlib_external"]
    lib = os.path.dirname(os.path.dirname(__file__))
    beside = os.path.join(lib, "sitecustomize.py")
    if os.path.exists(beside):
        spec = machinery.spec_from_file_location(__name__, beside)
    else:
        spec = machinery.PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != lib])
    if spec is not None and spec.loader is not None and spec.origin != __file__:
        sys.modules[__name__] = module = sys.modules["_frozen_importlib"].module_from_spec(spec)
        spec.loader.exec_module(module)


def install() -> None:
    for name in WATCHED:
        if name in sys.modules:
            follow(sys.modules[name])
    sys.meta_path.insert(0, Finder())
    try:
        for number in SIGNALS:
            _signal.signal(number, on_signal)
    except ValueError:
        pass  # a subinterpreter
    run_hidden_sitecustomize()


install()
