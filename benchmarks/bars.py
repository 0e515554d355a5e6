"""`python -m benchmarks.bars RESULTS.json ... > docs/speed.svg`: each row that has a target, beside its best peer."""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.chart import COLOURS, document, text
from benchmarks.result import Result

_WIDTH, _TOP, _ROW = 850, 48, 14
_EVEN, _DOUBLING = 470, 70  # where a ratio of 1 lies, and the length of a factor of 2
_OUR_OWN = {"no drafter", "5 plain steps"}  # are no peers


def _rows(results: list[Result]) -> Iterator[str]:
    yield text(_EVEN, 18, "The best peer's time over ours", "middle", 'font-size="13" font-weight="bold"')
    for power in range(-1, 5):
        x = _EVEN + power * _DOUBLING
        yield f'<path d="M{x} {_TOP - 4}v{len(results) * _ROW + 4}" stroke="{"#ddd" if power else "#444"}"/>'
        yield text(x, _TOP - 9, f"{2**power:g}x", "middle")
    for i, result in enumerate(results):
        ratio, y = min((result.peers | result.quoted).values()) / result.ours, _TOP + i * _ROW
        length = round(math.log2(ratio) * _DOUBLING)
        yield f'<path d="M{_EVEN} {y + _ROW // 2}h{length}" stroke="{COLOURS[ratio < 1]}" stroke-width="10"/>'
        yield text(8, y + 11, escape(result.work)) + text(_EVEN + max(0, length) + 4, y + 11, f"{ratio:.2f}")


def main() -> None:
    results = [Result(**each) for path in sys.argv[1:] for each in json.loads(Path(path).read_text())["results"]]
    results = [each for each in results if each.target and (each.peers | each.quoted).keys() - _OUR_OWN]
    sys.stdout.write(document(_WIDTH, _TOP + len(results) * _ROW + 10, _rows(results)))


main()
