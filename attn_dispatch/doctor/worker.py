"""The doctor's subprocess: `worker FILE` surveys the machine, `worker FILE NAME` runs a backend.

Each result is a line of JSON, written at once, so that a crash loses only what follows it.
"""

import itertools
import json
import sys

from attn_dispatch.doctor import probe, settings, system


def main(path: str, name: str | None = None) -> None:
    survey = itertools.chain(system.findings(), settings.findings(), probe.plan())
    with open(path, "w", encoding="utf-8") as file:
        for result in survey if name is None else [probe.run(name)]:
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
