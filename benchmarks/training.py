"""Free AT beside a plain fp32 PyTorch loop with a torchvision DataLoader, in updates per second.

    python benchmarks/training.py CIFAR10 PHOTO_FOLDERS

Both sides use one model, batch size, augmentation and optimiser (SGD with momentum).
"""

import os
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timing import ON_GPU, isolated, publish, seconds
from torchvision import datasets, transforms

from spillover.data import images as images_module
from spillover.data.images import load_images
from spillover.data.listing import spread_order
from spillover.data.sources import open_data
from spillover.engine.devices import choose_device
from spillover.training import loader as loader_module
from spillover.training.plan import Plan, make_plan
from spillover.training.recipes import TrainingOptions
from spillover.training.trainer import Trainer, prefers_bf16

EPS, STEP, REPLAYS = 2 / 255, 0.6 / 255, 4
WARM_UP_BATCHES = 6 if ON_GPU else 1


class InMemory(datasets.VisionDataset):
    """As torchvision's CIFAR10 holds its images."""

    def __init__(self, plan: Plan, transform) -> None:
        super().__init__(transform=transform)
        self.data = plan.images.read(range(len(plan.images)), (32, 32), "crop")
        self.targets = plan.images.labels

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int):
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def plan_for(arch: str, data: str, batch: int, batches: int) -> Plan:
    listing = open_data(data, "train")
    images = load_images(listing, np.sort(spread_order(listing.labels, 0)[: 2 * batch * batches]))
    plan = make_plan(arch, "free", TrainingOptions(batch_size=batch), images)
    return replace(plan, recipe=replace(plan.recipe, optimizer="sgd"))


def plain(arch: str, data: str, batch: int, batches: int) -> float:
    plan, device = plan_for(arch, data, batch, batches), choose_device(None)
    size = plan.image_size
    augment = transforms.Compose(
        [
            transforms.RandomCrop(size, size // 16, padding_mode="reflect"),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )
    fitted = transforms.Compose([transforms.Resize(size), augment])
    dataset = InMemory(plan, augment) if size == 32 else datasets.ImageFolder(data, fitted)
    workers = min(8, (os.cpu_count() or 1) - 1)
    loader = iter(
        torch.utils.data.DataLoader(
            dataset, batch, True, num_workers=workers, multiprocessing_context="fork"
        )
    )
    model = torch.nn.Sequential(plan.preprocessing(), plan.network()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    delta = torch.zeros(batch, 3, size, size, device=device)

    def train(count: int) -> None:
        for x, y in islice(loader, count):
            x, y = x.to(device), y.to(device)
            for _ in range(REPLAYS):
                perturbed = (x + delta).clamp(0, 1).requires_grad_()
                optimizer.zero_grad()
                F.cross_entropy(model(perturbed), y).backward()
                delta.add_(STEP * perturbed.grad.sign()).clamp_(-EPS, EPS)
                optimizer.step()

    train(WARM_UP_BATCHES)
    return batches * REPLAYS / seconds(lambda: train(batches))


def own(arch: str, data: str, batch: int, batches: int) -> tuple[float, float]:
    if arch == "resnet18":
        # As for a data set too large to cache: every batch is decoded again.
        images_module.CACHE_BYTES = loader_module.CACHE_BYTES = 0
    plan, device = plan_for(arch, data, batch, batches), choose_device(None)
    trainer = Trainer(plan, plan.network(), device, prefers_bf16(plan, device, "auto"))
    loader = loader_module.Loader(
        plan.images, plan.image_size, plan.recipe, flip=True, views=1, seed=0
    )
    epoch = loader.epoch(0)
    for each in islice(epoch, WARM_UP_BATCHES):
        trainer.train_on(each)
    training = seconds(lambda: [trainer.train_on(each) for each in islice(epoch, batches)])
    loading = seconds(lambda: list(islice(loader.epoch(1), batches)))
    return batches * REPLAYS / training, 100 * loading / training


if __name__ == "__main__":
    rows = []
    for case in (
        ("resnet-small", sys.argv[1], 128, 100 if ON_GPU else 30),
        ("resnet-large", sys.argv[1], 128, 100 if ON_GPU else 15),
        ("resnet18", sys.argv[2], *((256, 10) if ON_GPU else (32, 2))),
    ):
        baseline, (rate, loading) = isolated(plain, *case), isolated(own, *case)
        rows.append(
            {"model": case[0], "batch": case[2], "spillover": rate, "plain": baseline}
            | {"speedup": rate / baseline, "loader_percent_of_time": loading}
        )
    publish("training", rows)
