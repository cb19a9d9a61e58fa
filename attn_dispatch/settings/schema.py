"""What the settings may hold, and errors that name the source, the key and what is allowed."""

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import platformdirs
import torch
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from attn_dispatch.contract import registry
from attn_dispatch.contract.call import Call, Feature
from attn_dispatch.contract.machine import Machine, parse_sm
from attn_dispatch.contract.registry import normalise
from attn_dispatch.errors import ConfigError, choices, reraise_interruption

PREFIX = "ATTN_DISPATCH_"

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp64", "float64", "double"), torch.float64),
}
_FLAGS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}

# Any one alternative must hold, and within it every comparison: [64, ">=128, <256"].
Bounds = tuple[tuple[tuple[str, int], ...], ...]


def parse_dtype(given: object) -> torch.dtype:
    """Read "bf16", "BFloat16" or "torch.bfloat16"."""
    return _pick(_DTYPES, str(given).lower().removeprefix("torch."))  # type: ignore[no-any-return]


def _pick(allowed: Mapping[str, Any], given: object) -> Any:
    word = normalise(str(given))
    if word not in allowed:
        raise ValueError(f"{given!r} is not allowed. {choices(word, allowed)}")
    return allowed[word]


def _word(*allowed: str) -> Callable[[object], Any]:
    return lambda given: _pick({word: word for word in allowed}, given)


def _each(parse: Callable[[Any], Any]) -> PlainValidator:
    """Accept one value or a list of them."""

    def parse_all(given: object) -> tuple[Any, ...]:
        values = given if isinstance(given, list | tuple) else [given]
        if not values:
            raise ValueError("an empty list matches nothing; give a value or drop the key")
        return tuple(map(parse, values))

    return PlainValidator(parse_all)


def _comparisons(number: Callable[[str], int]) -> Callable[[object], tuple[tuple[str, int], ...]]:
    def parse(given: object) -> tuple[tuple[str, int], ...]:
        parts = str(given).replace(" ", "").split(",")
        signs = [next((sign for sign in _OPERATORS if part.startswith(sign)), "") for part in parts]
        return tuple(
            (sign or "==", number(part.removeprefix(sign)))
            for sign, part in zip(signs, parts, strict=True)
        )

    return parse


def _count(text: str) -> int:
    # No leading zero: "2,048" must not pass as the two comparisons 2 and 048.
    if not re.fullmatch(r"0|[1-9]\d*(_\d+)*", text):
        raise ValueError(
            f"{text!r} is not a whole number. Allowed: 128, '>=2048', '>=64, <256', or a list"
        )
    return int(text)


def _length_comparisons(given: object) -> tuple[tuple[str, int], ...]:
    found = _comparisons(_count)(given)
    if len(found) > 1 and any(sign == "==" for sign, _ in found):
        raise ValueError(
            f"{given!r} can never hold. Write 16384 with no comma, or a list [64, 128]"
        )
    return found


def _folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in str(given):
        raise ValueError(f"expected a folder's path, got {given!r}")
    return Path(os.path.expanduser(given))


Names = Annotated[tuple[str, ...], PlainValidator(lambda given: registry.resolve(given, ""))]
Flag = Annotated[bool, PlainValidator(lambda given: _pick(_FLAGS, given))]
Size = Annotated[Bounds, _each(_length_comparisons)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def known_keys(cls) -> Sequence[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _checked_keys(cls, given: Any) -> Any:
        known = cls.known_keys()
        if not isinstance(given, Mapping):
            raise ValueError(f"expected a table of {', '.join(known)}; got {given!r}")
        table: dict[str, Any] = {}
        for key, value in given.items():
            name = normalise(str(key))
            if name not in known:
                raise ValueError(f"unknown key {key!r}. {choices(name, known)}")
            if name in table:
                raise ValueError(f"the key {name!r} is given twice")
            table[name] = value
        return {name: value for name, value in table.items() if value is not None}


_SIZES = ("heads", "kv_heads", "q_len", "kv_len", "head_dim", "value_dim", "block", "page_size")


class When(_Table):
    """The conditions of a rule. All that are given must hold. Each `Feature` is a flag too."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Flag]

    device: Annotated[tuple[str, ...], _each(_word("cpu", "cuda", "rocm", "mps", "xpu"))] = ()
    sm: Annotated[Bounds, _each(_comparisons(parse_sm))] = ()
    dtype: Annotated[tuple[Any, ...], _each(parse_dtype)] = ()
    batch: Size = ()
    heads: Size = ()
    kv_heads: Size = ()
    q_len: Size = ()
    kv_len: Size = ()
    head_dim: Size = ()
    value_dim: Size = ()
    block: Size = ()
    page_size: Size = ()
    causal: Flag | None = None
    training: Flag | None = None
    kind: Annotated[tuple[str, ...], _each(_word("softmax", "sparse", "linear", "gated"))] = ()

    @classmethod
    def known_keys(cls) -> Sequence[str]:
        return list(dict.fromkeys([*cls.model_fields, *map(str, Feature)]))

    def holds(self, call: Call, machine: Machine, causal: bool) -> bool:
        flags = (self.model_extra or {}).items()
        return (
            (not self.device or machine.platform in self.device)
            and _within(self.sm, machine.sm)
            and _within(self.batch, call.sequences or call.batch)
            and all(_within(getattr(self, size), getattr(call, size) or None) for size in _SIZES)
            and (not self.dtype or call.dtype in self.dtype)
            and (not self.kind or call.kind in self.kind)
            and self.causal in (None, causal)
            and self.training in (None, call.training)
            and all((feature in call.features) == is_wanted for feature, is_wanted in flags)
        )


def _within(bounds: Bounds, value: int | None) -> bool:
    if not bounds or value is None:
        return not bounds
    return any(all(_OPERATORS[sign](value, limit) for sign, limit in one) for one in bounds)


class Preference(_Table):
    """A rule of the config file."""

    when: When = When.model_construct()
    prefer: Names


class Settings(_Table):
    backend: Names = ()
    disable: Names = ()
    tune: Annotated[str, PlainValidator(_word("auto", "stored", "off"))] = "auto"
    strict: Flag = False
    cache_dir: Annotated[Path, PlainValidator(_folder)] = Field(
        default_factory=lambda: platformdirs.user_cache_path("attn-dispatch")
    )
    log: Annotated[str | None, PlainValidator(_word("debug", "info", "warning", "error"))] = None
    rules: tuple[Preference, ...] = ()

    _sources: dict[str, str] = {}
    _backend_outranks_disable: bool = False

    def source(self, key: str) -> str:
        """Where a setting came from."""
        return self._sources.get(key, "default")

    @property
    def backend_outranks_disable(self) -> bool:
        return self._backend_outranks_disable


def environment() -> dict[str, Any]:
    """The variables that are set and not empty, by key."""
    keys = {PREFIX + key.upper(): key for key in (*Settings.model_fields, "config")}
    del keys[PREFIX + "RULES"]
    ours = {name: text for name, text in os.environ.items() if name.upper().startswith(PREFIX)}
    for variable in ours:
        if variable.upper() not in keys:
            raise ConfigError(f"unknown variable {variable}. {choices(variable.upper(), keys)}")
    return {keys[name.upper()]: text.strip() for name, text in ours.items() if text.strip()}


class Layer(NamedTuple):
    """One source of settings."""

    values: Mapping[str, Any]
    name: Callable[[str], str]  # of a key here, for messages
    folder: Path = Path()  # that a relative cache_dir starts from


def merged(*layers: Layer) -> Settings:
    """Validate each layer; later ones win."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    strength: dict[str, int] = {}
    for rank, layer in enumerate(layers):
        parsed = _validated(layer)
        for key in parsed.model_fields_set:
            values[key], sources[key], strength[key] = getattr(parsed, key), layer.name(key), rank
        if "cache_dir" in parsed.model_fields_set:
            values["cache_dir"] = (layer.folder / parsed.cache_dir).absolute()
    settings = Settings.model_construct(**values)
    settings._sources = sources
    settings._backend_outranks_disable = strength.get("backend", 0) > strength.get("disable", 0)
    return settings


def _validated(layer: Layer) -> Settings:
    try:
        return Settings.model_validate(layer.values)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            if cause := problem.get("ctx", {}).get("error"):
                reraise_interruption(cause)
            steps = (
                f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]
            )
            message = problem["msg"].removeprefix("Value error, ").removeprefix(": ")
            if problem["type"] == "tuple_type":
                message = "expected a list of rules, each under a [[rules]] header"
            elif problem["type"] == "missing":
                message = f"is missing. Allowed: {', '.join(sorted(registry.backends()))}"
            lines.append(f"{layer.name(''.join(steps)[1:]).removesuffix(': ')}: {message}")
        raise ConfigError("\n".join(lines)) from None
