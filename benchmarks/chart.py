"""Line charts of values from 0 to 1 over steps, as plain SVG."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT = 310, 270  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 296, 50, 210  # of its plot
COLOURS = ("#0072b2", "#d55e00", "#009e73")


class Panel(NamedTuple):
    title: str
    note: str
    curves: Mapping[str, Sequence[tuple[int, float]]]
    divide: tuple[int, str, str] | None = None  # a step, and the names of what lies on either side


def document(width: int, height: int, elements: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *elements, "</svg>\n"])


def svg(panels: Sequence[Panel]) -> str:
    lines = []
    for i, panel in enumerate(panels):
        lines += [f'<g transform="translate({i * _WIDTH})">', *_panel(panel), "</g>"]
    return document(_WIDTH * len(panels), _HEIGHT, lines)


def text(x: float, y: float, content: object, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{content}</text>'


def _panel(panel: Panel) -> Iterator[str]:
    last = max(step for curve in panel.curves.values() for step, _ in curve)

    def x(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value, 1)

    yield text(_LEFT, 20, panel.title, more='font-size="13" font-weight="bold"')
    yield text(_LEFT, 37, panel.note)
    for value in 0, 0.25, 0.5, 0.75, 1:
        yield f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>' + text(_LEFT - 5, y(value) + 4, value, "end")
    for step in range(0, last + 1, max(1, last // 4)):
        yield text(x(step), _BOTTOM + 15, step, "middle")
    yield text((_LEFT + _RIGHT) / 2, _BOTTOM + 30, "step", "middle")
    if panel.divide:
        step, before, after = panel.divide
        yield f'<path d="M{x(step)} {_TOP}V{_BOTTOM}" stroke="#888" stroke-dasharray="3"/>'
        yield text(x(step) - 6, _BOTTOM - 6, before, "end") + text(x(step) + 6, _BOTTOM - 6, after)
    for i, (name, curve) in enumerate(panel.curves.items()):
        points, pen = " ".join(f"{x(s)},{y(v)}" for s, v in curve), f'stroke="{COLOURS[i]}" stroke-width="2"'
        yield f'<polyline points="{points}" fill="none" {pen}/>'
        left = _LEFT + 88 * i
        yield f'<path d="M{left} {_HEIGHT - 15}h14" {pen}/>' + text(left + 18, _HEIGHT - 11, name)
