"""The one chart of the README."""

from collections.abc import Mapping
from html import escape

from .training import Epochs

_LEFT, _WIDTH, _ROW = 190, 400, 26
_TITLE = "Seconds from launch to the end of the first epoch, starting from an empty cache"


def bars(results: Mapping[str, Epochs]) -> str:
    longest = max(result.first_end for result in results.values())
    shapes, y = [f'<text x="8" y="22" font-weight="bold">{_TITLE}</text>'], 8
    for name, result in results.items():
        y += _ROW
        width = _WIDTH * result.first_end / longest
        colour = "#1f6fb2" if name.startswith("exec") else "#9aa4ad"
        label = f"{result.first_end:.1f} s"
        name = name.replace("exec", "prefetchd")
        shapes += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.0f}" y="{y + 14}">{label}</text>',
        ]
    size = f'width="{_LEFT + _WIDTH + 60}" height="{y + _ROW + 6}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
