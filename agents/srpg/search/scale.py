"""The coordinates in which step 2 compares outcomes.

A variance-stabilising transform g (Bartlett, 1947) is applied to each column, and its range is mapped to [-1, 1]:

    g(x) = arcsin √x for a proportion,    √x for any other non-negative stimulus,    x otherwise.

That resolves rates near 0 and 1, where constraints usually lie, and keeps predictions within those bounds.
"""

import msgspec
import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import CandidateBatch


class OutcomeScale(msgspec.Struct, frozen=True):
    """The range of outcomes that the simulator produces. Each array is [stimulus + 1].

    Attributes:
        is_proportion: whether a non-negative stimulus has a maximum of 1 per step.
        max_totals: the largest magnitude of each stimulus's total over an episode, and the greatest length.
        sensitivities: [stimulus + 1, feature] the fraction of each column's simulated variation due to each feature.
    """

    low: Array
    high: Array
    is_non_negative: Array
    is_proportion: Array
    lengths_vary: bool
    max_totals: Array
    sensitivities: Array

    @classmethod
    def from_outcomes(
        cls, landmarks: CandidateBatch, real: Array, limits: Array, step_range: Array | None, sensitivities: Array
    ) -> OutcomeScale:
        """Return the range of `landmarks`, widened to at least the spread of the `real` outcomes [row, stimulus + 1].

        `limits` are the constraints, and `step_range` [(minimum, maximum), stimulus] is that of single steps.
        """
        outcomes = landmarks.outcomes
        lengths_vary = bool(np.ptp(outcomes[:, -1]))
        points = np.vstack([outcomes, landmarks.means]) if lengths_vary else landmarks.means
        low, high = points.min(0), points.max(0)
        if len(real):
            high[:-1] = np.maximum(high[:-1], low[:-1] + np.ptp(real[:, :-1], axis=0))
        # A stimulus that is constant in simulation takes its range from reality and from its constraints.
        finite_limits = np.where(np.isfinite(limits), limits, low)
        extent = 2 * np.nanmax(np.abs(np.vstack([real, finite_limits]) - low), axis=0)
        is_constant = high - low <= 1e-9 * np.abs(high)
        high = np.where(is_constant, low + np.where(extent > 0, extent, np.abs(low) + (low == 0)), high)
        if not lengths_vary:
            low[-1], high[-1] = points[0, -1] / 2, 1.5 * points[0, -1]
        observed = np.vstack([outcomes, real])
        is_non_negative = ~(observed < -1e-3 * (high - low)).any(0)
        is_non_negative[-1] = False
        is_proportion = is_non_negative & ~(observed > 1 + 1e-3).any(0) & ~is_constant
        is_proportion[:-1] &= step_range is not None and step_range[1] == 1
        totals = np.column_stack([outcomes[:, :-1] * outcomes[:, -1:], outcomes[:, -1]])
        return cls(low, high, is_non_negative, is_proportion, lengths_vary, np.abs(totals).max(0), sensitivities)

    def _transform_outcomes(self, outcomes: Array) -> Array:
        """Apply g. It is extended beyond its domain, so that it stays increasing."""
        roots = np.copysign(np.sqrt(np.abs(outcomes)), outcomes)
        clipped = roots.clip(-1, 1)
        values = np.where(self.is_proportion, np.arcsin(clipped) + (roots - clipped), roots)
        return np.where(self.is_non_negative, values, outcomes)

    def compute_coordinates(self, outcomes: Array) -> Array:
        """Return g(outcomes), scaled so that `low` is -1 and `high` is 1."""
        low, high = self._transform_outcomes(np.array([self.low, self.high]))
        return (2 * self._transform_outcomes(outcomes) - low - high) / (high - low)

    def compute_outcomes(self, coordinates: Array, variances: Array | float = 0.0) -> Array:
        """Invert `compute_coordinates`, in expectation over additive Gaussian noise with `variances`."""
        low, high = self._transform_outcomes(np.array([self.low, self.high]))
        values = (coordinates * (high - low) + low + high) / 2
        variances = variances * (high - low) ** 2 / 4
        proportions = (1 - np.cos(2 * values.clip(0, np.pi / 2)) * np.exp(-2 * variances)) / 2
        squares = np.where(self.is_proportion, proportions, values.clip(0) ** 2 + variances)
        return np.where(self.is_non_negative, squares, values)
