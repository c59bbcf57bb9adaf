"""Whatever a network returns, and however it is wrapped, the logits are the network's own."""

import pytest
import torch
import toys
from torch import nn

import spillover
from spillover import SpilloverError, attacks

IMAGES, LABELS = (part[4:] for part in toys.tensors(12))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = toys.matcher(), function

    def forward(self, images):
        return self.function(self.inner, images)


def features(net, x):
    return net[0](x)


FORMS = {
    "features first": lambda net, x: (f := features(net, x), net[1](f)),
    "features last": lambda net, x: (net[1](f := features(net, x)), f),
    "a dict": lambda net, x: {"embedding": (f := features(net, x)), "scores": net[1](f)},
    "squeezed": lambda net, x: net(x).squeeze(),
    "as a map": lambda net, x: net(x)[:, :, None, None],
    "in place": lambda net, x: net(x.sub_(0.5).add_(0.5)),
    "centred on its batch": lambda net, x: net(x) + net(x).mean(0) - net(x),
}


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("form", FORMS)
def test_the_scores_are_found_and_attacked(form, count):
    model, images, labels = (
        spillover.load_model(Around(FORMS[form])),
        IMAGES[:count],
        LABELS[:count],
    )
    kept = images.clone()
    assert torch.allclose(model(images), toys.matcher()(images), atol=1e-3)
    assert torch.equal(model.predict(images), labels)
    assert (model.predict(attacks.pgd(model, images, labels, 0.1, 3)) != labels).all()
    assert torch.equal(images, kept)


def exported(network):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(network, (IMAGES,), dynamic_shapes=sizes).module()


def frozen():
    return torch.jit._freeze.freeze(toys.traced(toys.matcher().eval(), IMAGES))


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: toys.traced(net, IMAGES), exported])
def test_a_lone_sigmoid_is_two_classes(wrap):
    images, labels = (part[4:] for part in toys.tensors(12, classes=2))
    network = Around(lambda net, x: (50 * (net(x)[:, 1:2] - net(x)[:, :1])).sigmoid())
    model = spillover.load_model(wrap(network.eval()))
    assert torch.equal(model.predict(images), labels)
    assert (model.predict(attacks.pgd(model, images, labels, 0.1, 3)) != labels).all()


def test_a_grey_network_that_begins_with_a_view_sees_one_channel():
    class Viewing(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(-1, toys.SIZE**2))

    network, grey = Viewing(toys.SIZE**2, 4), IMAGES[:, :1].contiguous()
    assert torch.allclose(
        spillover.load_model(network)(grey.repeat(1, 3, 1, 1)), network(grey), atol=1e-5
    )


def test_a_modules_own_train_method_runs():
    class Switched(nn.Sequential):
        sign = -1

        def train(self, mode=True):
            self.sign = -1 if mode else 1
            return super().train(mode)

        def forward(self, x):
            return self.sign * super().forward(x)

    network = Switched(*toys.matcher())
    assert torch.equal(spillover.load_model(network).predict(IMAGES), LABELS) and network.sign == -1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.inner = nn.LSTM(3 * toys.SIZE, 4, batch_first=True), toys.matcher()

    def forward(self, x):
        return self.inner(x) + self.rows(x.transpose(1, 2).flatten(2))[0][:, -1] / 100


@pytest.mark.parametrize("build", [Recurrent, frozen, lambda: exported(toys.matcher().eval())])
def test_recurrent_and_frozen_networks_go_through_a_study_under_inference_mode(data, build):
    model = build()
    with torch.inference_mode():
        table = spillover.robustness({"mine": model}, data, eps=0.2, limit=8, out="run").table
    assert table.accuracy.tolist() == [100, 0] and set(table.target) == {"mine"}


def test_absurd_counts_and_labels_are_refused_at_once(data, cards):
    for labels in (list(toys.CLASSES) * 2, None):
        with pytest.raises(SpilloverError, match="class numbers"):
            attacks.fgsm(toys.matcher(), IMAGES, labels, 0.1)
    for settings in ({"steps": 10**9}, {"attacks": "mig,path_points=1000000000"}):
        with pytest.raises(SpilloverError, match="100,?000"):
            spillover.robustness(cards[0], data, out="run", **settings)
    with pytest.raises(SpilloverError, match="1000"):
        spillover.Study(data=data, robustness=[{"models": cards[0]}] * 5000)
