"""An audit on the CIFAR-10 panel, and then one of the next checkpoint in the same folder.

    python benchmarks/audit.py CIFAR10 CHECKPOINT NEXT_CHECKPOINT [SOURCE]

SOURCE is the `src` folder of another release, which then runs the same two commands. Each command
gets one thread and is timed by its processor time, imports included.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile

import torch
from timing import publish


def spent() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def audit(model: str, data: str, out: str, source: str | None) -> dict:
    line = [sys.executable, "-m", "spillover", "audit", model, "--data", data, "--out", out]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": source} if source else {})
    before = spent()
    done = subprocess.run([*line, "--json"], env=environment, capture_output=True, check=True)
    card = json.loads(done.stdout)
    return {
        "seconds": spent() - before,
        "worst_case": card["worst_case"]["accuracy"],
        "propensity": card["propensity"],
    }


def main(data: str, first: str, second: str, source: str | None = None) -> None:
    rows = []
    for release in dict.fromkeys([None, source]):
        with tempfile.TemporaryDirectory() as out:
            for name, model in {"first": first, "next": second}.items():
                row = {"release": "other" if release else "this", "checkpoint": name}
                rows.append(row | audit(model, data, out, release))
    torch.set_num_threads(1)
    publish("audit", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
