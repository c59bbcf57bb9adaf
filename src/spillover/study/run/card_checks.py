"""Whether the user's images bear out what a model card states."""

from contextlib import suppress
from dataclasses import replace

from spillover.errors import SpilloverError
from spillover.models.architectures import find_architecture
from spillover.study.run.trials import Right, Trials

# At the usual 95%, one right card in twenty would be refused.
CONFIDENCE = 0.999
ROUNDING = 0.5


def better_feeding(trials: Trials, any_size: bool) -> str | None:
    """Names a usual way to feed the network that clearly beats its card's, if there is one."""
    stated = usual = trials.stated
    with suppress(SpilloverError):  # A factory or a foreign format has no published feeding.
        published = find_architecture(trials.model.info.card.get("arch") or "")
        usual = stated.normalised(published.mean, published.std)
        usual = replace(usual, bgr=False, size=published.size if any_size else stated.size)
    rivals = [usual, *stated.colourings(), *(stated.sizings(trials.own_side) if any_size else ())]
    rival = next(filter(trials.clearly_beats_stated, (r for r in rivals if r != stated)), None)
    if rival is None:
        return None
    # More than one key may be wrong.
    best = trials.search(usual, any_size).choice
    best = best if trials.clearly_beats_stated(best) else rival
    changed = [key for key, value in best.keys().items() if value != stated.keys()[key]]
    theirs, ours = (
        ", ".join(f"{key} = {feeding.keys()[key]!r}" for key in changed).replace("'", '"')
        for feeding in (best, stated)
    )
    return (
        f"gets {trials.right(stated).sum()} of {len(trials.labels)} clean images right with its "
        f"card's {ours}, and {trials.right(best).sum()} with {theirs}. Correct the card"
    )


def unmet_accuracy(stated: float, right: Right) -> str | None:
    from scipy.stats import binomtest

    low, high = binomtest(int(right.sum()), len(right)).proportion_ci(CONFIDENCE)
    if 100 * low - ROUNDING <= stated <= 100 * high + ROUNDING:
        return None
    cause = (
        "the preprocessing, the weights or the labels"
        if stated > 100 * high
        else ("easier images, or ones that it was trained on")
    )
    return (
        f"has a clean accuracy of {100 * right.mean():.1f}% on {len(right):,} images "
        f"({CONFIDENCE:.1%} interval {100 * low:.1f} to {100 * high:.1f}), and its card states "
        f"{stated:g}%. The likely cause is {cause}. Correct that, or the card"
    )
