"""Backends made of a forward and a backward kernel."""

import abc
import functools
from collections.abc import Callable, Sequence

from attn_dispatch.contract.autograd import AutogradJob, Backward, by_torch, joined
from attn_dispatch.contract.backend import Backend, Inputs, Outputs, Runner
from attn_dispatch.contract.call import Call

# A repair takes a call, and a way to prepare the rest of the chain for a call of its choosing.
# Where it is not needed it returns `inner(call)`, and so costs nothing at run time.
Repair = Callable[[Call, Callable[[Call], Runner]], Runner]


class KernelBackend(Backend):
    """Write `forward` and `backward`; autograd, second derivatives and compiled graphs follow.

    `backward` takes its weights from the output and LSE that it is given: the ring merges them.
    """

    repairs: Sequence[Repair] = ()  # differentiable, outermost first

    @abc.abstractmethod
    def forward(self, call: Call, inputs: Inputs) -> Outputs:
        """Run the kernel. Autograd does not watch. When training, return the LSE too."""

    def bind(self, call: Call) -> Runner:
        """Bind `forward` to a call. Override it to work out launch settings once."""
        return functools.partial(self.forward, call)

    def bind_backward(self, call: Call) -> Backward:
        """Likewise for `backward`."""
        return functools.partial(self.backward, call)

    def torch_differentiates(self, call: Call) -> bool:
        """Whether the output comes straight from one of torch's attention operators."""
        return False

    def run(self, call: Call, inputs: Inputs) -> Outputs:
        return self.prepare(call)(inputs)

    def prepare(self, call: Call) -> Runner:
        return _chain(self.repairs, self.differentiable, call)

    def has_backward(self, call: Call) -> bool:
        # `backward` undoes `forward` alone, so it serves calls that no repair has touched.
        return super().has_backward(call) and not self.needs_repair(call)

    def needs_repair(self, call: Call) -> bool:
        bare = functools.partial(self.forward, call)
        return _chain(self.repairs, lambda _: bare, call) is not bare

    def differentiable(self, call: Call) -> Runner:
        """`prepare`, for a call that needs no repair."""
        forward = self.bind(call)
        if not call.training:
            return forward
        join = by_torch if self.torch_differentiates(call) else joined
        return join(AutogradJob(self.name, call, forward, self.bind_backward(call)))


def _chain(repairs: Sequence[Repair], last: Callable[[Call], Runner], call: Call) -> Runner:
    return repairs[0](call, functools.partial(_chain, repairs[1:], last)) if repairs else last(call)
