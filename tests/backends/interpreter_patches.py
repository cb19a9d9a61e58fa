"""What Triton's interpreter lacks, gets wrong or does slowly. Patched once for a process."""

import dataclasses
import functools
import types

import torch

_TORCH_NAMES = {"mul_rn": "mul", "div_rn": "div", "sqrt_rn": "sqrt", "rint": "round"}


def mend_interpreter():
    _let_scalars_index()
    _type_comparisons_as_bools()
    _lend_libdevice()
    _patch_once_a_launch()
    _leave_out_unread_checks()


def _type_comparisons_as_bools():
    """The interpreter gives a comparison its operands' type, which a broadcast then takes."""
    import triton.language as tl
    from triton.runtime import interpreter

    usual = interpreter.interpreter_builder.binary_op

    def well_typed(*args):
        found = usual(*args)
        return interpreter.TensorHandle(found.data, tl.int1) if found.data.dtype == bool else found

    interpreter.interpreter_builder.binary_op = well_typed


def _lend_libdevice():
    from attn_dispatch.backends._tiled.functions import pointwise

    pointwise.libdevice = _Libdevice("libdevice")


class _Libdevice(types.ModuleType):
    """torch's function of the same name, as on a GPU, where torch itself calls libdevice."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_apply, getattr(torch, _TORCH_NAMES.get(name, name)))


def _apply(function, *operands):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    found = function(*(torch.tensor(x.handle.data) for x in operands))
    like = functools.reduce(lambda a, b: tl.broadcast(a, b)[0], operands)
    return tl.tensor(TensorHandle(found.numpy(), like.dtype.scalar), like.type)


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
