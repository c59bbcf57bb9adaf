"""Each command and its Python function, on few images and on many: seconds and peak memory.

    python benchmarks/commands.py CIFAR10 NIPS2017

A command's time includes starting Python and importing torch; a function's does not.
"""

import os
import subprocess
import sys
import tempfile
import time

from timing import isolated, publish, seconds

SMALL, LARGE = "cifar10/resnet-small-at", "cifar10/resnet-large-st"


def command(*arguments: object) -> tuple[float, float]:
    start = time.perf_counter()
    line = [sys.executable, "-m", "spillover", *map(str, arguments)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, line
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def function(name: str, arguments: tuple, keywords: dict) -> float:
    import spillover
    from spillover.progress import console

    run, console.quiet = getattr(spillover, name), True
    with tempfile.TemporaryDirectory() as out:
        return seconds(lambda: run(*arguments, out=out, **keywords))


def whole_studies(cifar: str) -> list[dict]:
    """The demo; then a finished 14 x 14 study, repeated and reported again."""
    study = ["transfer", "--surrogate", "cifar10/*", "--target", "cifar10/*", "--attack", "fgsm"]
    study += ["--limit", 200, "--data", cifar]
    with tempfile.TemporaryDirectory() as out:
        command(*study, "--out", f"{out}/study")
        lines = {
            "demo": ["demo", "--out", f"{out}/demo"],
            "a finished run": [*study, "--out", f"{out}/study"],
            "report": ["report", f"{out}/study"],
        }
        timed = {name: command(*line) for name, line in lines.items()}
    return [{"command": k, "cli_seconds": took, "peak_mb": mb} for k, (took, mb) in timed.items()]


def main(cifar: str, nips: str) -> None:
    pair = {"surrogates": SMALL, "targets": LARGE}
    cases = [
        ("transfer", (), pair, cifar, (8, 1000, 10_000)),
        ("robustness", (SMALL,), {}, cifar, (8, 2000)),
        ("craft", (SMALL,), {}, cifar, (8, 2000)),
        ("explain", (SMALL,), {}, cifar, (8, 1000)),
        ("audit", (SMALL,), {"panel": "cifar10/mobilenet-small-at"}, cifar, (8, 500)),
        ("train", ("resnet-small",), {"method": "free", "epochs": 1}, cifar, (8, 5000)),
        ("craft", ("resnet18.a1_in1k",), {}, nips, (8,)),
        ("craft", ("resnet18.a1_in1k",), {"precision": "fp32"}, nips, (8,)),
    ]
    rows = [{"command": "--help", "cli_seconds": min(command("--help")[0] for _ in range(3))}]
    for name, models, keywords, data, limits in cases:
        flags = [
            part
            for key, value in keywords.items()
            for part in (f"--{key[:-1] if key in pair else key}", value)
        ]
        for limit in limits:
            with tempfile.TemporaryDirectory() as out:
                took, peak = command(
                    name, *models, *flags, "--data", data, "--limit", limit, "--out", out
                )
            inside = None
            if limit < 10_000:
                inside = isolated(function, name, (*models, data), keywords | {"limit": limit})
            rows.append(
                {"command": " ".join([name, *models, keywords.get("precision", "")]).strip()}
                | {"images": limit, "cli_seconds": took, "python_seconds": inside, "peak_mb": peak}
            )
    publish("commands", rows + whole_studies(cifar))


if __name__ == "__main__":
    main(*sys.argv[1:])
