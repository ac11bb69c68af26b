"""Draws a graph with one line for each node, as `git log --graph` does."""

from collections.abc import Mapping, Sequence

_MOST_LANES = 12
_ASCII = str.maketrans("●│─╭╮┬├┤┼", "*|-...+++")


def draw_graph(
    order: Sequence[str], dependents: Mapping[str, Sequence[str]], *, plain: bool = False
) -> list[str]:
    """Return a margin for each node in `order`, or empty ones if the graph is too wide.

    Each lane leads down to one node, and every node that it depends on joins that lane.
    """
    lanes: list[str | None] = []
    lines = []
    for name in order:
        own = _lane_of(name, lanes)
        lanes[own] = None
        above = {index for index, bound in enumerate(lanes) if bound}
        joined = {own}
        for dependent in dependents[name]:
            if dependent not in lanes and not lanes[own]:
                lanes[own] = dependent
            joined.add(_lane_of(dependent, lanes))
            if len(lanes) > _MOST_LANES:
                break
        if len(lanes) > _MOST_LANES:
            return [""] * len(order)
        lines.append(_line(len(lanes), own, above, joined))
    margins = [line.ljust(2 * len(lanes)) for line in lines]
    return [margin.translate(_ASCII) for margin in margins] if plain else margins


def _lane_of(name: str, lanes: list[str | None]) -> int:
    if name not in lanes:
        if None not in lanes:
            lanes.append(None)
        lanes[lanes.index(None)] = name
    return lanes.index(name)


def _line(width: int, own: int, above: set[int], joined: set[int]) -> str:
    left, right = min(joined), max(joined)
    cells = []
    for lane in range(width):
        if lane == own:
            stroke = "●"
        elif lane in joined:
            strokes = "├┼┤" if lane in above else "╭┬╮"
            stroke = strokes[0 if lane == left else 2 if lane == right else 1]
        else:
            stroke = "│" if lane in above else "─" if left < lane < right else " "
        cells.append(stroke + ("─" if left <= lane < right else " "))
    return "".join(cells)
