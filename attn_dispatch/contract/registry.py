"""The backends that are known: ours, plugins, and those registered by hand."""

import contextlib
import importlib
import importlib.metadata
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.call import Feature
from attn_dispatch.contract.locks import ForkSafeLock
from attn_dispatch.contract.requirements import Rejection, Requirement
from attn_dispatch.errors import ConfigError, choices, logger, reraise_interruption

ENTRY_POINTS = "attn_dispatch.backends"
REFERENCE = "naive"

BackendClass = TypeVar("BackendClass", bound=type[Backend])

on_change: list[Callable[[], None]] = []
unloaded: dict[str, Rejection] = {}  # the backends whose modules failed to import

# Replaced whole on each change, so that readers need no lock.
_backends: dict[str, Backend] = {}
_lock = ForkSafeLock()
_discovery_began = False


def normalise(name: str) -> str:
    """Letter case, spaces and `-` for `_` all mean the same."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def register(cls: BackendClass) -> BackendClass:
    """Class decorator that makes a `Backend` a candidate for every later call."""
    global _backends
    _validate(cls)
    backend = cls()
    backend.name = normalise(cls.name)
    backend.features = frozenset(cls.features)
    if not is_built_in(cls):
        backends()  # ours come first, so that a clash is the newcomer's error
    with _lock.current:
        holder = type(_backends.get(backend.name, backend))
        # The same class again is a notebook cell that was run twice.
        if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {backend.name!r} is taken by {holder!r}")
        _backends = {**_backends, backend.name: backend}
    for listener in on_change:
        listener()
    return cls


def is_built_in(cls: type[Backend]) -> bool:
    return cls.__module__.startswith(f"{ENTRY_POINTS}.")


def _validate(cls: type[Backend]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise TypeError(f"register takes a subclass of Backend, got {cls!r}")
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[\w.]+", normalise(name)):
        raise ValueError(f"{cls.__name__}.name must be a word such as 'my_kernel', got {name!r}")
    for attribute, kind in (("requires", Requirement), ("features", Feature)):
        items = getattr(cls, attribute)
        if not isinstance(items, Iterable) or not all(isinstance(item, kind) for item in items):
            raise TypeError(
                f"{cls.__name__}.{attribute} must be a collection of {kind.__name__}, got {items!r}"
            )


def backends() -> Mapping[str, Backend]:
    """Every backend, by name."""
    global _discovery_began
    with _lock.current:
        if not _discovery_began:
            _discovery_began = True
            try:
                _discover()
            except BaseException:  # an interruption must not leave half of them unknown
                _discovery_began = False
                raise
        return _backends


def _discover() -> None:
    package = importlib.import_module(ENTRY_POINTS)
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("_"):  # shared code, and no backend
            continue
        source = f"{ENTRY_POINTS}.{module.name}"
        with _loading(module.name, source):
            importlib.import_module(source)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        with _loading(normalise(entry.name), entry.value):
            loaded = entry.load()
            if isinstance(loaded, type):  # a module has registered its own classes
                register(loaded)


@contextlib.contextmanager
def _loading(name: str, source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reraise_interruption(error)
        if source == f"{ENTRY_POINTS}.{REFERENCE}":
            raise
        cause = f"{type(error).__name__}: {error}"
        unloaded[name] = Rejection("unavailable", source, cause)
        logger.warning("the backend %s (%s) did not load: %s", name, source, cause)


def reference() -> Backend:
    """The backend that defines what is right."""
    return backends()[REFERENCE]


def resolve(given: object, source: str) -> tuple[str, ...]:
    """Known names from a name, a comma-separated string or a sequence of those."""
    parts = [given] if isinstance(given, str) else given
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ConfigError(f"{source}: expected a backend's name or a list of them, got {given!r}")
    known = backends().keys() | unloaded.keys()
    names = [normalise(name) for part in parts for name in part.split(",") if name.strip()]
    for name in names:
        if name not in known:
            raise ConfigError(f"{source}: unknown backend {name!r}. {choices(name, known)}")
    return tuple(dict.fromkeys(names))
