"""torch's grouped matrix product."""

from torch import Tensor
from torch.nn.functional import grouped_mm

from contenders import Job, Prepared, glue


def prepare(job: Job) -> Prepared:
    (part,) = job.layer.parts
    steps = glue.Glue(job.layer.shape.local, job.layer.device)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plan = steps.plan(ids)
        ends = plan.offsets[1:]
        gate_up = grouped_mm(glue.scatter(x, plan), part.gate_up.data.mT, offs=ends)
        return steps.combine(grouped_mm(glue.swiglu(gate_up, plan), part.down.data.mT, offs=ends), plan, weights)

    return Prepared(run)
