"""The README's chart, drawn from the first table of benchmarks.md."""

import re
from html import escape

_ROW = re.compile(r"^\| ([^|]+) \| (TRL|ms-swift), ([\d,]+) s \| ([\d,]+) s \| \*\*([\d.]+x)\*\*", re.MULTILINE)
_LEFT, _LONGEST, _STEP, _TOP = 270, 330, 40, 44


def chart(page: str) -> str:
    rows = [
        (job, peer, *(int(n.replace(",", "")) for n in times), ratio) for job, peer, *times, ratio in _ROW.findall(page)
    ]
    height = _TOP + _STEP * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="760" height="{height}" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Time for the same job on 2 CPU cores; shorter is better</text>',
    ]
    for at, (job, peer, theirs, ours, ratio) in enumerate(rows):
        y = _TOP + _STEP * at
        parts.append(f'<text x="{_LEFT - 10}" y="{y + 19}" text-anchor="end">{escape(job)}</text>')
        bars = (theirs, "#9aa4b2", f"{peer}, {theirs:,} s"), (ours, "#0b5cad", f"ours, {ours:,} s: {ratio}")
        for down, (seconds, colour, label) in zip((y, y + 15), bars, strict=True):
            width = round(_LONGEST * seconds / max(theirs, ours))
            parts.append(f'<rect x="{_LEFT}" y="{down}" width="{width}" height="13" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6}" y="{down + 11}" font-size="12">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])
