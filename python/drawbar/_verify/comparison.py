"""Says whether a tensor differs from its reference by more than rounding explains, and if so why it might."""

import dataclasses
import math

import torch
from torch import Tensor

# The relative spacing of fp32's numbers.
FP32_SPACING = 2.0**-23


@dataclasses.dataclass
class Difference:
    """All figures are relative to the reference's norm."""

    distance: float
    scale: float  # how much of the reference the tensor holds
    noise: float  # how far the reference moves when its weights are nudged by a rounding error
    scale_noise: float  # the part of that which only scales it
    spacing: float

    @staticmethod
    def between(actual: Tensor, expected: Tensor, nudged: Tensor, spacing: float) -> "Difference":
        actual, expected, nudged = (one.double().flatten() for one in (actual, expected, nudged))
        norm = float(expected.norm()) or float(nudged.norm()) or 1e-300
        distance, noise = (float((one - expected).norm()) / norm for one in (actual, nudged))
        scale, nudged_scale = (float(one @ expected) / norm / norm if expected.any() else 1 for one in (actual, nudged))
        return Difference(distance, scale, noise, abs(nudged_scale - 1), spacing)

    @property
    def allowed(self) -> float:
        # In fp32, a sum in another order loses more than a nudge shows, and there is room to spare.
        return 3 * self.noise + 4 * self.spacing if self.spacing > FP32_SPACING else 30 * self.noise + 1e-4

    @property
    def allowed_scale(self) -> float:
        """Rounding errors point in all directions, so a wrong scale shows beside the part that no scale explains."""
        unexplained = math.sqrt(max(0.0, self.distance**2 - (self.scale - 1) ** 2))
        return max(0.07, 3 * unexplained, 1.25 * self.noise, 2 * self.scale_noise)

    @property
    def is_rounding(self) -> bool:
        return self.distance <= self.allowed and abs(self.scale - 1) <= self.allowed_scale

    @property
    def is_conclusive(self) -> bool:
        """False if a tensor that is 10% off might pass."""
        return min(self.allowed, self.allowed_scale) < 0.09

    def __str__(self) -> str:
        if self.distance <= self.allowed:
            return f"is {self.scale:.3g} times plain PyTorch's"
        explained = f"where rounding explains {self.allowed:.2g}"
        return f"differs from plain PyTorch's by {self.distance:.2g} of its norm, {explained}"


def is_only_rounding(actual: Tensor, expected: Tensor, nudged: Tensor, largest: float) -> bool:
    """True for a gradient that is zero but for rounding errors, such as that of a bias before a BatchNorm.

    `largest` is the root mean square of the model's largest gradient.
    """
    floor = 16 * FP32_SPACING * largest
    is_zero = root_mean_square(expected) <= max(floor, 3 * root_mean_square(nudged - expected))
    return is_zero and root_mean_square(actual) <= 10 * max(floor, root_mean_square(expected), root_mean_square(nudged))


def root_mean_square(values: Tensor) -> float:
    return float(values.double().norm()) / math.sqrt(max(1, values.numel()))


def is_near(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=0.03)


def cause_of_gradient(
    actual: Tensor, parts: list[list[Tensor]], allowed: float, divisors: dict[str, float], suspects: str
) -> str:
    """`parts` has what each rank's micro-batches add to the reference. Other factors for them may give `actual`."""
    if not actual.any():
        return "the gradient has been lost"
    if not actual.isfinite().all():
        return "an overflow, or a read of memory that holds no values"
    by_rank = [torch.stack(own).double().flatten(1) for own in parts if own]
    wanted, total = actual.double().flatten(), torch.cat(by_rank).sum(0)

    def factors_for(columns: list[Tensor]) -> list[float] | None:
        matrix = torch.stack(columns, 1)
        factors = torch.linalg.lstsq(matrix, wanted[:, None], driver="gelsd").solution[:, 0]
        fits = (matrix @ factors - wanted).norm() <= min(allowed, 0.05) * wanted.norm()
        return factors.tolist() if fits and (len(columns) == 1 or len(wanted) > 2 * len(columns)) else None

    if factors := factors_for([total]):
        return _cause_of_factor(factors[0], divisors)
    if factors := factors_for([own.sum(0) for own in by_rank]):
        return f"the ranks' gradients are not averaged: they count {_listed(factors)} times"
    if len({len(own) for own in by_rank}) == 1 and (factors := factors_for(list(torch.stack(by_rank).sum(0)))):
        return f"the micro-batches are not summed alike: they count {_listed(factors)} times"
    return cause_of_range(wanted, total, allowed) or f"the backward of its layer or a later one is wrong{suspects}"


def cause_of_range(actual: Tensor, expected: Tensor, allowed: float) -> str:
    """Returns "" unless all that is wrong lies in one range of the elements."""
    actual, expected = actual.flatten(), expected.flatten()
    is_wrong = ~((actual - expected).abs() <= allowed * expected.square().mean().sqrt() * 4)
    wrong = is_wrong.nonzero()[:, 0].tolist()
    if not wrong or wrong[-1] - wrong[0] >= 0.7 * len(actual):
        return ""
    return f"only its elements {wrong[0]} to {wrong[-1]} of {len(actual)} differ, as when one shard or tile is wrong"


def _cause_of_factor(factor: float, divisors: dict[str, float]) -> str:
    """Two divisors may be equal, and then either may be the cause."""
    causes = [f"it is not divided by {what}" for what, value in divisors.items() if is_near(factor, value)]
    causes += [f"it is divided twice by {what}" for what, value in divisors.items() if is_near(factor, 1 / value)]
    return ", or ".join(causes) or f"it is right but for a factor of {factor:.3g}"


def _listed(factors: list[float]) -> str:
    return ", ".join(f"{round(factor, 2) + 0:g}" for factor in factors)
