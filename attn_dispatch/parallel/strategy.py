"""Choosing between the ring and the all-to-all.

Every rank must choose alike, so the estimates are for a nominal machine and nothing is timed.
"""

import functools
import logging
from types import ModuleType

from attn_dispatch.contract import roofline
from attn_dispatch.contract.call import (
    GATED_FEATURES,
    LINEAR_FEATURES,
    SOFTMAX_FEATURES,
    Call,
    Feature,
)
from attn_dispatch.contract.machine import Machine
from attn_dispatch.contract.requirements import Rejection
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.errors import ConfigError, NoBackendError, choices, logger
from attn_dispatch.parallel import all_to_all, gated, linear, ring
from attn_dispatch.parallel.job import ShardedJob

STRATEGIES = {"all_to_all": all_to_all, "ring": ring, "state": linear}
CHOOSABLE = ("auto", "all_to_all", "ring")

OPERATIONS_PER_SECOND = 6e14  # an H100 in attention
LINK_BYTES_PER_SECOND = 5e10  # 400 Gb/s
RING_OVERHEAD = 1.08  # merges and shorter kernels

_ANY = {Feature.EMPTY, Feature.TRANSFORM}
# A piece of these cannot be told where it lies in the whole, or be drawn again for its gradient.
_OF_THE_WHOLE = {Feature.BLOCK_SPARSE, Feature.PACKED, Feature.KV_LENGTHS, Feature.ALIBI}
FEATURES = {
    "all_to_all": SOFTMAX_FEATURES | _ANY,
    "ring": SOFTMAX_FEATURES - _OF_THE_WHOLE - {Feature.DROPOUT} | _ANY,
    "state": (LINEAR_FEATURES | GATED_FEATURES) - {Feature.PACKED} | _ANY,
}


def module_of(strategy: str, call: Call) -> ModuleType:
    """It has the strategy's `attention` and `bytes_sent`."""
    return gated if call.gated else STRATEGIES[strategy]


def checked_strategy(given: object) -> str:
    name = str(given).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in CHOOSABLE:
        raise ConfigError(f"strategy: unknown name {given!r}. {choices(name, CHOOSABLE)}")
    return name


def decide(job: ShardedJob, strategy: str, machine: Machine) -> Decision:
    reasons = {name: tuple(_rejections(name, job.call, job.ranks)) for name in STRATEGIES}
    able = [name for name in STRATEGIES if not reasons[name]]
    sent = {name: module_of(name, job.call).bytes_sent(job) for name in able}
    seconds = {name: _seconds(name, job, count) for name, count in sent.items()}
    eligible = dict(sorted(seconds.items(), key=lambda item: item[1]))
    forced = strategy != "auto" and not (job.call.linear or job.call.gated)
    chosen = strategy if forced else next(iter(eligible), None)
    traffic = ", ".join(f"{count:,} by {name}" for name, count in sent.items()) or "nothing"
    return Decision(
        chosen=chosen if chosen in eligible else None,
        because="forced" if forced else "estimated",
        eligible=eligible,
        rejected={name: found for name, found in reasons.items() if found},
        measured=frozenset(),
        call=job.call,
        machine=machine,
        note=f"{job.ranks} ranks; bytes that one sends: {traffic}",
    )


@functools.lru_cache(maxsize=1024)
def decide_to_run(job: ShardedJob, strategy: str, machine: Machine) -> Decision:
    """`decide`, logged once, or an error if nothing can be chosen."""
    decision = decide(job, strategy, machine)
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", decision.summary())
    if decision.chosen is None:
        scope = (
            f"strategy {strategy!r} cannot" if decision.because == "forced" else "no strategy can"
        )
        raise NoBackendError(f"{scope} serve {decision}")
    return decision


def _rejections(name: str, call: Call, ranks: int) -> list[Rejection]:
    if (name == "state") != bool(call.linear or call.gated):
        kinds = ("linear attention", "softmax attention")
        return [Rejection("feature", *(kinds if name == "state" else kinds[::-1]))]
    if call.gated and call.seqlens:
        fix = "in place of seqlens, give each sequence's first token a decay of -inf"
        return [Rejection("feature", "a call without packed", "packed", fix)]
    if refused := sorted(call.features - FEATURES[name]):
        return [Rejection("feature", f"a call without {item}", item.value) for item in refused]
    if name == "all_to_all" and call.heads < ranks:
        return [Rejection("heads", f"a head for each of {ranks} ranks", f"{call.heads} heads")]
    if name == "state" and call.is_causal and call.q_len != call.kv_len:
        lengths = f"{call.q_len} and {call.kv_len}"
        return [Rejection("seqlen", "as many queries as keys when causal", lengths, "pass a state")]
    return []


def _seconds(name: str, job: ShardedJob, sent: int) -> float:
    """The busiest rank's forward pass."""
    call = job.call
    whole = roofline.operations(call) / OPERATIONS_PER_SECOND
    transfer = sent / LINK_BYTES_PER_SECOND
    if name == "ring":
        return max(RING_OVERHEAD * whole / job.ranks, transfer)
    if name == "all_to_all":
        return whole * -(-call.heads // job.ranks) / call.heads + transfer
    passes = 3 if Feature.BETA in call.features else 2
    return passes * whole / job.ranks + transfer
