"""Backends made to order, for tests of the dispatcher."""

import time

import attn_dispatch as ad
from attn_dispatch.contract import registry


def plugin(name, *, guess=1e-9, delay=0.0, effect=None, **attributes):
    """Register the reference under a new name. Returns the list of calls that it runs.

    `effect(call, outputs)` may raise, or return other outputs.
    """
    calls = []

    def run(self, call, inputs):
        calls.append(call)
        time.sleep(delay)
        outputs = registry.reference().run(call, inputs)
        return (effect and effect(call, outputs)) or outputs

    members = {"name": name, "features": set(ad.Feature), "estimate": lambda *_: guess, "run": run}
    ad.register(type(name, (ad.Backend,), members | attributes))
    return calls


def only(*names, **settings):
    """Disable every backend but these."""
    ad.configure(disable=sorted(registry.backends().keys() - set(names)), **settings)


def chosen(*tensors, **options):
    with ad.record() as decisions:
        ad.attention(*tensors, **options)
    return decisions[0].chosen
