"""`parallel.attention()` and `parallel.explain()`."""

import dataclasses
from typing import Any, Literal

import torch

from attn_dispatch import torch_private
from attn_dispatch.api import Arguments, arguments_of
from attn_dispatch.contract.machine import machine_of
from attn_dispatch.dispatch.decision import Decision
from attn_dispatch.dispatch.listeners import listeners
from attn_dispatch.frontend.arguments import checked_count
from attn_dispatch.frontend.arrange import restore
from attn_dispatch.options.linear import Gated
from attn_dispatch.parallel.agreement import agree, fact, length_of
from attn_dispatch.parallel.peers import Group, Peers
from attn_dispatch.parallel.strategy import checked_strategy, decide, decide_to_run, module_of
from attn_dispatch.parallel.whole import checked, checked_lengths, sharded
from attn_dispatch.parallel.zigzag import Zigzag, zigzag_of

Strategy = Literal["auto", "all_to_all", "ring"]


def attention(
    *arguments: Any,
    group: Group = None,
    strategy: Strategy = "auto",
    unchecked_length: int | None = None,
    **keywords: Any,
) -> Any:
    """`attn_dispatch.attention()` on a sequence that `shard()` has cut across a group.

    Every rank calls it, and later its backward pass. `query`, `key`, `value` and the gates of
    a `Gated` are this rank's shards, and so are the output and the LSE. All other arguments
    describe the whole sequence and are the same on every rank; their gradients are this rank's
    share, to be summed.

    Args:
        group: A process group or one dimension of a `DeviceMesh`. None is the default group.
        strategy: "all_to_all" trades sequence for heads, and "ring" sends the keys round. Linear
            attention exchanges only its state, whatever is named.
        unchecked_length: The length of the whole query and key. Given this, the ranks do not
            compare their calls, and may hang if they differ.
    """
    run = torch_private.outside_dynamo(_run) if torch.compiler.is_compiling() else _run
    return run(arguments, keywords, group, strategy, unchecked_length)


def explain(*arguments: Any, ranks: int, strategy: Strategy = "auto", **options: Any) -> Decision:
    """The strategy that `ranks` ranks would choose, and why. It needs no process group.

    The other arguments are those of `attn_dispatch.attention()` for the whole sequence. Meta
    tensors will do.
    """
    if checked_count("ranks", ranks) == 0:
        raise ValueError("ranks must be at least 1, got 0")
    given = arguments_of(*arguments, **options)
    job = checked(given, checked_lengths(given), int(ranks)).job
    return decide(job, checked_strategy(strategy), machine_of(given["query"].device))


def _run(
    arguments: tuple[Any, ...],
    keywords: Arguments,
    group: Group,
    strategy: str,
    unchecked_length: int | None,
) -> Any:
    given, peers = arguments_of(*arguments, **keywords), Peers(group)
    if unchecked_length is None:
        lengths = _agreed_lengths(given, strategy, peers)
    else:
        lengths = _trusted_lengths(
            given, checked_count("unchecked_length", unchecked_length), peers
        )
    job, shards, frame, options = checked(given, lengths, peers.size)
    decision = decide_to_run(job, checked_strategy(strategy), machine_of(given["query"].device))
    for decisions in listeners.get():
        decisions.append(decision)
    assert decision.chosen is not None
    outputs = module_of(decision.chosen, job.call).attention(job, shards, peers)
    return restore(frame, options, outputs)


def _agreed_lengths(given: Arguments, strategy: str, peers: Peers) -> list[int]:
    # Nothing is checked before the ranks have met. After that, any error arises on all alike.
    home, shards = getattr(given["query"], "device", None), sharded(given)
    facts = {"the function": "attention", "strategy": fact(strategy, home)}
    for name, value in given.items():
        if isinstance(value, Gated):
            facts |= {"linear.decay": "None", "linear.beta": "None"}
            value = dataclasses.replace(value, decay=None, beta=None)
        if name not in shards:
            facts[name] = fact(value, home)
    facts |= {name: fact(shard, home, dim) for name, (shard, dim) in shards.items()}
    facts["autocast"] = _autocast(home)
    sizes = agree(peers, facts, [length_of(shard, dim) for shard, dim in shards.values()])
    checked_lengths(given)
    return [zigzag_of(name, column).length for name, column in zip(shards, sizes, strict=True)]


def _autocast(device: torch.device | None) -> str:
    kind = getattr(device, "type", "cpu")
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return str(torch.get_autocast_dtype(kind)) if enabled else "off"


def _trusted_lengths(given: Arguments, length: int, peers: Peers) -> list[int]:
    rows = Zigzag(length, peers.size).sizes[peers.rank]
    shards = sharded(given)
    for name, held in zip(shards, checked_lengths(given), strict=True):
        if held != rows:
            raise ValueError(
                f"with unchecked_length={length}, rank {peers.rank} holds {rows} rows, "
                f"but {name} has {held}"
            )
    return [length] * len(shards)
