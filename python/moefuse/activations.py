"""The function between an expert's two matrix products.

Below, g and u are the gate and up products with their biases, and clip(u) is clamp(u, -limit, limit).
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class Activation:
    """What every activation is made of. Build one through a subclass."""

    kind: str
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = math.inf

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class SwiGLU(Activation):
    """m sigmoid(alpha m) (clip(u) + beta), where m = min(g, limit). gpt-oss has limit=7, alpha=1.702, beta=1."""

    def __init__(self, *, limit: float = math.inf, alpha: float = 1.0, beta: float = 0.0) -> None:
        super().__init__("swiglu", alpha, beta, limit)


class SwiGLUStep(Activation):
    """min(g sigmoid(alpha g), limit) (clip(u) + beta): the clamp comes after the SiLU."""

    def __init__(self, *, limit: float, alpha: float = 1.0, beta: float = 0.0) -> None:
        super().__init__("swiglu_step", alpha, beta, limit)


class GeGLU(Activation):
    """gelu(g) u, with `approximate` as in torch.nn.GELU."""

    def __init__(self, *, approximate: Literal["none", "tanh"] = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
        super().__init__("geglu_tanh" if approximate == "tanh" else "geglu")


class SiTU(Activation):
    """alpha tanh(g / alpha) sigmoid(g) beta tanh(u / beta). beta=0 leaves u as it is."""

    def __init__(self, *, alpha: float, beta: float = 0.0) -> None:
        super().__init__("situ", alpha, beta)


class ReLU2(Activation):
    """max(u, 0)^2, for experts without a gate."""

    def __init__(self) -> None:
        super().__init__("relu2")
