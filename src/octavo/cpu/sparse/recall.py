"""Recall: pages that held much of a head group's attention lately stay candidates, whatever their anchors say.

A head that copies from far back looks for one key, which no anchor shows. But it keeps coming back to that key's page.
"""

from octavo.cpu.simd import View, native
from octavo.cpu.sparse.arguments import MOST_RECALLED, Choice, Recalled, SequencePlan, last_at_most, recalled_by

_FADING = 0.95  # what is left of a page's warmth after each choice
_HIGHEST_RANK = (1 << 31) - 1


@native
def _count(plan: SequencePlan) -> int:
    """How many pages are recalled. They never take the candidates that the best estimates need to become picks."""
    return min((plan.picks + 1) // 2, plan.candidates - plan.picks, MOST_RECALLED)


@native
def _is_warm(choice: Choice, plan: SequencePlan, page: Recalled) -> bool:
    """Whether an entry of the earlier list is in use, and names a page that may be picked."""
    return choice.warm != 0 and page.warmth > 0 and plan.first <= page.column < plan.window


@native
def promote(choice: Choice, plan: SequencePlan, head_group: int, ranks: View) -> None:
    """Give the recalled pages the highest rank. `ranks` are those of every column after the first ones."""
    earlier = recalled_by(choice, head_group, 1 - choice.turn)
    for number in range(_count(plan)):
        if _is_warm(choice, plan, earlier[number]):
            ranks[earlier[number].column - plan.first] = _HIGHEST_RANK


@native
def remember(
    choice: Choice, plan: SequencePlan, head_group: int, columns: View, attention_mass: View, warmths: View
) -> None:
    """List the warmest of the candidates, warmest first, for the next choice to recall.

    A page's warmth is its attention mass, or its faded earlier warmth if that is more. `columns` and `attention_mass`
    are the candidates', and `warmths` is room for a float for each.
    """
    earlier = recalled_by(choice, head_group, 1 - choice.turn)
    latest = recalled_by(choice, head_group, choice.turn)
    count = _count(plan)
    for place in range(plan.candidates):
        warmths[place] = attention_mass[place]
    for number in range(MOST_RECALLED):
        latest[number].warmth = 0.0
        if _is_warm(choice, plan, earlier[number]):
            place = last_at_most(columns, plan.candidates, earlier[number].column)
            if columns[place] == earlier[number].column:
                warmths[place] = max(warmths[place], _FADING * earlier[number].warmth)
    for place in range(plan.candidates):  # an insertion sort that keeps only the first `count`
        number = count
        while number and warmths[place] > latest[number - 1].warmth:
            if number < count:
                latest[number].column = latest[number - 1].column
                latest[number].warmth = latest[number - 1].warmth
            number -= 1
        if number < count:
            latest[number].column = columns[place]
            latest[number].warmth = warmths[place]
