"""Pages that held much of a head_group's attention lately stay candidates, whatever their anchors say.

A head that copies from afar looks for one key, which no summary shows. But it keeps coming back to that page.
"""

from octavo.cpu.simd import View, native
from octavo.cpu.sparse.arguments import MOST_RECALLED, Choice, Recalled, Search, last_at_most, recalled_by

_FADING = 0.95  # of a page's warmth, at each choice
_HIGHEST_RANK = (1 << 31) - 1


@native
def _count(search: Search) -> int:
    return min((search.picks + 1) // 2, search.candidates - search.picks, MOST_RECALLED)


@native
def _is_warm(choice: Choice, search: Search, page: Recalled) -> bool:
    return choice.warm != 0 and page.warmth > 0 and search.first <= page.column < search.window


@native
def promote(choice: Choice, search: Search, head_group: int, ranks: View) -> None:
    """`ranks` are those of every column after the first ones."""
    earlier = recalled_by(choice, head_group, 1 - choice.turn)
    for number in range(_count(search)):
        if _is_warm(choice, search, earlier[number]):
            ranks[earlier[number].column - search.first] = _HIGHEST_RANK


@native
def remember(choice: Choice, search: Search, head_group: int, columns: View, masses: View, warmths: View) -> None:
    """List the warmest of the candidates, in order. `warmths` is room for a float for each."""
    earlier = recalled_by(choice, head_group, 1 - choice.turn)
    latest = recalled_by(choice, head_group, choice.turn)
    count = _count(search)
    for place in range(search.candidates):
        warmths[place] = masses[place]
    for number in range(MOST_RECALLED):
        latest[number].warmth = 0.0
        if _is_warm(choice, search, earlier[number]):
            place = last_at_most(columns, search.candidates, earlier[number].column)
            if columns[place] == earlier[number].column:
                warmths[place] = max(warmths[place], _FADING * earlier[number].warmth)
    for place in range(search.candidates):
        number = count
        while number and warmths[place] > latest[number - 1].warmth:
            if number < count:
                latest[number].column, latest[number].warmth = latest[number - 1].column, latest[number - 1].warmth
            number -= 1
        if number < count:
            latest[number].column, latest[number].warmth = columns[place], warmths[place]
