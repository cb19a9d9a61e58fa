"""The settings in force, where each came from, and the cache."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from attn_dispatch.doctor.findings import Finding
from attn_dispatch.errors import ConfigError
from attn_dispatch.settings import config

INVALID = "settings"  # the subject of the finding that they cannot be read


def findings() -> Iterator[Finding]:
    try:
        settings = config.settings()
    except ConfigError as error:
        cause, fix = "every call to attention() raises this", "correct or remove that setting"
        yield Finding("config", INVALID, "broken", str(error), cause, fix)
        return
    for key in type(settings).model_fields:
        value = getattr(settings, key)
        if key == "rules":
            value = "; ".join(f"prefer {', '.join(rule.prefer)}" for rule in value)
        shown = ", ".join(value) if isinstance(value, tuple) else "" if value is None else value
        detail = f"{'none' if shown == '' else shown} ({settings.source(key)})"
        yield Finding("config", key, "ok", detail)
    yield _cache(settings.cache_dir)


def _cache(folder: Path) -> Finding:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    except OSError as error:
        cause = "it cannot be written, so every process measures and compiles again"
        fix = "export ATTN_DISPATCH_CACHE_DIR=/a/folder/you/can/write"
        return Finding("config", "cache", "warning", str(error), cause, fix)
    return Finding("config", "cache", "ok", f"{len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB")
