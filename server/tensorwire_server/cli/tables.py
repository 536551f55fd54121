"""Plain tables for the terminal."""

from collections.abc import Sequence


def print_table(headings: str, rows: Sequence[Sequence[object]]) -> None:
    lines = [
        headings.split(),
        *(["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
