"""Which attack is strongest, and at what cost?"""

from spillover.analysis.leaderboard import Board
from spillover.analysis.summary import Summary
from spillover.report.labels import MEASURES, counted
from spillover.report.layouts.study import KEY, twins
from spillover.report.leaderboard import at_budget, name_of
from spillover.report.outline import Block, Outline, Point


def is_the_question(summary: Summary) -> bool:
    """Not if the attacks meet on only a part of the main matrix, as in the paper's study."""
    if not summary.boards or len(summary.regimes):
        return False
    return len(summary.boards[0].averaged) >= len(summary.matrices[0].pairs)


def _standing(board: Board) -> Point:
    """Of the user's best attack against the best baseline, or else of the first two."""
    entry = next((each for each in board.entries if not each.is_baseline), board.entries[0])
    row = board.table.iloc[place := board.entries.index(entry)]
    rate = f"a mean {MEASURES[board.measured]} of {row.success_rate:.1f}%{at_budget(board)}"
    if len(board.entries) == 1:
        spread = f"{row.lowest_seed:.1f} to {row.highest_seed:.1f}"
        return Point(f"{entry.name} has {rate}, and {spread} over {row.seeds} seeds.")
    rival = board.entries[1] if entry is board.baseline else board.baseline
    lead = board.lead(entry, rival)
    rank = f"ranks {place + 1}" if place else "comes first"
    text = f"{entry.name} {rank} of {counted(len(board.entries), 'attack')}, with {rate}: "
    text += f"{abs(lead.value):.1f} points {'above' if lead.value >= 0 else 'below'} {rival.name}"
    return Point(text + ", which is within noise" * (lead.low <= 0 <= lead.high) + ".")


def outline(summary: Summary) -> Outline:
    main, *others = summary.boards
    first = Block(figures=[name_of(main, "cost")], tables=[name_of(main, "leaderboard")])
    rest = Block(points=[*map(_standing, others), *twins(summary)])
    return Outline("Comparison of attacks", _standing(main), [first, rest], key=KEY)
