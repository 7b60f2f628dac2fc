"""Turns the results of cells.py into Markdown tables, and a plot of time over the floor against tokens."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

Row = dict[str, Any]
Key = TypeVar("Key", bound=Hashable)

OURS = "moefuse"
CELL = ("format", "precision", "variant", "routing", "shape", "tokens")
TOKEN_RANGES = {"1": range(1, 2), "2 to 512": range(2, 513), "over 512": range(513, 2**31), "all": range(2**31)}


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def cell_of(row: Row) -> tuple[Any, ...]:
    return tuple(row[field] for field in CELL)


def case_of(row: Row) -> str:
    notes = [note for note in (row["variant"], row["routing"]) if note not in ("", "uniform")]
    return ", ".join([f"{row['format']} x {row['precision']}", *notes])


def read(paths: list[Path]) -> list[Row]:
    """A later result replaces an earlier one. A peer counts with its best layout, and only where it was right."""
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    if len(devices := {row["device"] for row in rows}) != 1:
        raise SystemExit(f"the results must be from one kind of device; these are from {sorted(devices)}")
    latest = {(row["contender"], cell_of(row)): row for row in rows}.values()
    if wrong := [row for row in latest if row["contender"] == OURS and "failure" in row]:
        raise SystemExit(f"moefuse failed in {len(wrong)} cells, such as {cell_of(wrong[0])}")
    timed = (row | {"library": row["contender"].split("-")[0]} for row in latest if "failure" not in row)
    layouts = grouped(timed, lambda row: (row["library"], cell_of(row)))
    return [min(group, key=lambda row: row["us"]) for group in layouts.values()]


def compare(rows: list[Row]) -> list[Row]:
    """moefuse's rows, each with the fastest peer's as "peer" if one ran."""
    peers = grouped((row for row in rows if row["library"] != OURS), cell_of)
    return [
        row | {"peer": min(peers[cell_of(row)], key=lambda peer: peer["us"], default=None)}
        for row in rows
        if row["library"] == OURS
    ]


def markdown(header: list[str], lines: Iterable[Sequence[object]]) -> str:
    rows: list[Sequence[object]] = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def summary(cells: list[Row]) -> str:
    def line(name: str, group: list[Row]) -> list[object]:
        gains = [cell["peer"]["us"] / cell["us"] for cell in group if cell["peer"]]
        over_floor = geometric_mean(cell["us"] / cell["floor_us"] for cell in group)
        against_peers = [f"{geometric_mean(gains):.2f}", f"{min(gains):.2f}"] if gains else ["", ""]
        return [name, len(group), f"{over_floor:.2f}", len(gains), *against_peers]

    groups = {name: [cell for cell in cells if cell["tokens"] in tokens] for name, tokens in TOKEN_RANGES.items()}
    header = ["tokens", "cells", "time / floor", "cells with a peer", "speed / best peer", "in the worst cell"]
    return markdown(header, (line(name, group) for name, group in groups.items() if group))


def table(cells: list[Row]) -> str:
    def line(cell: Row) -> list[object]:
        us, peer = cell["us"], cell["peer"]
        rates = [f"{cell['bytes'] / us / 1e6:.2f}", f"{cell['flops'] / us / 1e6:.0f}", f"{us / cell['floor_us']:.2f}"]
        against = [peer["library"], f"{peer['us']:.1f}", f"{peer['us'] / us:.2f}"] if peer else ["", "", ""]
        return [cell["shape"], cell["tokens"], f"{us:.1f}", *rates, *against]

    header = ["shape", "tokens", "us", "TB/s", "TFLOP/s", "time / floor", "best peer", "its us", "speed / peer"]
    return markdown(header, map(line, sorted(cells, key=cell_of)))


def plot(rows: list[Row], path: Path) -> None:
    cases = grouped(rows, case_of)
    libraries = sorted({row["library"] for row in rows}, key=lambda name: (name != OURS, name))
    columns = min(len(cases), 3)
    lines = -(-len(cases) // columns)
    figure = Figure(figsize=(3.8 * columns, 2.7 * lines + 0.8), layout="constrained")
    legend = {}
    for index, (case, group) in enumerate(sorted(cases.items())):
        axes = figure.add_subplot(lines, columns, index + 1, sharey=figure.axes[0] if index else None)
        for library, results in grouped(group, lambda row: row["library"]).items():
            by_tokens = sorted(grouped(results, lambda row: row["tokens"]).items())
            tokens = [count for count, _ in by_tokens]
            ratios = [[row["us"] / row["floor_us"] for row in shapes] for _, shapes in by_tokens]
            color, width = f"C{libraries.index(library)}", 2.5 if library == OURS else 1.3
            (legend[library],) = axes.plot(
                tokens, list(map(geometric_mean, ratios)), ".-", color=color, linewidth=width
            )
            axes.fill_between(
                tokens, list(map(min, ratios)), list(map(max, ratios)), color=color, alpha=0.15, linewidth=0
            )
        ticks = sorted({row["tokens"] for row in group})
        axes.set(title=case, xscale="log", xlabel="tokens", ylabel="" if index % columns else "time / floor")
        axes.set_xticks(ticks, map(str, ticks))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.axhline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.3)
    figure.suptitle(f"{rows[0]['device']}. Lower is better; lines are geometric means over shapes, bands their range.")
    figure.legend([legend[name] for name in libraries], libraries, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON-lines files")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file to write")
    arguments = parser.parse_args()
    rows = read(arguments.results)
    cells = compare(rows)
    versions = ", ".join(sorted({f"{row['library']} {row['version']}" for row in rows}))
    print(f"Measured on {rows[0]['device']} with {versions}. Ratios over several cells are geometric means.\n")
    print(summary(cells))
    for case, group in sorted(grouped(cells, case_of).items()):
        print(f"\n### {case}\n\n{table(group)}")
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
