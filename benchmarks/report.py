"""The tables and the chart of docs/performance.md."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from measuring import HERE, OURS, PLAIN, Comparison, Row, duration

PAGE = HERE.parent / "docs" / "performance.md"
COLUMNS = [OURS, PLAIN, "PyTorch", "JAX"]
Headline = Mapping[str, Mapping[str, float]]


def _cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _table(headings: Sequence[str], lines: Iterable[str]) -> str:
    return "\n".join([_cells(*headings), "|---" * len(headings) + "|", *lines])


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _row(row: Row) -> str:
    return _cells(row.job, row.ours, row.baseline, row.figure, row.target, _verdict(row.met) if row.target else "")


def _comparison(row: Comparison, times: Iterable[str]) -> str:
    return _cells(row.job, *times, f"{row.ratio:.2f}x", f"at most {row.limit:g}x", _verdict(row.ratio <= row.limit))


def line(row: Row | Comparison) -> str:
    """For the terminal, where there are no headings."""
    if isinstance(row, Row):
        return _row(row)
    return _comparison(row, (f"{name} {duration(row.seconds[name])}" for name in COLUMNS if name in row.seconds))


def _comparisons(rows: Sequence[Comparison]) -> str:
    names = [name for name in COLUMNS if any(name in row.seconds for row in rows)]
    lines = (_comparison(row, (duration(row.seconds[n]) if n in row.seconds else "" for n in names)) for row in rows)
    return _table(["Job", *names, "Time against the faster peer", "Target", ""], lines)


def _rows(rows: Sequence[Row]) -> str:
    return _table(["Job", OURS, "Baseline", "Result", "Target", ""], map(_row, rows))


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


def _replace(section: str, *parts: str) -> None:
    between = re.compile(rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    text, found = between.subn(lambda _: "\n\n".join(parts) + "\n", PAGE.read_text("utf-8"), count=1)
    if not found:
        raise SystemExit(f"{PAGE} has no section marked <!-- {section} -->")
    PAGE.write_text(text, "utf-8")


def write_kernels(kind: str, machine: str, rows: Sequence[Row | Comparison]) -> None:
    compared, others = [row for row in rows if isinstance(row, Comparison)], [r for r in rows if isinstance(r, Row)]
    _replace(f"{kind} kernels", machine, _comparisons(compared), _rows(others))


def write_rows(section: str, machine: str, rows: Sequence[Row]) -> None:
    _replace(section, machine, _rows(rows))


def write_service(kind: str, machine: str, rows: Sequence[Row], headline: Headline) -> None:
    image = f"images/performance-{kind}.svg"
    (PAGE.parent / image).write_text(chart(headline), "utf-8")
    names = [name for name in next(iter(headline.values())) if all(name in times for times in headline.values())]
    peers = (_cells(name, *(duration(times[name]) for times in headline.values())) for name in names)
    picture = f"![The same times, as bars]({image})"
    _replace(f"{kind} service", machine, _rows(rows), _table(["", *headline], peers), picture)
