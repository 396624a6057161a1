"""The chart: a panel of bars for each row, on a linear scale from zero, as plain SVG."""

import statistics
from html import escape

from benchmarks.peers import OURS, PEERS
from benchmarks.report import figure, measured

_PANEL, _LABELS, _BARS, _LINE, _MARGIN = 480, 180, 210, 20, 20
_OURS, _PEER, _REFERENCE, _INK, _FAINT = "#1565c0", "#e69f00", "#b8bec6", "#1f2328", "#59636e"


def _text(x, y, words, size=12, fill=_INK, extra=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" fill="{fill}" {extra}>{escape(words)}</text>'


def _bar(x, y, width, colour):
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{max(width, 1):.1f}" height="14" fill="{colour}"/>'


def _panel(row, samples, left, top):
    yield _text(left, top + 14, row.title, 13, extra='font-weight="bold"')
    yield _text(left, top + 30, f"{row.unit}, {'less' if row.lower_is_better else 'more'} is better", 11, _FAINT)
    zero, step = left + _LABELS, _BARS / max(map(max, samples.values()))
    ranked = sorted(samples, key=lambda name: statistics.median(samples[name]), reverse=not row.lower_is_better)
    for number, name in enumerate(ranked):
        y, values = top + 38 + number * _LINE, samples[name]
        median, least, most = statistics.median(values), zero + min(values) * step, zero + max(values) * step
        colour = _OURS if name.startswith(OURS) else _PEER if name in PEERS else _REFERENCE
        yield _text(zero - 8, y + 11, name, extra='text-anchor="end"')
        yield _bar(zero, y, median * step, colour)
        yield f'<line x1="{least:.1f}" x2="{most:.1f}" y1="{y + 7}" y2="{y + 7}" stroke="{_INK}"/>'
        yield _text(most + 6, y + 11, figure(median))


def draw(results):
    panels = [(row, samples) for row, samples in measured(results) if row.subject]
    shapes, top = [], 56
    for number, (words, colour) in enumerate(((OURS, _OURS), ("peer", _PEER), ("no cache", _REFERENCE))):
        x = _MARGIN + number * 110
        shapes += [_bar(x, 18, 14, colour), _text(x + 20, 29, words)]
    shapes.append(_text(_MARGIN + _PANEL, 29, "Bars are medians. Lines span the rounds.", fill=_FAINT))
    for at in range(0, len(panels), 2):
        pair = panels[at : at + 2]
        for column, (row, samples) in enumerate(pair):
            shapes += _panel(row, samples, _MARGIN + column * _PANEL, top)
        top += 58 + _LINE * max(len(samples) for _, samples in pair)
    width = 2 * _PANEL + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" '
            f'viewBox="0 0 {width} {top}" font-family="sans-serif" role="img">',
            "<title>rangefetch and its peers</title>",
            f'<rect width="{width}" height="{top}" fill="#ffffff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
