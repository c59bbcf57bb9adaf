"""The projected cost of the paper's presets on this machine: the totals of `run --dry-run`.

python benchmarks/presets.py
"""

from timing import publish

import spillover

if __name__ == "__main__":
    rows = []
    for preset in ("paper-benchmark", "paper", "paper-full"):
        jobs = spillover.Study.from_file(preset).estimate()
        for part, own in jobs.groupby(jobs.stage.where(jobs.stage == "train", "evaluate")):
            rows.append(
                {"preset": preset, "part": part, "million_passes": own.passes.sum() / 1e6}
                | {"gigabytes": own.bytes.sum() / 1e9, "days": own.seconds.sum() / 86400}
            )
        publish("presets", rows)
