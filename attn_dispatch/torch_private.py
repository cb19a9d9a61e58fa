"""Everything that needs torch's private API, but for the attention operators themselves."""

import contextlib
import functools
import operator as operators
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})


def _private(path: str, otherwise: Any = None) -> Any:
    """`torch.<path>`, which any release may drop. Then `otherwise` serves, or its use raises."""

    def missing(*_: object) -> None:
        raise RuntimeError(f"this needs torch.{path}, which torch {torch.__version__} lacks")

    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise or missing


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    device = torch.accelerator.current_accelerator() or torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


# The warm path calls these, so they are looked up once. What stands in is only slower.
any_autocast = _private("_C._is_any_autocast_enabled", lambda: True)
no_autocast = _private("_C._DisableAutocast", _autocast_off)
deterministic = _private(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
functorch_active = _private(
    "_C._are_functorch_transforms_active",
    lambda: _C._functorch.peek_interpreter_stack() is not None,
)
# -1 outside a backward pass.
graph_task = _private(
    "_C._current_graph_task_id", lambda: -1 if _C._current_autograd_node() is None else 0
)
next_sequence_number = _private("_C._autograd._get_sequence_nr")
jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_capturing = _private("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
# What compiled graphs allocate with. It takes plain tuples and a dtype, and skips the dispatcher.
empty_on_current_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
outside_dynamo = _private("_compile._disable_dynamo", torch.compiler.disable)
# What subclasses and modes know as SDPA. Unlike its name in functional, it is never patched.
sdpa = _private(
    "_C._nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
)
# Hides operators from dispatch modes: selective checkpointing, FLOP counters.
unobserved = _private("utils._python_dispatch._disable_current_modes")
no_function_modes = _private("_C.DisableTorchFunction", contextlib.nullcontext)
# Given a Python function and an operator's name, makes TorchScript compile the one to the other.
script_as = _private("jit._builtins._register_builtin")
tree_leaves = _private("utils._pytree.tree_leaves")
_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)
below_autograd = _private("_C._AutoDispatchBelowAutograd")
sdpa_choice = _private("_fused_sdp_choice", lambda *_, **__: -1)  # SDPBackend.ERROR
_fp32_precision = _private(
    "_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether others have these tensors' class, dtype, device, sizes, strides and requires_grad."""
    never = types.SimpleNamespace(check=lambda *_: False)
    guards = _private("_C._dynamo.guards.TensorGuards", lambda *_, **__: never)
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def allows_tf32() -> bool:
    # torch.get_float32_matmul_precision() raises once the newer setting has been used.
    return bool(_fp32_precision("cuda", "matmul") == "tf32")


def exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is true under torch.compile too.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else bool(flag)


def exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def surely(condition: Any) -> bool:
    """A condition on sizes. False if it depends on data that a trace does not have."""
    if not (torch.compiler.is_dynamo_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def always(condition: Any) -> bool:
    """Whether a condition holds at every size that a trace allows. Asking narrows no size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is at work."""
    return bool(functorch_active() or forward_ad._current_level >= 0)


def address(x: Tensor) -> int:
    """Where a tensor starts; for one with no memory, how far into its storage."""
    if type(x) in PLAIN_TENSORS and not functorch_active():
        return x.data_ptr()
    return int(x.storage_offset()) * x.element_size()


def tracing(x: Tensor) -> bool:
    """Whether operators are being traced or faked, so that neither values nor times are real."""
    keys = _C._TorchDispatchModeKey
    modes = (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)
    active = any(_C._get_dispatch_mode(key) is not None for key in modes)
    return active or isinstance(x, torch._subclasses.FakeTensor)


def version_of(x: Tensor) -> int:
    """A count of the changes made in place."""
    return 0 if x.is_inference() else int(x._version)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python around it, which serves torch.func alone."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def running_sequence_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def replace_running_gradients(of_inputs: Callable[..., Sequence[Tensor | None]]) -> None:
    """Make the running node of an attention operator return `of_inputs(query, key, value)`."""
    node = _C._current_autograd_node()
    found = of_inputs(node._saved_query, node._saved_key, node._saved_value)

    def swap(own: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        handle.remove()
        return tuple(None if old is None else new for old, new in zip(own, found, strict=True))

    handle = node.register_hook(swap)


def saved_tensor_hooks() -> Any:
    """The pair of hooks in force, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def inside_checkpoint() -> bool:
    """Whether this is a pass of a non-reentrant checkpoint."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_checkpoint_signal(error: Exception) -> bool:
    """Checkpointing ends a recomputation early by raising through the code that it runs."""
    return type(error).__module__ == "torch.utils.checkpoint"


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether calling it runs a hook, its own or a global one. A FLOP counter's only watch."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = [getattr(torch.nn.modules.module, f"_global{x}") for x in kinds]
    owners = [getattr(hook, "__self__", None) for hooks in shared for hook in hooks.values()]
    return any(getattr(module, x) for x in kinds) or not all(
        is_instance(x, "torch.utils.module_tracker", "ModuleTracker") for x in owners
    )


def is_instance(x: object, module: str, name: str) -> bool:
    """`isinstance` for a class of torch's whose module is slow to import."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, getattr(loaded, name))


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[list[Any]]:
    """Hand `generator` to this thread's random operators. Yields a list of those that took it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    redirected: list[Any] = []

    def names(operator: Any) -> set[str]:
        return {argument.name for argument in operator._schema.arguments}

    class Redirect(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # skipping it would import it, which takes seconds

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator"):
                packet, wanted = func.overloadpacket, names(func) | {"generator"}
                twins = (func, *(getattr(packet, name) for name in packet.overloads()))
                if twin := next((x for x in twins if names(x) == wanted), None):
                    redirected.append(twin)
                    return twin(*args, **kwargs | {"generator": generator})
            return func(*args, **kwargs)

    with Redirect():  # type: ignore[no-untyped-call]
        yield redirected


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Record gradients even inside a custom operator or inference mode."""
    keys = _C.DispatchKey
    with (
        torch.inference_mode(False),
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s in force."""
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def overrides_functions(kind: Any) -> bool:
    """Whether a tensor subclass has a `__torch_function__` of its own."""
    owner = next(base for base in kind.__mro__ if "__torch_function__" in base.__dict__)
    disabled = _C._disabled_torch_function_impl
    return owner is not Tensor and owner.__dict__["__torch_function__"] is not disabled


def overrides_operators(kind: Any) -> bool:
    """Whether a tensor subclass has a `__torch_dispatch__`."""
    return next(b for b in kind.__mro__ if "__torch_dispatch__" in b.__dict__) is not Tensor


def forbid_fresh_draws(operator: Any) -> None:
    """Keep the backward pass from rerunning the call just traced with other random numbers.

    Under a memory budget the partitioner may recompute any node that is not marked, and it
    replays the generator only for those that are marked for recomputation.
    """
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    mode: Any = get_proxy_mode()
    if mode is None:
        return
    graph = mode.tracer.graph
    marks = graph.find_nodes(op="call_function", target=operator)[-1].meta
    if marks.get("recompute") in (
        CheckpointPolicy.MUST_RECOMPUTE,
        CheckpointPolicy.PREFER_RECOMPUTE,
    ):
        return
    notes = {**marks, **marks.get("custom", {})}  # a region may have a budget of its own
    budgets = [value for name, value in notes.items() if "memory_budget" in str(name)]
    saves_nothing = 0 in (budgets or [config.activation_memory_budget])  # whatever the mark says
    marks["recompute"] = (
        CheckpointPolicy.PREFER_RECOMPUTE if saves_nothing else CheckpointPolicy.MUST_SAVE
    )


def when_functionalized(operator: Any, rule: Callable[..., Any], library: Any) -> None:
    """Trace `rule(*arguments)` in the operator's place, once a checkpoint's policy has seen it.

    Both the compiler and the ONNX exporter functionalize a graph before they lower it. A rule that
    returns None keeps the operator.
    """

    def traced(mode: Any, func: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        with mode:
            results = rule(*arguments, **keywords)
        return results or mode.__torch_dispatch__(func, types, arguments, keywords)

    kind = _private("_subclasses.functional_tensor.FunctionalTensorMode")
    if isinstance(kind, type):
        torch.library.register_torch_dispatch(operator, kind, traced, lib=library)


def _captured(function: Any, name: str) -> Any:
    """A variable of a closure, or None."""
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def flop_tables() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` in force, by operator."""
    module, name = "torch.utils.flop_counter", "_FlopCounterMode"
    return [mode.counter.flop_registry for mode in _modes() if is_instance(mode, module, name)]


def _selects(mode: object) -> bool:
    names = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
    return any(is_instance(mode, "torch.utils.checkpoint", name) for name in names)


def wants_one_operator() -> bool:
    """Whether a FLOP counter or a checkpoint's policy is looking at this call.

    A checkpoint's two passes must save the same tensors, though a counter may see only one of
    them. So the second pass gets the answer that the first got.
    """
    hooks = saved_tensor_hooks()
    pack = hooks[0] if hooks is not None and inside_checkpoint() else None
    frame = _captured(pack, "frame")  # which only a first pass has
    is_second_pass = pack is not None and frame is None
    bound = any(_selects(mode) or type(mode) is _reminder() for mode in _modes())
    if not bound and (is_second_pass or not flop_tables()):
        return False
    if frame is not None:
        again = frame.recompute_fn
        if not (_captured(again, "unmarked") or _selects(_captured(again, "recompute_context"))):
            frame.recompute_fn = _reminded(again)
    return True


def _reminded(unmarked: Callable[..., Any]) -> Callable[..., Any]:
    def recompute(*arguments: Any) -> Any:
        with _reminder()():
            return unmarked(*arguments)

    return recompute


@functools.cache
def _reminder() -> Any:
    """A dispatch mode that does nothing, but keep calls off the warm path."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reminder(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **kwargs or {})

    return Reminder


def context_parallel_layout() -> tuple[Any, bool]:
    """The mesh of PyTorch's `context_parallel`, and whether ranks hold a head and a tail each."""
    wrapper = torch.nn.functional.scaled_dot_product_attention
    mesh = _captured(wrapper, "device_mesh")
    options = getattr(sys.modules[wrapper.__module__], "_cp_options", None)
    if mesh is None or options is None:
        raise RuntimeError(
            f"attention() cannot tell how context_parallel shards in torch {torch.__version__}, "
            "and would see only this rank's shard: use ad.parallel.shard and ad.parallel.attention"
        )
    return mesh, bool(options.enable_load_balance)


def constant_to_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def source_of_abs(x: Tensor, candidates: list[Tensor]) -> int:
    """The place of the one candidate whose `abs()` is `x` in Dynamo's graph, or -1.

    In torch 2.16, Dynamo shows a function mode every operator but the builtin `abs`.
    """
    torch.atleast_1d([x, *candidates])  # a node that names them all
    return _source_in_last_node()


@constant_to_dynamo
def _source_in_last_node() -> int:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    nodes: Any = InstructionTranslator.current_tx().output.graph.nodes
    node, *candidates = next(x for x in reversed(nodes) if x.target is torch.atleast_1d).args[0]
    while node.target is operators.abs:
        node = node.args[0]
        if candidates.count(node) == 1:
            return int(candidates.index(node))
    return -1


def own_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Keep what autograd saves inside from the caller's hooks."""
    if not saved_tensor_hooks():
        return contextlib.nullcontext()
    # Detaching keeps a saved output from holding its own graph alive.
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


@contextlib.contextmanager
def vmap_restored() -> Iterator[None]:
    """Let `torch.vmap` work even in an operator that a dispatch mode has called."""
    names = ("DynamicLayerFrontMode", "DynamicLayerBackMode", "Batched", "VmapMode")
    with contextlib.ExitStack() as stack:
        for name in () if functorch_active() else names:
            key = getattr(_C.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def despite_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inside a checkpoint, Dynamo takes entering a function mode for a lasting side effect."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)
