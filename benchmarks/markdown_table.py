"""Prints tables in Markdown."""

from collections.abc import Iterable, Mapping, Sequence


def print_table(headings: Sequence[str], rows: Mapping[str, Iterable[str]]) -> None:
    """Each row's title goes under the first heading."""
    print_head(headings)
    for title, cells in rows.items():
        print_row([title, *cells])
    print(flush=True)


def print_head(headings: Sequence[str]) -> None:
    print_row(headings)
    print_row(["---"] + ["--:"] * (len(headings) - 1))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
