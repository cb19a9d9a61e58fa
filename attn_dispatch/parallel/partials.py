"""Attention over some of the keys: adding it to a running result, and its gradients."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import torch_private
from attn_dispatch.api import Names, attend_sorted
from attn_dispatch.contract import flat
from attn_dispatch.contract.backend import Inputs, Outputs
from attn_dispatch.contract.call import Call
from attn_dispatch.contract.kernel_backend import KernelBackend
from attn_dispatch.contract.machine import installed
from attn_dispatch.contract.parts import part_of
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.plans import CallPlan, forced_by, keep, key_of, plans
from attn_dispatch.errors import logger, reraise_interruption
from attn_dispatch.frontend.arguments import Options
from attn_dispatch.merge import merge

Fold = Callable[[Tensor, Tensor, Tensor, Tensor], None]


def fold(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """`merge` a part into a running output and LSE, which are float32 or wider, in place."""
    fused = output.is_cuda and output.dtype == torch.float32 and output.numel()
    (_fused_fold(output.device) if fused else plain_fold)(output, lse, part, part_lse)


def plain_fold(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    merged, total = merge([output, part.to(output.dtype)], [lse, part_lse.to(lse.dtype)])
    output.copy_(merged)
    lse.copy_(total)


@functools.cache
def _fused_fold(device: torch.device) -> Fold:
    """The one-pass kernel, if Triton is here and can build it."""
    if not installed("triton"):
        return plain_fold
    try:
        from attn_dispatch.parallel.fold_kernel import fused_fold

        output, part = torch.zeros(2, 1, 1, 1, 16, dtype=torch.float32, device=device)
        fused_fold(output, output.sum(3), part, part.sum(3))
    except Exception as error:
        reraise_interruption(error)
        logger.warning("the ring merges in plain PyTorch, since Triton failed: %r", error)
        return plain_fold
    return fused_fold


def _finite(lse: Tensor) -> Tensor:
    """A row with no key has no weights whatever its LSE is, unless that is `-inf`."""
    return lse.masked_fill(lse == -math.inf, 0)


class Merged(NamedTuple):
    """The result over all the keys, and its gradients."""

    output: Tensor
    lse: Tensor
    output_grad: Tensor
    lse_grad: Tensor | None

    def rows(self, queries: range) -> "Merged":
        output, lse, output_grad = (part_of(x, 2, queries) for x in self[:3])
        lse_grad = None if self.lse_grad is None else part_of(self.lse_grad, 2, queries)
        return Merged(output, _finite(lse), output_grad, lse_grad)

    def sinks_gradient(self, sinks: Tensor) -> Tensor:
        weights = (sinks[:, None] - _finite(self.lse)).exp()
        return (weights * self._slope(-self.output.to(self.lse.dtype))).sum((0, 2))

    def gradients(self, x: Inputs, options: Options, backend: Names, bias_grad: bool) -> flat.Named:
        """What the keys of `x` add to the gradients.

        A backward kernel takes its weights from the LSE that it is given. With the merged output
        and LSE in place of its own, it computes exactly this share.
        """
        asked = options._replace(return_lse=self.lse_grad is not None)
        wanted = ("query", "bias") if bias_grad else ("query",)
        key = key_of(x, asked, backend), wanted
        plan = plans.get(key) or keep(key, CallPlan(x, asked, forced_by(backend), wanted))
        if not (isinstance(plan.backend, KernelBackend) and plan.has_backward):
            return self._by_autograd(plan.choice.call, x, options, backend)
        output, grad = (_laid_out_as(x.query, t) for t in (self.output, self.output_grad))
        lse_grad = None if self.lse_grad is None else self.lse_grad.contiguous()
        outputs = Outputs(output, self.lse.contiguous())
        return plan.backend.backward(
            plan.choice.call, x, outputs, Outputs(grad, lse_grad)
        ).by_name()

    def _by_autograd(self, call: Call, x: Inputs, options: Options, backend: Names) -> flat.Named:
        """For any other backend: run the part again, and differentiate its merge by hand."""
        with torch_private.autograd_restored():
            leaves = trial.as_leaves(call, x)
            part, part_lse = attend_sorted(leaves, options, backend)
        weight = (part_lse - self.lse).exp()
        grad = (self.output_grad * weight[..., None]).to(part.dtype)
        lse_grad = weight * self._slope(part.to(weight.dtype) - self.output)
        return flat.gradients((part, part_lse), leaves.operands(), (grad, lse_grad))

    def _slope(self, departure: Tensor) -> Tensor:
        """The loss's slope in a part's weight, given how its output departs from the merged one."""
        slope = (departure * self.output_grad).sum(3)
        return slope if self.lse_grad is None else slope + self.lse_grad


def _laid_out_as(query: Tensor, x: Tensor) -> Tensor:
    """Dense, and ordered as a kernel's own output would be: cuDNN's plans take that for granted."""
    order = sorted(range(3), key=query.stride, reverse=True)
    blank = torch.empty_permuted(x.shape, (*order, 3), dtype=x.dtype, device=x.device)
    return x if x.stride() == blank.stride() and x.data_ptr() % 16 == 0 else blank.copy_(x)
