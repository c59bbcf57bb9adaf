"""The data's labels, numbered as a model numbers its outputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spillover.data.evidence import settle_order
from spillover.data.images import Images
from spillover.data.labels import LabelSpace, goals_for, readings
from spillover.data.listing import Indices, Listing
from spillover.data.sampling import choose_images

EVIDENCE_IMAGES = 200


class Labelling:
    """Where class names sort in several ways, the order is found once, and holds for all."""

    def __init__(self, space: LabelSpace, order: str | None, skip_corrupt: bool) -> None:
        self.space, self.order, self._skip_corrupt = space, order, skip_corrupt
        self.notes: list[str] = []

    def labels(
        self, listing: Listing, predict: Callable[[Images], Indices] | None = None
    ) -> Indices:
        orders = readings(listing, self.space)
        first = next(iter(orders.values()))
        if all((labels == first).all() for labels in orders.values()):
            return first
        if self.order is None:
            shown, predictions = orders, None
            if predict:
                # Evidence comes from a sample of its own: a study's may be only a few images.
                rows = np.arange(len(listing.names))
                images, _ = choose_images(listing, rows, EVIDENCE_IMAGES, 0, [], self._skip_corrupt)
                shown = {name: labels[images.rows] for name, labels in orders.items()}
                predictions = predict(images)
            self.order = settle_order(shown, predictions, listing.origin)
            self.notes.append(f"Clean accuracy shows that the classes are in {self.order} order.")
        return orders[self.order]

    def goals(self, listing: Listing) -> Indices | None:
        orders = readings(listing, self.space)
        order = self.order if self.order in orders else next(iter(orders))
        return goals_for(listing, self.space, order)

    def relabelled(
        self, images: Images, predict: Callable[[Images], Indices] | None = None
    ) -> Images:
        labels = self.labels(images.listing, predict)
        listing = replace(images.listing, labels=labels, classes=self.space.classes)
        return replace(images, listing=listing)
