"""Attacks and scoring beside their peers, in images per second.

    python benchmarks/passes.py NIPS2017 [MODEL ...]

Each contender is warmed up on the same job, shortened. Peers get the better of two batch sizes.
On a GPU, `pgd-few` is one call on too few images to fill it.
"""

import statistics
import sys

import timm
import torch
from timing import ON_GPU, isolated, publish, sample, seconds
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import Normalize

import spillover
from spillover import attacks
from spillover.engine.devices import choose_device, has_native_bf16

MODELS = [
    "resnet18.a1_in1k",
    "densenet121.tv_in1k",
    "mobilenetv2_100.ra_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]
EPS = 16 / 255
SCALE = 8 if ON_GPU else 1
FEW = 32


def stock(name: str) -> torch.nn.Module:
    network = timm.create_model(name, pretrained=True)
    normalise = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return torch.nn.Sequential(normalise, network).to(choose_device(None)).eval()


def peer_rates(name: str, data: str) -> dict[str, float]:
    import foolbox
    import torchattack
    import torchattacks

    model, (images, labels) = stock(name), sample(data, 128 * SCALE, 224)
    boxed = foolbox.PyTorchModel(model, (0, 1), images.device)

    def mig(x, y, steps):
        torchattack.MIG(model, lambda x: x, x.device, eps=EPS, steps=steps, s_factor=20)(x, y)

    def pgd(x, y, steps):
        torchattacks.PGD(model, EPS, EPS / 8, steps)(x, y)

    def foolbox_pgd(x, y, steps):
        foolbox.attacks.LinfPGD(abs_stepsize=EPS / 8, steps=steps).run(boxed, x, y, epsilon=EPS)

    def rate(attack, batch: int, steps: int, timed_steps: int) -> float:
        """Every step costs the same, so a few of them give the time of all."""
        x, y = images[:batch], labels[:batch]
        attack(x, y, 1)
        return len(x) * timed_steps / steps / seconds(lambda: attack(x, y, timed_steps))

    def best_pgd(*batches: int) -> float:
        peers = pgd, foolbox_pgd
        return max(rate(f, n, 20, 10 if ON_GPU else 32 // n) for f in peers for n in batches)

    @torch.no_grad()
    def scoring(batch: int) -> float:
        model(images[:batch])
        return len(images) / seconds(lambda: [model(x).argmax(1) for x in images.split(batch)])

    same_mig = max(rate(mig, SCALE, 10, 3), rate(mig, 2 * SCALE, 10, 3 if ON_GPU else 1))
    rates = {
        "mig": same_mig,
        "mig-fast": same_mig,
        "pgd": best_pgd(128, 256) if ON_GPU else best_pgd(8, 16),
        "scoring": max(scoring(batch * SCALE) for batch in (8, 32)),
    }
    return rates | ({"pgd-few": best_pgd(FEW)} if ON_GPU else {})


def own_rates(name: str, data: str) -> dict[str, float]:
    model, (images, labels) = spillover.load_model(name), sample(data, 256 * SCALE, 224)
    model.engine(images.shape[1:], 10_000)

    def rate(attack, count: int, **options) -> float:
        x, y = images[:count], labels[:count]
        attack(model, x, y, EPS, **options | {"steps": 3 if ON_GPU else 1})
        return len(x) / seconds(lambda: attack(model, x, y, EPS, **options))

    few, many = (64, 256) if ON_GPU else (2, 16)
    model.predict(images if ON_GPU else images[:32])
    rates = {
        "mig": rate(attacks.mig, few, steps=10),
        "mig-fast": rate(attacks.mig_fast, many),
        "pgd": rate(attacks.pgd, many),
        "scoring": len(images) / seconds(lambda: model.predict(images)),
    }
    return rates | ({"pgd-few": rate(attacks.pgd, FEW)} if ON_GPU else {})


def ceiling() -> float:
    """Operations per second of a large matrix product, in the precision that attacks use."""
    device = choose_device(None)
    dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
    matrix = torch.randn(2048 * min(SCALE, 4), 2048 * min(SCALE, 4), device=device).to(dtype)
    return 2 * len(matrix) ** 3 / min(seconds(lambda: matrix @ matrix) for _ in range(20))


def operations(name: str) -> float:
    """Of one forward pass and one input gradient."""
    timm.layers.set_fused_attn(False)
    network = timm.create_model(name).eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 224, 224, requires_grad=True)).sum().backward()
    return counter.get_total_flops()


def main(data: str, names: list[str]) -> None:
    rows, top = [], isolated(ceiling)
    for name in names or MODELS:
        peer, own = isolated(peer_rates, name, data), isolated(own_rates, name, data)
        share = 100 * own["mig"] * 200 * isolated(operations, name) / top
        rows += [
            {"model": name, "job": job, "spillover": own[job], "peer": peer[job]}
            | {
                "speedup": own[job] / peer[job],
                "percent_of_ceiling": share if job == "mig" else None,
            }
            for job in own
        ]
    table = publish("passes-other" if names else "passes", rows)
    print(f"ceiling: {top / 1e9:.0f} GFLOP/s; geometric means:")
    print(table.groupby("job").speedup.agg(statistics.geometric_mean).round(1).to_string())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
