"""Times moefuse, and its peers in the same process, on the standard cells or on others. Every cell is checked."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from contenders import CONTENDERS, Job
from layers import Layer, relative_errors
from timing import measure
from workloads import (
    BITS,
    ROUTINGS,
    STANDARD_SHAPES,
    STANDARD_TOKENS,
    Call,
    count_work,
    h100_floor_us,
    make_calls,
    parse_shape,
)

Row = dict[str, Any]

# Relative L2 error against unquantized activations. One row may be twice as far off.
ERROR_BOUNDS = {"bf16": 0.0035, "f16": 0.0035, "fp8": 0.048, "mxfp8": 0.048, "nvfp4": 0.2}
# Peers round more often. This much more still tells a right answer from a wrong one.
PEER_ALLOWANCE = 0.015


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--formats", nargs="+", metavar="FORMAT[:PRECISION]", help=f"of {', '.join(BITS)} (default: the standard ones)")
    add("--shapes", nargs="+", metavar="MODEL[-tpN][-epN]", help="default: each format's standard ones")
    add("--tokens", nargs="+", type=int, default=STANDARD_TOKENS)
    add("--routings", nargs="+", choices=ROUTINGS, default=["uniform"])
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: all that are installed")
    add("--bias", action="store_true", help="give the experts biases (moefuse alone)")
    add("--batch-invariant", action="store_true", help="moefuse alone")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--output", type=Path, help="a JSON-lines file to append to")
    add("--first-job", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu runs moefuse alone")
    if min(arguments.tokens) < 1:
        parser.error("--tokens must be positive")
    try:
        arguments.cases = list(select_cases(arguments.formats, arguments.shapes))
    except ValueError as error:
        parser.error(str(error))
    if not arguments.cases:
        parser.error("no standard cell has those formats and shapes; give both --formats and --shapes")
    installed = [name for name, contender in CONTENDERS.items() if contender.installed]
    arguments.contenders = arguments.contenders or (installed if arguments.device == "cuda" else ["moefuse"])
    return arguments


def select_cases(formats: list[str] | None, shapes: list[str] | None) -> Iterator[tuple[str, str, str]]:
    """Format, precision and shape. One of the two lists filters the standard cells; both give all their pairs."""
    for name in shapes or ():
        parse_shape(name)
    for wanted in formats or [":".join(case) for case in STANDARD_SHAPES]:
        format, _, precision = wanted.partition(":")
        if format not in BITS or precision not in ("", *ERROR_BOUNDS):
            raise ValueError(f"format is {wanted!r}; it must be one of {', '.join(BITS)}, with any :PRECISION")
        precision = precision or (format if format in ("f16", "fp8") else "bf16")
        # A variant runs on the shapes of its plain neighbour.
        neighbour = {"f16": "bf16", "hybrid": "nf3"}.get(format, format)
        standard = next(names for (plain, _), names in STANDARD_SHAPES.items() if plain == neighbour)
        for name in shapes or standard:
            if formats or name in standard:
                yield format, precision, name


@dataclass
class Cell:
    description: Row
    calls: list[Call]
    references: list[Tensor]


def make_cells(job: Job, shape_name: str, routings: list[str]) -> list[Cell]:
    layer = job.layer
    cells = []
    for routing, tokens in product(routings, job.tokens):
        calls = make_calls(layer.shape, tokens, routing, layer.dtype, layer.device)
        moved, flops = count_work(layer.shape, layer.format, calls)
        variants = {"bias": layer.down_bias is not None, "batch_invariant": job.batch_invariant}
        description = {
            "format": layer.format,
            "precision": job.precision,
            "shape": shape_name,
            "tokens": tokens,
            "routing": routing,
            "variant": "+".join(name for name, on in variants.items() if on),
            "bytes": moved,
            "flops": flops,
            "floor_us": round(h100_floor_us(job.precision, moved, flops), 1),
            "device": torch.cuda.get_device_name() if layer.device == "cuda" else "cpu",
        }
        cells.append(Cell(description, calls, []))
    references = iter(layer.reference([call for cell in cells for call in cell.calls]))
    for cell in cells:
        cell.references = [next(references) for _ in cell.calls]
    return cells


def run_contender(name: str, job: Job, cells: list[Cell]) -> Iterator[Row]:
    """A row for every cell, with a `failure` in place of a time where the contender raised or was wrong."""
    contender = CONTENDERS[name]
    bound = ERROR_BOUNDS[job.precision] + (0 if name == "moefuse" else PEER_ALLOWANCE)
    prepared = None
    for cell in cells:
        row = {"contender": name, **cell.description}
        try:
            prepared = prepared or contender.prepare(job)
            us, outputs = measure(prepared.run, cell.calls)
            references = job.layer.reference(cell.calls, prepared.matrices) if prepared.matrices else cell.references
            error, row_error = relative_errors(outputs, references)
            row |= {"version": contender.version}
            if error <= bound and row_error <= 2 * bound:
                row |= {"us": round(us, 2), "error": round(error, 5), "row_error": round(row_error, 5)}
            else:
                row["failure"] = f"wrong: error {error:.3g}, and {row_error:.3g} in one row, after {us:.1f} us"
        except Exception as problem:
            traceback.print_exc(limit=-4)
            row["failure"] = f"{type(problem).__name__}: {str(problem).strip()[:300]}"
        yield row
        if prepared is None or not device_works(job.layer.device):
            return
        if "failure" in row:
            prepared = None  # a call that stopped halfway may have left state behind


def device_works(device: str) -> bool:
    try:
        if device == "cuda" and torch.cuda.current_stream() != torch.cuda.default_stream():
            return False  # a capture failed, which torch does not unwind
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False


def show(row: Row) -> str:
    cell = f"{row['contender']:15} {row['format'] + ':' + row['precision']:11} {row['shape']:14} T={row['tokens']:<5}"
    cell += "" if row["routing"] == "uniform" else f" {row['routing']:4}"
    if "failure" in row:
        return f"{cell} FAILED {row['failure']}"
    us = row["us"]
    rates = f"{row['bytes'] / us / 1e6:5.2f} TB/s {row['flops'] / us / 1e6:4.0f} TFLOP/s"
    return f"{cell} {us:8.1f} us {rates} {us / row['floor_us']:5.2f}x floor  error {row['error']:.4f}"


@torch.no_grad()
def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    failed = arguments.first_job > 0
    built = None
    for index, (case, name) in enumerate(product(arguments.cases, arguments.contenders)):
        format, precision, shape = case
        plain = not (arguments.bias or arguments.batch_invariant)
        if index < arguments.first_job or not CONTENDERS[name].runs(format, precision, plain):
            continue
        if case != built:
            layer = Layer(parse_shape(shape), format, arguments.device, bias=arguments.bias)
            job = Job(layer, precision, arguments.tokens, arguments.batch_invariant)
            cells, built = make_cells(job, shape, arguments.routings), case
        for row in run_contender(name, job, cells):
            failed |= "failure" in row
            print(show(row), flush=True)
            if arguments.output:
                with arguments.output.open("a") as results:
                    print(json.dumps(row), file=results)
        if not device_works(arguments.device):  # a bad access ends a process's use of the GPU
            os.execv(sys.executable, [sys.executable, __file__, *words, f"--first-job={index + 1}"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
