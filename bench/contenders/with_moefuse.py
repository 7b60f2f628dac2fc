"""moefuse, through its Python API."""

from typing import Any

import moefuse
from contenders import Job, Prepared
from layers import Part


def prepare(job: Job) -> Prepared:
    banks = [moefuse.Bank(_pack(job, part), first_expert=part.first) for part in job.layer.parts]
    return Prepared(moefuse.Banks(banks) if len(banks) > 1 else banks[0].experts)


def _pack(job: Job, part: Part) -> moefuse.Experts:
    options: dict[str, Any] = {"precision": job.precision, "batch_invariant": job.batch_invariant}
    if job.layer.gate_up_bias is not None and job.layer.down_bias is not None:
        own = slice(part.first, part.first + len(part.down))
        options["gate_bias"], options["up_bias"] = job.layer.gate_up_bias[own].chunk(2, dim=1)
        options["down_bias"] = job.layer.down_bias[own]
    return moefuse.Experts(*moefuse.split_gate_up(part.gate_up, "gate_first"), part.down, **options)
