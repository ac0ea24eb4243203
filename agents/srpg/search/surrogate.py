"""The surrogate model: the real reward and the real stimuli of any candidate, with their uncertainty.

    simulated outcomes ──(discrepancy.py)──▶ real outcomes ──(utility.py)──▶ reward

A policy's value is the utility averaged over its episodes. The uncertainty of the real outcomes is propagated through
the utility's gradient (the delta method).
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import NO_KEY, CandidateBatch
from rlenvs.agents.srpg.history import RewardObservation
from rlenvs.agents.srpg.search.constants import ACQUISITION, GP, OUTLIERS, UTILITY
from rlenvs.agents.srpg.search.discrepancy import DiscrepancyModel
from rlenvs.agents.srpg.search.scale import OutcomeScale
from rlenvs.agents.srpg.search.training_data import TrainingData
from rlenvs.agents.srpg.search.utility import (
    UNDEFINED_UTILITY,
    OutcomeEncoder,
    UtilityFormula,
    UtilityModel,
    evaluate_formula,
    find_rating_step,
)


class Forecast(NamedTuple):
    """Each field has one entry per candidate.

    Attributes:
        reward: the expected real reward.
        std: its standard deviation.
        difference_std: the standard deviation of its difference from the first candidate's.
        noise_std: the standard deviation of one trial's reward around it.
        outcomes: [candidate, stimulus + 1] the expected real outcome.
        coordinate_std: [candidate, stimulus + 1] its standard deviation, in `OutcomeScale` coordinates.
    """

    reward: Array
    std: Array
    difference_std: Array
    noise_std: Array
    outcomes: Array
    coordinate_std: Array


class SurrogateModel:
    """The posterior given all observations.

    Args:
        observations: at least one.
        trials: the candidates of the observations that are trials, in order.
        scale: the range of simulated outcomes.
        limits: [(lower, upper), stimulus + 1] the constraints, infinite where there are none.
        formula: the utility, if it is known.
        assume_mismatch: see `DiscrepancyModel`.
        starts: the previous fit's `settings`.

    Attributes:
        reported: [observation, stimulus + 1] with NaN where missing.
        outcomes: the same with missing values imputed.
        rewards: [observation], from the formula where missing.
        is_outlier: [observation] whether its reward or a stimulus was left out.
        is_penalty: [observation] whether its reward was left out for being too low.
        reward_limits: the interval that contains any expected reward.
        settings: the fitted hyperparameters, by name.
    """

    def __init__(
        self,
        observations: Sequence[RewardObservation],
        trials: CandidateBatch | None,
        scale: OutcomeScale,
        limits: Array,
        formula: UtilityFormula | None,
        assume_mismatch: bool,
        starts: dict[str, list[int]],
    ) -> None:
        self.scale = scale
        self.trials = trials
        self.is_trial = np.array([observation.proposal is not None for observation in observations])
        self.reported = np.array([_get_reported_outcome(observation, len(scale.low)) for observation in observations])
        self.is_breach = (self.reported < limits[0]) | (self.reported > limits[1])
        self._formula = formula
        self._starts = starts
        real = self.reported[self.is_trial]
        self.discrepancy = DiscrepancyModel(scale, trials, real, limits, assume_mismatch, starts)
        self.settings = dict(self.discrepancy.settings)
        self._impute_outcomes()

        self._has_reward = np.array([observation.reward is not None for observation in observations])
        self.rewards = evaluate_formula(formula, self.outcomes)
        self.rewards[self._has_reward] = [entry.reward for entry in observations if entry.reward is not None]
        self._variances = np.array([observation.reward_std or 0.0 for observation in observations]) ** 2
        self.reward_limits = -np.inf, np.inf
        if formula is None and (step := find_rating_step(self.rewards)):
            self._variances += step**2 / 12  # of a uniform rounding error
            self.reward_limits = float(self.rewards.min()), float(self.rewards.max())
        self._is_direct = False
        self.utility = self._select_utility()

        self.is_outlier = self.utility.is_outlier.copy()
        self.is_outlier[self.is_trial] |= self.discrepancy.is_outlier.any(1)
        self.is_penalty = self.utility.is_outlier.copy()
        if self.is_penalty.any():
            self.is_penalty &= self.rewards < self.utility.predict_mean(self.outcomes, self.features)
        self.inlier_rewards = self.rewards[~self.utility.is_outlier]
        corners = np.where(np.eye(len(scale.low), dtype=bool), scale.high, scale.low)
        values = evaluate_formula(formula, corners)
        values = values[values > UNDEFINED_UTILITY]
        self.reward_range = float(max(np.ptp(self.inlier_rewards), np.ptp(values) if len(values) else 0)) or 1.0

    def _impute_outcomes(self) -> None:
        """Replace missing and outlying stimuli by their forecasts, and a missing length by the most similar one."""
        scale = self.scale
        trials = self.trials
        self.outcomes = self.reported.copy()
        self._imputation_variances = np.zeros(self.outcomes.shape)
        self.features = np.zeros((len(self.outcomes), scale.sensitivities.shape[1]))
        self._is_incomplete = np.zeros(len(self.outcomes), bool)
        typical_length = (scale.low[-1] + scale.high[-1]) / 2
        if trials is not None:
            real = self.discrepancy.predict(trials)
            reported = np.where(self.discrepancy.is_outlier, np.nan, self.reported[self.is_trial])
            is_missing = np.isnan(reported)
            imputed = np.where(is_missing, real.means, reported)
            if scale.lengths_vary:
                offsets = (real.outcomes - trials.repeat_rows(imputed)) / (scale.high - scale.low)
                distances = np.split((offsets[:, :-1] ** 2).sum(1), np.cumsum(trials.counts)[:-1])
                nearest = np.cumsum(trials.counts) - trials.counts + [part.argmin() for part in distances]
                is_inferred = is_missing[:, -1] & ~is_missing.all(1)
                imputed[is_inferred, -1] = real.outcomes[nearest[is_inferred], -1]
            variances = trials.average_rows((real.outcomes - trials.repeat_rows(real.means)) ** 2) + real.std**2
            self.outcomes[self.is_trial] = imputed
            self._imputation_variances[self.is_trial] = variances * is_missing
            self._is_incomplete[self.is_trial] = is_missing[:, :-1].any(1)
            self.features[self.is_trial] = trials.features
            typical_length = np.median(imputed[:, -1])
        self.outcomes[np.isnan(self.outcomes[:, -1]), -1] = typical_length

    def _select_utility(self) -> UtilityModel:
        """Fit the utility under each applicable encoding, and return the fit with the highest evidence."""
        is_mostly_missing = bool(self._is_incomplete.mean() > 0.5)
        best = self._fit_utility("means", self.outcomes, is_mostly_missing)
        if self._formula is None and (self.scale.lengths_vary or np.ptp(self.outcomes[:, -1])):
            totals = self._fit_utility("totals", self.outcomes, is_mostly_missing)
            best = best if best.log_evidence + UTILITY.encoding_log_prior > totals.log_evidence else totals
        if self._is_incomplete.any() and not is_mostly_missing:
            steps = np.sqrt(self._imputation_variances)
            self._variances += ((best.predict(self.outcomes, self.features, steps).gradient * steps) ** 2).sum(1)
            return self._fit_utility(best.encoder.mode, self.outcomes, False)
        # If the reported stimuli are mostly measurement noise, the simulated ones explain the rewards better.
        is_poor_fit = best.noise_std > self.rewards.std() / 4 or best.is_outlier.any()
        is_noisy = self.discrepancy.has_excess_noise and is_poor_fit
        if is_noisy and self.trials is not None and self.is_trial.all() and len(self.rewards) >= GP.min_observations:
            direct = self._fit_utility(best.encoder.mode, self.trials.means, True)
            self._is_direct = direct.log_evidence + UTILITY.encoding_log_prior > best.log_evidence
            return direct if self._is_direct else best
        return best

    def _fit_utility(self, mode: Literal["means", "totals"], outcomes: Array, use_features: bool) -> UtilityModel:
        encoder = OutcomeEncoder(mode, self.scale, outcomes, use_features)
        residuals = self.rewards - evaluate_formula(self._formula, outcomes)
        residuals *= np.abs(residuals) > 1e-9 * np.abs(self.rewards)
        variances = self._variances
        if residuals.any() and not self._has_reward.all():  # a row without a reward has no informative residual
            variances = np.where(self._has_reward, variances, 1e6 * np.abs(residuals).max() ** 2)
        size = len(outcomes)
        inputs = encoder.encode_outcomes(outcomes, self.features)
        data = TrainingData(
            inputs, residuals, variances, self.is_trial.cumsum() * self.is_trial, np.full(size, NO_KEY), np.ones(size)
        )
        name = f"utility of {mode}" + " and features" * use_features
        model = UtilityModel(encoder, data, self._formula, self._starts.get(name))
        if model.process:
            self.settings[name] = model.process.setting
        return model

    def compute_interval(self, forecast: Forecast, coverage: float) -> tuple[float, float]:
        """Return the credible interval of the first candidate's reward.

        Its lower limit allows for selection bias: the recommendation has the highest of several noisy forecasts.
        A few ratings cannot identify the utility's shape, so for ratings it also contains the confidence interval of
        the mean of those nearby.
        """
        from scipy.special import stdtrit

        # Student's t, since the variance is estimated from the same few rewards.
        quantiles = stdtrit(max(len(self.inlier_rewards) - 2, 1), [(1 - coverage) / 2, (1 + coverage) / 2])
        bounds = forecast.reward[0] + (quantiles - [ACQUISITION.pessimism, 0]) * forecast.std[0]
        if math.isfinite(self.reward_limits[0]):
            offsets = (self.outcomes - forecast.outcomes[0]) / (self.scale.high - self.scale.low)
            ratings = [forecast.reward[0], *self.rewards[np.linalg.norm(offsets, axis=1) < OUTLIERS.neighbour_radius]]
            bounds = np.append(bounds, np.mean(ratings) + quantiles * self.utility.noise_std / math.sqrt(len(ratings)))
        bounds = bounds.clip(*self.reward_limits)
        return float(bounds.min()), float(bounds.max())

    def predict(self, batch: CandidateBatch, is_episodic: bool = False) -> Forecast:
        """Forecast each candidate. With `is_episodic`, the utility's uncertainty is averaged over the outcomes too."""
        real = self.discrepancy.predict(batch)
        outcomes, means = (batch.outcomes, batch.means) if self._is_direct else (real.outcomes, real.means)
        outcome_std = real.std * (self.discrepancy.is_active and not self._is_direct)
        errors = np.column_stack([batch.standard_errors, np.zeros(len(means))])
        steps = np.hypot(outcome_std, errors)
        posterior = self.utility.predict(means, batch.features, steps if steps.any() else None)
        reward = posterior.mean
        utility_std = np.sqrt(posterior.variance)
        correlation = (posterior.covariance / (utility_std * utility_std[0] + 1e-300)).clip(-1, 1)
        if len(outcomes) > len(means) and is_episodic:
            by_episode = self.utility.predict(outcomes, batch.repeat_rows(batch.features))
            reward = batch.average_rows(by_episode.mean)
            utility_std = batch.average_rows(np.sqrt(by_episode.variance))
        elif len(outcomes) > len(means):
            reward = batch.average_rows(self.utility.predict_mean(outcomes, batch.repeat_rows(batch.features)))

        effects = posterior.gradient * outcome_std
        simulation_variance = ((posterior.gradient * errors) ** 2).sum(1)
        variance = utility_std**2 + (effects**2).sum(1) + simulation_variance
        covariance = correlation * utility_std * utility_std[0] + (real.correlation * effects) @ effects[0]
        difference_std = np.sqrt(np.maximum(variance + variance[0] - 2 * covariance, 0))
        difference_std[(batch.keys == batch.keys[0]) & (batch.keys != NO_KEY)] = 0
        if self.discrepancy.is_active:  # errors of several stimuli that move together may add up
            correlated = ((effects @ self.discrepancy.residual_correlation) * effects).sum(1)
            variance += (correlated - (effects**2).sum(1)).clip(0)
        noise_std = np.sqrt(self.utility.noise_std**2 + ((posterior.gradient * real.episode_std) ** 2).sum(1))
        return Forecast(reward, np.sqrt(variance), difference_std, noise_std, real.means, real.coordinate_std)


def _get_reported_outcome(observation: RewardObservation, n_columns: int) -> Array:
    frequencies = np.full(n_columns - 1, np.nan) if observation.frequencies is None else observation.frequencies
    return np.append(frequencies, observation.length or np.nan)
