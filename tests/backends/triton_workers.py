"""Run Triton kernels without a GPU: interpreted, or compiled for a named card.

Triton chooses between the two when it is first imported, so each has a process of its own.
Pass module-level functions; what they return or raise comes back to the test.
"""

import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

from tests.backends.interpreter_patches import mend_interpreter
from tests.poison import poison_this_process

# The most that one block may ask for, from the CUDA programming guide's table.
SHARED_MEMORY = {
    75: 65536,
    80: 166912,
    86: 101376,
    89: 101376,
    90: 232448,
    100: 232448,
    120: 101376,
}


def interpreted(function, *args, **kwargs):
    """`function(*args, **kwargs)`, with kernels run on CPU tensors. Its bf16 dot is wrong."""
    return _worker("1").submit(function, *args, **kwargs).result()


def shared_memory_used(sm, function, *args, **kwargs):
    """(kernel name, bytes) of each `launch.launch` in the function, compiled for `sm`, not run."""
    return _worker("0").submit(_compile_launches, sm, function, args, kwargs).result()


@functools.cache
def _worker(interpret):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_mode, (interpret,))


def _set_mode(interpret):
    os.environ["TRITON_INTERPRET"] = interpret
    if interpret == "1":
        mend_interpreter()
        poison_this_process()


def _compile_launches(sm, function, args, kwargs):
    from attn_dispatch.backends._runtime import launch, replay
    from tools.offline import launches_of

    used = []
    for launched in launches_of(functools.partial(function, *args, **kwargs)):
        compiled = launched.compile(sm)
        passed = launch.parameters(compiled.metadata, launched.arguments)
        assert list(map(replay.size_of, passed)) == _parameter_sizes(compiled.asm["ptx"])
        used.append((compiled.name, compiled.metadata.shared))
    return used


def _parameter_sizes(ptx):
    entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    declared = re.findall(r"\.param.*? \.[a-z](\d+) .*?_\d+(?:\[(\d+)\])?,?$", entry, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]
