"""The tables and the chart of docs/performance.md."""

import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from measuring import HERE, Row, duration

DOCS = HERE.parent / "docs"
Headline = Mapping[str, Mapping[str, float]]


def line(row: Row) -> str:
    cells = [row.job, row.ours, row.baseline, row.figure, row.target, "met" if row.met else "**missed**"]
    return f"| {' | '.join(cells)} |"


def table(rows: Sequence[Row]) -> str:
    return "\n".join(["| Job | Tensorwire | Baseline | Result | Target | |", "|---" * 6 + "|", *map(line, rows)])


def chart(headline: Headline) -> str:
    """For each job, a bar for each contender on a scale of its own: logarithmic where the times are far apart."""
    parts, y = [], 6
    for job, times in headline.items():
        low, high = min(times.values()), max(times.values())
        wide, y = high > 20 * low, y + 24
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(job)}{" (log scale)" * wide}</text>')
        for name, seconds in sorted(times.items(), key=lambda item: item[1]):
            width = 420 * (math.log(2 * seconds / low) / math.log(2 * high / low) if wide else seconds / high)
            colour, y = "#2563eb" if name.startswith("Tensorwire") else "#9ca3af", y + 21
            parts.append(f'<text x="218" y="{y}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="226" y="{y - 12}" width="{width:.0f}" height="15" rx="2" fill="{colour}"/>')
            parts.append(f'<text x="{232 + width:.0f}" y="{y}">{duration(seconds)}</text>')
        y += 8
    size = f'width="720" height="{y + 8}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#111827">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def write(
    kind: str, machine: str, rows: Sequence[Row], headline: Headline, page: Path = DOCS / "performance.md"
) -> None:
    """Replace the page's section for one kind of place."""
    image = f"images/performance-{kind}.svg"
    (page.parent / image).write_text(chart(headline), "utf-8")
    names = list(
        dict.fromkeys(name for name in next(iter(headline.values())) if all(name in t for t in headline.values()))
    )
    peers = [f"| | {' | '.join(headline)} |", "|---" * (len(headline) + 1) + "|"]
    peers += [f"| {name} | {' | '.join(duration(times[name]) for times in headline.values())} |" for name in names]
    body = "\n\n".join([machine, table(rows), "\n".join(peers), f"![The same times, as bars]({image})"])
    section = re.compile(rf"(?<=<!-- {kind} -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: body, page.read_text("utf-8"), count=1), "utf-8")
