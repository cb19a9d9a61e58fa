"""The workloads file: groups of named cases, each an attention call or a whole model."""

import fnmatch
import math
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from attn_dispatch.contract.call import Call, dtype_name
from attn_dispatch.errors import choices
from attn_dispatch.options.scaled import FLOAT8
from attn_dispatch.settings.schema import parse_dtype

CALL_MODES = ("forward", "backward")
FIRST_CALL = "first-call"
FIRST_GENERATE = "generate-first"
GENERATE_MODES = (FIRST_GENERATE, "generate-new", "generate-seen")
TRAIN_MODES = ("train-new", "train-seen")
MODEL_MODES = (*GENERATE_MODES, *TRAIN_MODES)
MAX_SCORES_A_HEAD = 2**38
MAX_ELEMENTS = 2**34
MAX_PICKABLE = 2**32  # blocks, summed over the queries that pick among them
SCORE_MODS = ("relative_bias", "forgetting")
# The key that a function cannot do without.
MOD_NEEDS = {
    "window": "reach", "neighbourhood": "reach", "block_diffusion": "span", "documents": "docs"
}  # fmt: skip
# The keys of a case that are fields of a `Call`.
FIELDS = {
    "dtype": "dtype", "dv": "value_dim", "train": "training", "causal": "is_causal",
    "align": "align", "window": "window", "softcap": "softcap",
}  # fmt: skip
_CALL = TypeAdapter(tuple[Call], config=ConfigDict(extra="forbid", arbitrary_types_allowed=True))


class UsageError(ValueError):
    """A file or an option that the user has to correct."""


Count = Annotated[int, Field(gt=0, strict=True)]
Reach = Annotated[int, Field(ge=0, strict=True)]
DTypeName = Annotated[str, BeforeValidator(lambda name: dtype_name(parse_dtype(str(name).strip())))]
Mod = Literal[
    "causal", "window", "prefix_lm", "documents", "neighbourhood", "block_diffusion",
    "relative_bias", "forgetting",
]  # fmt: skip


class Shape(NamedTuple):
    batch: Count
    heads: Count
    kv_heads: Count
    q_len: Count
    kv_len: Count
    head_dim: Count


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    dtype: DTypeName = "bfloat16"

    @property
    def torch_dtype(self) -> torch.dtype:
        return parse_dtype(self.dtype)


Spec = TypeVar("Spec", bound=_Spec)


class CallSpec(_Spec):
    """One attention call. docs/benchmark.md describes each key."""

    shape: Shape
    dv: Count | None = None
    train: bool = False
    causal: bool = False
    align: Literal["top_left", "bottom_right"] = "top_left"
    window: tuple[Reach, Reach] | None = None
    softcap: Annotated[float, Field(gt=0)] | None = None
    mask: Literal["key_padding", "causal_padded", "bias", "trainable_bias"] | None = None
    docs: Count | None = None
    block: Count | None = None
    density: Annotated[float, Field(gt=0, le=1)] | None = None
    pattern: Literal["bigbird", "longformer"] | None = None
    linear: bool = False
    decay: Literal["head", "feature"] | None = None
    delta: bool = False
    v_heads: Count | None = None
    state: bool = False
    sinks: bool = False
    page: Count | None = None
    beams: Count | None = None
    mod: Mod | None = None
    reach: Reach | None = None
    span: Count | None = None
    fresh: bool = False
    topk: Count | None = None
    shared: bool = False
    latent: bool = False
    cache: Literal["float8_e4m3fn", "float8_e5m2"] | None = None
    host: bool = False
    peers: bool = True
    recorded: dict[str, Any] = {}  # the fields of a `Call` that the keys above do not give

    @property
    def modes(self) -> tuple[str, ...]:
        return CALL_MODES if self.train else CALL_MODES[:1]

    @property
    def value_dim(self) -> int:
        return self.dv or self.shape.head_dim

    @property
    def gated(self) -> bool:
        return bool(self.decay or self.delta)

    @property
    def value_heads(self) -> int:
        return self.v_heads or self.shape.kv_heads

    @property
    def decays_a_head(self) -> int:
        """For each token."""
        return {None: 0, "head": 1, "feature": self.shape.head_dim}[self.decay]

    @property
    def layout_block(self) -> int | None:
        """`block`, where it is that of a layout and not of picks."""
        return None if self.topk else self.block

    @property
    def packed(self) -> bool:
        """Whether `docs` are passed as `Packed`, and not as a function."""
        return bool(self.docs and not self.mod)

    @property
    def has_score_mod(self) -> bool:
        return self.mod in SCORE_MODS

    @property
    def is_fresh(self) -> bool:
        return bool(self.fresh or self.topk)

    @property
    def pick_heads(self) -> int:
        return 1 if self.shared else self.shape.kv_heads

    @property
    def rows(self) -> int:
        """Query rows a head. Beams that share their keys count as rows."""
        return self.beams or self.shape.q_len

    @property
    def beyond_keys(self) -> bool:
        """Whether it computes anything else than the keys say."""
        if "scale" in self.recorded and self.recorded["scale"] != self.shape.head_dim**-0.5:
            return True
        return not self.recorded.keys() <= {"scale", "strides", "aligned", "square"}

    def call(self, device: str) -> Call:
        """The recorded call."""
        shape, recorded = self.shape, self.recorded
        reach = max(shape.q_len, shape.kv_len)
        fields = shape._asdict() | {field: getattr(self, key) for key, field in FIELDS.items()}
        fields |= {"device": device, "dtype": self.torch_dtype, "value_dim": self.value_dim}
        fields["window"] = self.window and [None if n >= reach else n for n in self.window]
        fields |= _with_dtypes(recorded)
        if isinstance(fields.get("linear"), dict):  # TOML has no null
            fields["linear"] = {"feature_map": None} | fields["linear"]
        if isinstance(fields.get("gated"), dict):
            fields["gated"] = _with_dtypes(fields["gated"])
        return _CALL.validate_python((fields,))[0]

    def uses(self, *options: str) -> list[str]:
        return [option for option in options if getattr(self, option)]

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        batch, heads, kv_heads, q_len, kv_len, head_dim = self.shape
        if heads % kv_heads:
            raise ValueError(f"{heads} query heads are not a multiple of {kv_heads} kv heads")
        square = self.uses("docs", "density", "pattern", "linear", "decay", "delta", "mod")
        if self.mask == "causal_padded":
            square.append("causal_padded")
        if square and q_len != kv_len:
            raise ValueError(f"{square[0]} needs equal lengths, got {q_len} and {kv_len}")
        if self.docs and (batch != 1 or self.docs > q_len):
            raise ValueError(f"docs={self.docs} needs a batch of 1 and as many tokens as docs")
        if self.beams and q_len != 1:
            raise ValueError(f"beams needs a query length of 1, got {q_len}")
        is_linear = self.linear or self.gated or self.recorded.keys() & {"linear", "gated"}
        keys = kv_len
        if self.mod == "window" and not self.peers:  # nobody then looks at the hidden pairs
            keys = min(keys, (self.reach or 0) + 1)
        if not is_linear and q_len * keys > MAX_SCORES_A_HEAD:
            raise ValueError(f"{q_len} by {keys} scores a head is over the limit of 2^38")
        tokens = batch * max(heads * self.rows, self.value_heads * kv_len)
        states = self.gated * (self.docs or batch) * self.value_heads * head_dim * self.value_dim
        if max(tokens * max(head_dim, self.value_dim), states) > MAX_ELEMENTS:
            raise ValueError(
                f"shape {list(self.shape)} is over the limit of 2^34 elements a tensor"
            )
        return self

    @model_validator(mode="after")
    def _check_gates(self) -> Self:
        _, heads, kv_heads, *_ = self.shape
        if not self.gated and (alone := self.uses("v_heads", "state")):
            raise ValueError(f"{alone[0]} needs decay or delta")
        if self.gated and heads != kv_heads:
            raise ValueError(f"gates need as many query as key heads, got {heads} and {kv_heads}")
        if self.value_heads % kv_heads:
            raise ValueError(f"v_heads={self.v_heads} is not a multiple of {kv_heads} key heads")
        return self

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        needed, length = MOD_NEEDS.get(self.mod or ""), self.shape.q_len
        if needed and getattr(self, needed) is None:
            raise ValueError(f'mod = "{self.mod}" needs {needed}')
        for key in ("reach", "span", "docs") if self.mod else ("reach", "span"):
            if key != needed and getattr(self, key) is not None:
                mods = " or ".join(f'"{mod}"' for mod, need in MOD_NEEDS.items() if need == key)
                raise ValueError(f"{key} goes with mod = {mods}")
        if self.mod == "neighbourhood" and math.isqrt(length) ** 2 != length:
            raise ValueError(f"a neighbourhood needs a length that is a square, got {length}")
        if self.mod == "block_diffusion" and length % 2:
            raise ValueError(f"block_diffusion needs an even length, got {length}")
        if self.fresh and not self.uses("mod", "topk", "block"):
            raise ValueError("fresh needs mod, topk or block")
        return self

    @model_validator(mode="after")
    def _check_picks_and_cache(self) -> Self:
        batch, _, _, q_len, kv_len, head_dim = self.shape
        if self.shared and not self.topk:
            raise ValueError("shared needs topk")
        if self.topk and q_len > kv_len:
            raise ValueError(f"topk needs a key for each query, got {kv_len} for {q_len}")
        blocks = max(-(-kv_len // (self.block or 1)), self.topk or 0)
        if self.topk and batch * self.pick_heads * q_len * blocks > MAX_PICKABLE:
            queries = batch * self.pick_heads * q_len
            raise ValueError(f"topk: {queries} rows of {blocks} blocks is over the limit of 2^32")
        if self.topk and (self.block or 1) > kv_len:
            raise ValueError(f"block={self.block} is more than the {kv_len} keys")
        if self.latent and self.value_dim > head_dim:
            raise ValueError(f"latent needs a dv of at most the head dim {head_dim}, got {self.dv}")
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        plain = ("window", "softcap", "mask", "sinks", "page", "beams")
        special = ("mod", "topk", "latent", "cache")
        of_softmax = (*plain, "block", *special)
        excluded = {
            "linear": (*of_softmax, "docs", "decay", "delta"),
            "decay": (*of_softmax, "recorded"),
            "delta": (*of_softmax, "recorded"),
            "page": ("train", "mask", "docs", "block", "beams"),
            "beams": ("causal", "window", "mask", "docs", "block"),
            "docs": ("mask", "block"),
            "recorded": ("sinks", "mask", "docs", "block", "linear", "page", "beams", *special),
            "mod": (*plain, "block", "topk"),
            "topk": (*plain, "docs", "density", "pattern"),
            "fresh": ("softcap", "sinks", "mask"),
            "cache": ("train", "beams"),
        }
        for option in self.uses(*excluded):
            if clash := self.uses(*excluded[option]):
                raise ValueError(f"{option} does not combine with {clash[0]}")
        if len(self.uses("density", "pattern")) != (1 if self.layout_block else 0):
            raise ValueError("a block-sparse case takes block, and one of density and pattern")
        for name in sorted(self.recorded.keys() & {"mask_mod", "score_mod"}):
            raise ValueError(f"a {name} cannot be made again: what it captured is not recorded")
        if self.recorded:
            call = self.call("cpu")
            if [len(s) for s in call.strides if min(s, default=0) >= 0] != [4, 4, 4]:
                raise ValueError("recorded.strides takes three lists of four strides")
        return self


def _with_dtypes(fields: dict[str, Any]) -> dict[str, Any]:
    def dtype(name: str, given: Any) -> torch.dtype:
        narrow = FLOAT8 if name in ("key_dtype", "value_dtype") else ()
        return next((x for x in narrow if given in (x, dtype_name(x))), None) or parse_dtype(given)

    return {name: dtype(name, v) if name.endswith("dtype") else v for name, v in fields.items()}


class ModelSpec(_Spec):
    """A causal language model of transformers, with random weights."""

    model: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)]
    config: dict[str, Any] = {}
    batch: Count
    prompt_tokens: Annotated[Count, Field(ge=32)] | None = None
    new_tokens: Count = 64
    train_tokens: Annotated[Count, Field(ge=32)] | None = None
    against: tuple[Literal["sdpa", "sdpa_no_cudnn", "eager"], ...] = ("sdpa", "sdpa_no_cudnn")
    repeats: Count = 3

    @property
    def modes(self) -> tuple[str, ...]:
        return GENERATE_MODES * bool(self.prompt_tokens) + TRAIN_MODES * bool(self.train_tokens)

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not self.modes:
            raise ValueError("a model case takes prompt_tokens, train_tokens or both")
        return self


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    spec: CallSpec | ModelSpec
    in_suite: bool = False


def load(path: Path | None = None) -> list[Case]:
    """The cases of a workloads file; by default, of the one that ships with the package."""
    source = path or resources.files("attn_dispatch.configs") / "workloads.toml"
    try:
        return _cases(tomllib.loads(source.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise UsageError(f"{source}: save it as UTF-8 ({error})") from None
    except (OSError, tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{source}: {error}") from None


def _cases(groups: dict[str, Any]) -> list[Case]:
    suite = groups.pop("suite") if isinstance(groups.get("suite"), list) else []
    for name in suite:
        if str(name) not in groups:
            raise UsageError(f"suite: {unknown('group', str(name), groups)}")
    cases: dict[str, Case] = {}
    for group, members in groups.items():
        if not isinstance(members, dict) or not all(isinstance(m, dict) for m in members.values()):
            raise UsageError(
                f"{group}: expected a [group] of lines like name = {{ shape = [...] }}"
            )
        for name, keys in members.items():
            if name in cases:
                raise UsageError(f"the case {name} is in both {cases[name].group} and {group}")
            cases[name] = Case(name, group, parse(keys, f"{group}.{name}"), group in suite)
    if not cases:
        raise UsageError("it holds no cases")
    return list(cases.values())


def parse(keys: dict[str, Any], where: str) -> CallSpec | ModelSpec:
    if keys.keys() & {"model", "config"}:
        return validated(ModelSpec, keys, where)
    return validated(CallSpec, keys, where)


def validated(kind: type[Spec], keys: dict[str, Any], where: str) -> Spec:
    """`where` starts the error message."""
    for key in keys:
        if key not in kind.model_fields:
            raise UsageError(f"{where}: {unknown('key', key, kind.model_fields)}")
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]
    if not problem["loc"]:
        raise UsageError(f"{where}: {problem['msg'].removeprefix('Value error, ')}")
    key = str(problem["loc"][0])
    need = problem["msg"].removeprefix("Value error, ")
    if key == "0":  # from `_CALL`
        raise UsageError(f"{where}: recorded.{problem['loc'][1]}: {need}")
    if key == "shape":
        need = f"expected six positive integers [{', '.join(Shape._fields)}]"
    raise UsageError(f"{where}: {key}: {need}, got {repr(keys[key]) if key in keys else 'nothing'}")


def unknown(what: str, name: str, known: Collection[str]) -> str:
    return f"unknown {what} {name!r}. {choices(name, known)}"


def matching(what: str, patterns: Sequence[str], known: Collection[str]) -> list[str]:
    """The names that shell-style patterns match, in the patterns' order. Each must match one."""
    found: list[str] = []
    for pattern in patterns:
        names = [n for n in known if n == pattern or fnmatch.fnmatch(n.lower(), pattern.lower())]
        if not names:
            raise UsageError(unknown(what, pattern, known))
        found += names
    return list(dict.fromkeys(found))


def select_cases(cases: Sequence[Case], names: Sequence[str], groups: Sequence[str]) -> list[Case]:
    """The named cases, then those of the named groups; all of them when nothing is named."""
    if not names and not groups:
        return list(cases)
    members: dict[str, list[str]] = {}
    for case in cases:
        members.setdefault(case.group, []).append(case.name)
        if case.in_suite:
            members.setdefault("suite", []).append(case.name)
    by_name = {case.name: case for case in cases}
    chosen = matching("case", names, by_name)
    chosen += [name for group in matching("group", groups, members) for name in members[group]]
    return [by_name[name] for name in dict.fromkeys(chosen)]
