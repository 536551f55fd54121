"""Plain tables for the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from tensorwire_shared.errors import one_line


def print_table(headings: str, rows: Sequence[Sequence[object]]) -> None:
    lines = [headings.split(), *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())
