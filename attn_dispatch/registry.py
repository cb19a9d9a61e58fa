"""The backends that are known: ours, plugins, and those registered by hand."""

import importlib
import importlib.metadata
import pkgutil
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from attn_dispatch.backend import Backend
from attn_dispatch.call import Feature
from attn_dispatch.errors import ConfigError, choices, logger
from attn_dispatch.requirements import Rejection, Requirement

ENTRY_POINTS = "attn_dispatch.backends"
REFERENCE = "naive"

BackendClass = TypeVar("BackendClass", bound=type[Backend])

on_change: list[Callable[[], None]] = []
broken_plugins: dict[str, Rejection] = {}

# Replaced whole on each change, so that readers need no lock.
_backends: dict[str, Backend] = {}
_lock = threading.RLock()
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
    if not cls.__module__.startswith(ENTRY_POINTS):
        backends()  # ours come first, so that a clash is the newcomer's error
    with _lock:
        holder = type(_backends.get(backend.name, backend))
        # The same class again is a notebook cell that was run twice.
        if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {backend.name!r} is taken by {holder!r}")
        _backends = {**_backends, backend.name: backend}
    _changed()
    return cls


def unregister(name: str) -> None:
    global _backends
    with _lock:
        _backends = {known: backend for known, backend in _backends.items() if known != name}
    _changed()


def _changed() -> None:
    for listener in on_change:
        listener()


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
    with _lock:
        if not _discovery_began:
            _discovery_began = True
            _discover()
        return _backends


def _discover() -> None:
    package = importlib.import_module(ENTRY_POINTS)
    for module in pkgutil.iter_modules(package.__path__, f"{ENTRY_POINTS}."):
        importlib.import_module(module.name)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            loaded = entry.load()
            if isinstance(loaded, type):  # a module has registered its own classes
                register(loaded)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            broken_plugins[normalise(entry.name)] = Rejection("unavailable", entry.value, cause)
            logger.warning("the plugin %s (%s) did not load: %s", entry.name, entry.value, cause)


def reference() -> Backend:
    """The backend that defines what is right."""
    return backends()[REFERENCE]


def resolve(given: object, source: str) -> tuple[str, ...]:
    """Known names from a name, a comma-separated string or a sequence of those."""
    parts = [given] if isinstance(given, str) else given
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ConfigError(f"{source}: expected a backend's name or a list of them, got {given!r}")
    known = backends().keys() | broken_plugins.keys()
    names = [normalise(name) for part in parts for name in part.split(",") if name.strip()]
    for name in names:
        if name not in known:
            raise ConfigError(f"{source}: unknown backend {name!r}. {choices(name, known)}")
    return tuple(dict.fromkeys(names))
