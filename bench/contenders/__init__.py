"""The libraries that the benchmark runs. Each is imported from its own package, and only when it is asked for."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from layers import Layer, Matrices
from timing import Run


@dataclass(frozen=True)
class Job:
    layer: Layer
    precision: str
    tokens: list[int]
    batch_invariant: bool = False


@dataclass(frozen=True)
class Prepared:
    run: Run
    matrices: Matrices | None = None
    """The weights that it really runs on, if it could not take the layer's own."""


@dataclass(frozen=True)
class Contender:
    package: str
    distribution: str
    builder: str
    """module:function in this folder."""
    cases: tuple[str, ...] = ()
    """The format:precision pairs that a peer runs."""

    @property
    def installed(self) -> bool:
        return find_spec(self.package) is not None

    @property
    def version(self) -> str:
        try:
            return version(self.distribution)
        except PackageNotFoundError:  # a folder on PYTHONPATH
            return getattr(import_module(self.package), "__version__", "unknown")

    def runs(self, format: str, precision: str, plain: bool) -> bool:
        return not self.cases or (plain and f"{format}:{precision}" in self.cases)

    def prepare(self, job: Job) -> Prepared:
        module, function = self.builder.split(":")
        prepared: Prepared = getattr(import_module(f"{__name__}.{module}"), function)(job)
        return prepared


_HUMMING_CASES = ("fp8:fp8", "mxfp4:bf16", "mxfp4:fp8", "nvfp4:bf16", "nf3:bf16")

CONTENDERS = {
    "moefuse": Contender("moefuse", "moefuse", "with_moefuse:prepare"),
    "torch": Contender("torch", "torch", "with_torch:prepare", ("bf16:bf16",)),
    "transformers": Contender("transformers", "transformers", "with_transformers:prepare", ("bf16:bf16",)),
    "humming-indexed": Contender("humming", "humming-kernels", "with_humming:prepare_indexed", _HUMMING_CASES),
    "humming-grouped": Contender("humming", "humming-kernels", "with_humming:prepare_grouped", _HUMMING_CASES),
    "vllm-triton": Contender("vllm", "vllm", "with_vllm:prepare", ("bf16:bf16", "f16:f16", "fp8:fp8")),
    "triton_kernels": Contender("triton_kernels", "triton_kernels", "with_triton_kernels:prepare", ("mxfp4:bf16",)),
}
