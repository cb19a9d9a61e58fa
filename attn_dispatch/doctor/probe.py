"""One backend, run for real and compared with the reference. No stored verdict is trusted."""

import importlib.metadata
import itertools
from collections.abc import Iterator

import torch

from attn_dispatch.contract import registry
from attn_dispatch.contract.backend import Backend
from attn_dispatch.contract.call import SCALES, Call, GatedSpec, LinearSpec, operand
from attn_dispatch.contract.machine import Machine, machine_of
from attn_dispatch.contract.requirements import packages
from attn_dispatch.dispatch import trial
from attn_dispatch.dispatch.check import check
from attn_dispatch.dispatch.remedies import package_of
from attn_dispatch.dispatch.stand_ins import MASK_MOD, SCORE_MOD
from attn_dispatch.doctor.findings import Finding, failure
from attn_dispatch.errors import ConfigError
from attn_dispatch.settings import config

_GATED = GatedSpec(
    decay="head",
    decay_dtype=torch.float32,
    beta_dtype=torch.float32,
    l2norm=True,
    return_state=True,
)


def plan() -> Iterator[Finding]:
    """A finding for each backend, which is pending where it takes running."""
    try:
        disabled, source = config.settings().disable, config.settings().source("disable")
    except ConfigError:
        disabled, source = (), ""
    devices = _devices()
    for name, backend in sorted(registry.backends().items()):
        has_package = all(packages(backend.requires).values())
        has_load = type(backend).load is not Backend.load
        if name in disabled:
            yield Finding("backends", name, "absent", f"disabled by {source}")
        elif (has_package and has_load) or _runs(backend, devices):
            yield Finding("backends", name, "pending", package_of(backend))
        else:
            yield _idle(backend, devices[0])
    plugins = importlib.metadata.entry_points(group=registry.ENTRY_POINTS)
    owners = {registry.normalise(x.name): x.dist.name if x.dist else x.name for x in plugins}
    for name, reason in registry.unloaded.items():
        yield failure("backends", name, reason.got, owners.get(name, "attn-dispatch"))


def run(name: str) -> Finding:
    backend, devices = registry.backends()[name], _devices()
    runs = _runs(backend, devices)
    try:
        backend.load()
        for device, call in runs:
            with trial.shielded(call.training):
                check(backend, call, machine_of(device), device)
    except Exception as error:
        return failure("backends", name, error, package_of(backend))
    if not runs:
        return _idle(backend, devices[0])
    passes = "forward and backward" if runs[0][1].training else "forward"
    places = ", ".join(str(device) for device, _ in runs)
    versions = (f"; {package} {version}" for package, version in packages(backend.requires).items())
    return Finding("backends", name, "ok", f"ran {passes} on {places}{''.join(versions)}")


def _devices() -> list[torch.device]:
    """One accelerator of each model, then the CPU."""
    models: dict[Machine, torch.device] = {}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            device = torch.device(accelerator.type, index)
            models.setdefault(machine_of(device), device)
    return [*models.values(), torch.device("cpu")]


def _runs(backend: Backend, devices: list[torch.device]) -> list[tuple[torch.device, Call]]:
    """A call for each accelerator that the backend serves; failing those, for the CPU."""
    runs: list[tuple[torch.device, Call]] = []
    for device in devices:
        call = next((c for c in _calls(device) if backend.serves(c, machine_of(device))), None)
        if call and not (runs and device.type == "cpu"):
            runs.append((device, call))
    return runs


def _calls(device: torch.device) -> Iterator[Call]:
    """Small calls of every kind, the most telling first."""
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    for training, causal, dtype, dim in itertools.product(
        (True, False),
        (True, False),
        dtypes[:: -1 if device.type == "cpu" else 1],
        (64, 128, 32, 256),
    ):
        dense = Call(
            device=device.type, dtype=dtype, batch=2, heads=2, kv_heads=2, q_len=192, kv_len=192,
            head_dim=dim, value_dim=dim, scale=dim**-0.5, square=True, is_causal=causal,
            training=training,
        )  # fmt: skip
        yield dense
        yield dense.but(block=64, density=0.7)
        yield dense.but(linear=LinearSpec("elu", True, 1e-6, False, False), scale=1.0)
        yield dense.but(gated=_GATED, operands=_operands("decay", "beta"), is_causal=True)
        yield dense.but(q_len=1, square=False, is_causal=False)
        yield dense.but(picks=8, pick_block=4, operands=_operands("picks"))
        yield dense.but(mask_mod=MASK_MOD, score_mod=SCORE_MOD)
        narrow = torch.float8_e4m3fn
        yield dense.but(key_dtype=narrow, value_dtype=narrow, operands=_operands(*SCALES))


def _operands(*names: str) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((name, tuple(operand(name).order())) for name in names)


def _idle(backend: Backend, device: torch.device) -> Finding:
    """Why a backend has nothing to run here."""
    machine = machine_of(device)
    reasons = min((backend.rejections(call, machine) for call in _calls(device)), key=len)
    reason = next((r for r in reasons if r.code in ("device", "sm")), reasons[0])
    detail = f"needs {reason.need}, got {reason.got}"
    if reason.code == "version":
        return Finding("backends", backend.name, "warning", detail, "it is too old", reason.fix)
    return Finding("backends", backend.name, "absent", detail, None, reason.fix)
