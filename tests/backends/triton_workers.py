"""Run Triton kernels without a GPU: interpreted, or compiled for a named card.

Triton chooses between the two when it is first imported, so each has a process of its own.
Pass module-level functions; what they return or raise comes back to the test.
"""

import dataclasses
import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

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
        _let_scalars_index()
        poison_this_process()
        _patch_once_a_launch()
        _leave_out_unread_checks()


def _let_scalars_index():
    """Triton 3.6's interpreter takes int() of an array of one, which NumPy refuses from 2.4."""
    from triton.runtime import interpreter

    usual = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _patch_once_a_launch():
    """The interpreter patches all of `tl` again at each call of a device function, which is most
    of its time on kernels made of small ones. Once for each module that they come from will do."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _leave_out_unread_checks():
    """Each integer operation is done again in 64 bits, for an assertion that only debug makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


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
