"""The operators' arguments, and the layouts that tracing is promised for their results."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs
from attn_dispatch.contract.call import operand
from attn_dispatch.frontend.arguments import GatedOptions, LinearOptions, Options

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor[] others, str names, str wanted, str returned, "
    "int block, str? seqlens, SymInt? max_q, SymInt max_k, "
    "float dropout_p, bool is_causal, float? scale, str align, SymInt? left, SymInt? right, "
    "float? softcap, bool return_lse, bool linear, str? feature_map, bool normalize, float eps, "
    "bool gated, bool l2norm, str? mask_mod, str? score_mod, str? backend, str? enclosing"
)
LENGTHS = ("lengths0", "lengths1", "lengths2")


class Signature(NamedTuple):
    """The operators' arguments. A list of names is one string, with spaces between them."""

    query: Tensor
    key: Tensor
    value: Tensor
    others: list[Tensor]  # any operands, then those present of `LENGTHS`, "layout" and "nonce"
    names: str  # of `others`
    wanted: str  # the operands that need gradients
    returned: str  # the operands that come out as a state
    block: int
    seqlens: str | None
    max_q: int | None
    max_k: int
    dropout_p: float
    is_causal: bool
    scale: float | None
    align: str
    left: int | None
    right: int | None
    softcap: float | None
    return_lse: bool
    linear: bool
    feature_map: Literal["elu", "relu"] | None
    normalize: bool
    eps: float
    gated: bool
    l2norm: bool
    mask_mod: str | None
    score_mod: str | None
    backend: str | None
    enclosing: str | None  # only so that each `use_backend` block gets a graph of its own

    def tensors(self) -> dict[str, Tensor]:
        names = ("query", "key", "value", *self.names.split())
        return dict(zip(names, (self.query, self.key, self.value, *self.others), strict=True))

    def inputs(self) -> Inputs:
        """The tensors as backends take them, but for a block layout."""
        others = dict(zip(self.names.split(), self.others, strict=True))
        first, second, third = [others.pop(name, None) for name in LENGTHS]
        second = first if second is None and self.seqlens == "packed" else second
        seqlens = flat.seqlens_from((first, second, third), self.seqlens, self.max_q, self.max_k)
        others.pop("layout", None)
        others.pop("nonce", None)
        return Inputs(self.query, self.key, self.value, seqlens=seqlens).with_optional(others)

    def options(self, in_place: bool = False) -> Options:
        linear: LinearOptions | GatedOptions | None = None
        if self.gated:
            linear = GatedOptions(self.l2norm, bool(self.returned), in_place)
        elif self.linear:
            linear = LinearOptions(self.feature_map, self.normalize, self.eps, bool(self.returned))
        window = None if self.left is None and self.right is None else (self.left, self.right)
        return Options(
            self.dropout_p, self.is_causal, self.scale, True, "bhsd", self.align, window,
            self.softcap, self.return_lse, self.mask_mod, self.score_mod, linear,
        )  # fmt: skip

    def output_order(self) -> tuple[int, ...]:
        """The output's dimensions from outermost to innermost. It is its own inverse."""
        heads_inside = torch_private.surely(self.query.stride(1) < self.query.stride(2))
        return (0, 2, 1, 3) if heads_inside else (0, 1, 2, 3)


def blank_results(s: Signature, device: torch.device | str) -> list[Tensor]:
    """The forward operator's results, with the shapes and strides that tracing is promised."""
    given, sizes = s.tensors(), dict[str, int]()
    for name in ("query", "key", "value"):
        sizes = dict(zip(operand(name).order(), given[name].shape, strict=True)) | sizes
    is_packed = s.seqlens == "packed"
    sizes["sequences"] = given["lengths0"].shape[0] - 1 if is_packed else sizes["batch"]
    state = [tuple(sizes[dim] for dim in operand(name).order()) for name in s.returned.split()]
    rows = (s.value if s.gated else s.query).shape[:3]
    rest = (rows if s.return_lse or s.wanted else (0,), *state, (0,), (0,))[:3]
    wide = torch.promote_types(s.query.dtype, torch.float32)
    shape = (*rows, s.value.shape[3])
    output = torch.empty_permuted(shape, s.output_order(), dtype=s.query.dtype, device=device)
    return [output, *(torch.empty(size, dtype=wide, device=device) for size in rest)]


def blank_gradients(s: Signature, device: torch.device | str) -> list[Tensor]:
    given = s.tensors()
    return [torch.empty_like(given[name], device=device) for name in s.wanted.split()]


def conformed(x: Tensor | None, blank: Tensor, device: torch.device) -> Tensor:
    """`x` laid out as `blank`, a meta tensor; zeros if there is none."""
    shape, strides = blank.shape, blank.stride()
    given = x if x is not None and x.shape == shape else None
    if given is not None and given.dtype == blank.dtype and not given.storage_offset():
        dims = zip(shape, given.stride(), strides, strict=True)
        if given.stride() == strides or all(size == 1 or a == b for size, a, b in dims):
            return given
    fresh = torch.empty_strided(shape, strides, dtype=blank.dtype, device=device)
    if given is not None:
        return fresh.copy_(given)
    return fresh if 0 in shape else fresh.zero_()


def unshared(results: list[Tensor], given: Iterable[Tensor | None]) -> list[Tensor]:
    """An operator's results may share memory neither with its arguments nor with each other."""
    taken = {x.untyped_storage() for x in given if isinstance(x, Tensor)}
    for place, x in enumerate(results):
        if x.untyped_storage() in taken:
            results[place] = x.clone()
        taken.add(x.untyped_storage())
    return results
