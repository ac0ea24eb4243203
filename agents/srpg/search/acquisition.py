"""The acquisition function, and the safety conditions under which a candidate is admissible.

A trial maximises its optimistic improvement over the incumbent, weighted by its probability of feasibility and by the
fraction of its reward's variance that is not noise (augmented improvement; Huang et al., 2006):

    a(x) = P(feasible) · (μ + β σ - μ*)₊ · (1 - σ_noise / √(σ² + σ_noise²))

The recommendation maximises a lower confidence bound, and a design trial its distance from the earlier trials.
"""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import CandidateBatch, compute_distances
from rlenvs.agents.srpg.search.constants import ACQUISITION, DISCREPANCY, OUTLIERS
from rlenvs.agents.srpg.search.scale import OutcomeScale
from rlenvs.agents.srpg.search.surrogate import Forecast, SurrogateModel

_PENALTY = 1000.0
"""Per unit of violation. Any value that outweighs the scores, which are of order 1, gives the same ranking."""


class TrialLocations(NamedTuple):
    """Where trials lie, each [trial, coordinate] as `compute_locations` gives them."""

    acceptable: Array
    """The centres of the trust region. Empty if there is no trust region."""
    succeeded: Array
    failed: Array
    withdrawn: Array
    pending: Array
    logged: Array


def compute_locations(scale: OutcomeScale, limits: Array, means: Array, features: Array) -> Array:
    """Return the coordinates in which distances between candidates are measured.

    Each stimulus has a range of about 1. A feature counts by its effect on the stimuli, or on a constrained one if
    that is larger, since a breach that the simulator cannot show may depend on one parameter.
    """
    stimuli = (means[:, :-1] - scale.low[:-1]) / (scale.high - scale.low)[:-1]
    if scale.lengths_vary:
        stimuli = means[:, :-1] * means[:, -1:] / np.maximum(scale.max_totals[:-1], 1e-300)
    weights = np.vstack([scale.sensitivities[:-1].mean(0), scale.sensitivities[np.isfinite(limits).any(0)]]).max(0)
    return np.hstack([stimuli, features * np.sqrt(weights)])


@dataclasses.dataclass(frozen=True)
class Acquisition:
    """The `Objective` for one decision.

    Attributes:
        mode: what is being chosen.
        model: None before the first observation.
        scale: the range of simulated outcomes.
        limits: [(lower, upper), stimulus + 1] the constraints.
        locations: of the trials so far.
        baseline: the candidate that a trial must not fall far below, if any.
        is_episodic: see `SurrogateModel.predict`.
        trust_radius: the distance from `locations.acceptable` beyond which a trial is penalised.
        is_strict: whether the margins are those of a recommendation, as for a trial after too many breaches.
        optimism: β.
        incumbent_reward: μ*.
        min_reward: the least that a lower confidence bound of a trial's reward may be.
        design_centre: [coordinate] among equally novel candidates, a design trial is the one nearest to this.
        design_spacing: the distance from earlier trials beyond which candidates are equally novel.
        margin: added to every safety condition.
    """

    mode: Literal["design", "trial", "recommendation"]
    model: SurrogateModel | None
    scale: OutcomeScale
    limits: Array
    locations: TrialLocations
    baseline: CandidateBatch | None
    is_episodic: bool
    trust_radius: float
    is_strict: bool
    optimism: float = 0.0
    incumbent_reward: float = 0.0
    min_reward: float = -np.inf
    design_centre: Array | float = 0.0
    design_spacing: float = np.inf
    margin: float = 0.0

    def add_margin(self, margin: float) -> Acquisition:
        """Return a copy with every safety condition tightened by `margin`."""
        return dataclasses.replace(self, margin=self.margin + margin)

    @property
    def reward_range(self) -> float:
        """The unit of the scores."""
        return self.model.reward_range if self.model else 1.0

    def compute_forecast(self, batch: CandidateBatch) -> tuple[Forecast, Array]:
        """Return the forecast, and [candidate] the expected gain over the baseline, to which differences refer."""
        zeros = np.zeros(len(batch.means))
        if self.model is None:
            std = np.full(batch.means.shape, DISCREPANCY.prior_std)
            return Forecast(zeros, zeros, zeros, zeros, batch.means, std), zeros
        if self.baseline is None:
            return self.model.predict(batch, self.is_episodic), zeros
        joint = self.model.predict(self.baseline.concatenate(batch), self.is_episodic)
        return Forecast(*(column[1:] for column in joint)), joint.reward[1:] - joint.reward[0]

    def compute_slacks(self, forecast: Forecast) -> tuple[Array, Array]:
        """Return the forecast's distance inside each constraint, and its standard deviation: [candidate, limit]."""
        coordinates = self.scale.compute_coordinates(forecast.outcomes)
        lower, upper = self.scale.compute_coordinates(self.limits)
        # A limit at a stimulus's own bound holds for certain on one side, and only to some resolution on the other.
        minimum = np.where(self.scale.is_non_negative, 0, np.nan)
        maximum = np.where(self.scale.is_proportion, 1, np.nan)
        lower = np.where(
            self.limits[0] <= minimum, -np.inf, lower - DISCREPANCY.prior_std * (self.limits[0] == maximum)
        )
        upper = np.where(self.limits[1] >= maximum, np.inf, upper + DISCREPANCY.prior_std * (self.limits[1] == minimum))
        is_finite = np.isfinite(np.append(lower, upper))
        slacks = np.hstack([coordinates - lower, upper - coordinates])
        return slacks[:, is_finite], np.tile(forecast.coordinate_std, 2)[:, is_finite]

    def _compute_required_forecast(self, batch: CandidateBatch) -> Forecast:
        is_needed = self.mode != "design" or np.isfinite(self.limits).any()
        return (self if is_needed else dataclasses.replace(self, model=None)).compute_forecast(batch)[0]

    def compute_violations(self, batch: CandidateBatch) -> Array:
        """Return [candidate] summed violations of the safety conditions: 0 for an admissible candidate."""
        return self._compute_violations(
            compute_locations(self.scale, self.limits, batch.means, batch.features),
            self._compute_required_forecast(batch),
        )

    def _compute_violations(self, points: Array, forecast: Forecast) -> Array:
        locations = self.locations
        is_trial = self.mode != "recommendation"
        excesses = [np.full(len(points), -np.inf)]
        if np.isfinite(self.limits).any():
            std = forecast.coordinate_std
            if is_trial and self.is_strict and self.model:  # an episode may break a constraint that its mean satisfies
                std = np.hypot(std, self.model.discrepancy.episode_std)
            slacks, std = self.compute_slacks(forecast._replace(coordinate_std=std))
            z_score = ACQUISITION.recommendation_z_score if self.is_strict else ACQUISITION.trial_z_score
            excesses += list((z_score * std - slacks).T)
        failures = np.vstack([locations.failed, locations.withdrawn]) if is_trial else locations.failed
        if len(failures):  # inverse-distance weighting
            failed, succeeded = (
                ((compute_distances(points, others) ** 2 + ACQUISITION.neighbour_radius**2) ** -2.0).sum(1)
                for others in (failures, locations.succeeded)
            )
            excesses.append(
                failed / (failed + succeeded + 1) - ACQUISITION.max_failure_probability / (1 + self.is_strict)
            )
        lower_bound = forecast.reward - ACQUISITION.pessimism * forecast.difference_std
        excesses.append((self.min_reward - lower_bound) / self.reward_range)
        return (np.array(excesses) + self.margin).clip(0).sum(0)

    def compute_scores(self, batch: CandidateBatch) -> Array:
        """Return [candidate] acquisition values for `mode`, minus the safety and trust-region penalties."""
        from scipy.special import ndtr

        locations = self.locations
        points = compute_locations(self.scale, self.limits, batch.means, batch.features)
        forecast = self._compute_required_forecast(batch)
        penalty = _PENALTY * self._compute_violations(points, forecast)
        if len(locations.acceptable):
            radii = compute_distances(points, locations.acceptable) / self.trust_radius
            penalty += ACQUISITION.trust_penalty * (radii.min(1) - 1).clip(0) ** 2
        if self.mode == "recommendation":
            bound = forecast.reward - ACQUISITION.pessimism * forecast.std
            return (bound - self.incumbent_reward) / self.reward_range - penalty
        if self.mode == "design":
            tried = np.vstack(locations[1:])
            novelty = compute_distances(points, tried).min(1, initial=self.design_spacing) if len(tried) else 0
            return novelty - ACQUISITION.centre_weight * np.linalg.norm(points - self.design_centre, axis=1) - penalty

        assert self.model is not None
        std = forecast.difference_std if self.baseline else forecast.std
        if len(locations.pending):  # local penalisation (González et al., 2016): open trials will reduce σ near them
            distances = compute_distances(points, locations.pending)
            std = std * (1 - np.exp(-((distances / OUTLIERS.neighbour_radius) ** 2))).min(1)
            penalty += (distances < ACQUISITION.neighbour_radius).sum(1)
        bonus = self.optimism * std
        improvement = (forecast.reward + bonus - self.incumbent_reward) / self.reward_range
        weight = 1 - forecast.noise_std / (np.hypot(std, forecast.noise_std) + 1e-300)
        if np.isfinite(self.limits).any():
            slacks, slack_std = self.compute_slacks(forecast)
            weight = weight * ndtr(slacks / slack_std).prod(1)
        return np.where(improvement > 0, weight * improvement, improvement) - penalty
