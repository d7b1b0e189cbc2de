"""The one chart of docs/performance.md."""

from collections.abc import Mapping
from html import escape

from .warming import Result

_LEFT, _WIDTH, _ROW = 170, 400, 26


def bars(groups: Mapping[str, Mapping[str, Result]]) -> str:
    longest = max(result.seconds for group in groups.values() for result in group.values())
    shapes, y = [], 8
    for title, group in groups.items():
        shapes.append(f'<text x="8" y="{y + 17}" font-weight="bold">On {title}</text>')
        for name, result in group.items():
            y += _ROW
            width = _WIDTH * result.seconds / longest
            colour = "#1f6fb2" if "prefetchd" in name else "#9aa4ad"
            label = f"{result.seconds:.1f} s, {result.fetched / 2**20:,.0f} MiB"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="19" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y + 14}">{label}</text>',
            ]
        y += _ROW + 6
    size = f'width="{_LEFT + _WIDTH + 150}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
