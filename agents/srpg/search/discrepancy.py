"""The discrepancy between real and simulated outcomes (Kennedy and O'Hagan, 2001).

For each column of an outcome, with g the transform in scale.py,

    g(real episode) = g(simulated episode) + δ(policy) + noise.

δ is a Gaussian process over the policy's simulated frequencies, plus an individual term for each policy.

For a controller, its inputs also include the parameters, and the change in the simulated stimulus when each parameter
is shifted up or down. A weaker actuator, a biased sensor or an earlier limit makes reality act as the simulator does at
other parameters, and δ is then nearly linear in those changes. So δ is uncertain wherever the simulator is sensitive.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import CandidateBatch
from rlenvs.agents.srpg.search.constants import DISCREPANCY, GP, OUTLIERS
from rlenvs.agents.srpg.search.gaussian_process import AMPLITUDE, NOISE, GaussianProcess, Prior
from rlenvs.agents.srpg.search.outliers import fit_without_outliers
from rlenvs.agents.srpg.search.scale import OutcomeScale
from rlenvs.agents.srpg.search.training_data import TrainingData

# Level indices from which the hyperparameters are searched. From the first alone, a large δ may be taken for noise.
_SMALL_DISCREPANCY = [2, 1, 1, 1, 0, 0, 0]
_LARGE_DISCREPANCY = [5, 1, 1, 0, 0, 0, 0]


class RealOutcomes(NamedTuple):
    """A forecast for a batch of candidates.

    Attributes:
        outcomes: [row, stimulus + 1] the batch's outcomes, corrected.
        means: [candidate, stimulus + 1]
        coordinate_std: [candidate, stimulus + 1] the uncertainty of `means`, in `OutcomeScale` coordinates.
        std: the same in the units of the outcomes; 0 for a stimulus that no trial has reported.
        episode_std: [candidate, stimulus + 1] the standard deviation of a real episode around `means`.
        correlation: [candidate, stimulus + 1] of the error with that of the first candidate.
    """

    outcomes: Array
    means: Array
    coordinate_std: Array
    std: Array
    episode_std: Array
    correlation: Array


class DiscrepancyModel:
    """Predicts real outcomes from simulated ones.

    Args:
        scale: the coordinates.
        trials: the candidate of each trial.
        real: [trial, stimulus + 1] the reported outcomes, with NaN where missing.
        limits: [(lower, upper), stimulus + 1] the constraints. A reported breach is never classified as an outlier.
        assume_mismatch: model δ even if the residuals are consistent with an exact simulator.
        starts: the previous fit's hyperparameters, by name.

    Attributes:
        settings: the fitted hyperparameters, by name.
        is_outlier: [trial, stimulus + 1]
        residual_correlation: [stimulus + 1, stimulus + 1] between the columns' leave-one-out errors.
        episode_std: [stimulus + 1] of a real episode, in `OutcomeScale` coordinates; 0 if δ is not modelled.
        is_significant: [stimulus + 1] whether the residuals are inconsistent with an exact simulator.
    """

    def __init__(
        self,
        scale: OutcomeScale,
        trials: CandidateBatch | None,
        real: Array,
        limits: Array,
        assume_mismatch: bool,
        starts: dict[str, list[int]],
    ) -> None:
        n_columns = len(scale.low)
        is_constrained = np.isfinite(limits).any(0)
        self._scale = scale
        self._processes: dict[int, GaussianProcess] = {}
        self._pooled_std = np.full(n_columns, DISCREPANCY.prior_std)
        self.episode_std = np.zeros(n_columns)
        self._is_reported = ~np.isnan(real).all(0)
        self.settings: dict[str, list[int]] = {}
        self.is_outlier = np.zeros(real.shape, bool)
        self.is_significant = np.zeros(n_columns, bool)
        self.residual_correlation = np.eye(n_columns)
        if trials is None:
            return
        coordinates = scale.compute_coordinates(trials.outcomes)
        expected = trials.average_rows(coordinates)
        variances = trials.average_rows((coordinates - trials.repeat_rows(expected)) ** 2)
        variances = (variances + variances.mean(0)) / 2 + DISCREPANCY.simulation_error**2
        residuals = scale.compute_coordinates(real) - expected
        inputs = self._create_inputs(trials)
        is_breach = (real < limits[0]) | (real > limits[1])
        datasets = {}
        for column in np.flatnonzero(self._is_reported).tolist():
            rows = np.flatnonzero(~np.isnan(real[:, column]))
            ones = np.ones(len(real))
            data = TrainingData(
                inputs[column], residuals[:, column], variances[:, column], ones.cumsum(), trials.keys, ones
            )
            datasets[column] = rows, data.select_rows(rows)
            self.is_significant[column] = _is_significant(datasets[column][1])
            self._pooled_std[column] = np.sum(1 / variances[rows, column]) ** -0.5
        if not (assume_mismatch or is_constrained.any() or self.is_significant.any()):
            return
        errors = np.zeros(real.shape)
        for column, (rows, data) in datasets.items():
            if column == n_columns - 1 and not self.is_significant[column]:
                continue
            # A stimulus that is sometimes 0 counts rare events. Their onset is neither a gross error nor a changepoint.
            is_rare = bool((real[rows, column] == 0).any())
            is_assumed = bool(is_constrained[column] or (assume_mismatch and not scale.sensitivities.size))
            prior = _create_prior(column, scale, is_assumed, bool(is_constrained[column]), has_drift=not is_rare)
            name = f"discrepancy {column}"
            fit = partial(GaussianProcess, prior, starts=[starts.get(name, _SMALL_DISCREPANCY), _LARGE_DISCREPANCY])
            is_protected = is_breach[rows, column] | is_rare
            deviations = data.targets - np.median(data.targets)
            data = data._replace(variances=data.variances + (DISCREPANCY.relative_error * deviations) ** 2)
            process, self.is_outlier[rows, column] = fit_without_outliers(fit, data, is_protected, False)
            self._processes[column] = process
            self.episode_std[column] = np.sqrt(process.noise_std**2 + variances[rows, column].mean())
            self.settings[name] = process.setting
            errors[rows[~self.is_outlier[rows, column]], column] = process.cross_validate()[0]
            self.is_significant[column] &= is_assumed or process.setting[AMPLITUDE] > 0
        errors /= np.linalg.norm(errors, axis=0) + 1e-300
        self.residual_correlation = np.where(np.eye(n_columns), 1, errors.T @ errors)

    @property
    def is_active(self) -> bool:
        """Whether δ is modelled."""
        return bool(self._processes)

    @property
    def has_excess_noise(self) -> bool:
        """Whether real episodes vary more than simulated ones."""
        return any(process.setting[NOISE] > 1 for process in self._processes.values())

    def _create_inputs(self, batch: CandidateBatch) -> list[Array]:
        """Return the inputs [candidate, input] of each column's process."""
        common = np.column_stack([self._scale.compute_coordinates(batch.means), batch.features])
        neighbours = self._scale.compute_coordinates(batch.neighbours)
        changes = (neighbours[:, 1:] - neighbours[:, :1]).clip(-1, 1)
        return [np.column_stack([common, column.T]) for column in changes.T]

    def predict(self, batch: CandidateBatch) -> RealOutcomes:
        """Return the predicted real outcomes of the simulated candidates in `batch`, with their uncertainty."""
        scale = self._scale
        coordinates = scale.compute_coordinates(batch.means)
        shifts = np.zeros(batch.means.shape)
        variances = shifts + self._pooled_std**2
        covariances = variances.copy()
        outcomes = batch.outcomes
        means = batch.means
        if self._processes:
            inputs = self._create_inputs(batch)
            noise_variances = np.zeros(len(scale.low))
            for column, process in self._processes.items():
                shifts[:, column], variances[:, column], covariances[:, column], _ = process.predict(
                    inputs[column], batch.keys
                )
                noise_variances[column] = process.noise_std**2
            shifted = scale.compute_coordinates(outcomes) + batch.repeat_rows(shifts)
            is_modelled = np.isin(np.arange(len(scale.low)), list(self._processes))
            outcomes = np.where(is_modelled, scale.compute_outcomes(shifted, noise_variances), outcomes)
            means = means + batch.average_rows(outcomes - batch.outcomes)
            coordinates = scale.compute_coordinates(means)
        coordinate_std = np.sqrt(variances)
        upper = scale.compute_outcomes(coordinates + coordinate_std)
        std = np.abs(upper - scale.compute_outcomes(coordinates - coordinate_std)) / 2 * self._is_reported
        correlation = covariances / (coordinate_std * coordinate_std[0] + 1e-300)
        episode_std = std * self.episode_std / (coordinate_std + 1e-300)
        return RealOutcomes(outcomes, means, coordinate_std, std, episode_std, correlation.clip(-1, 1))


def _is_significant(data: TrainingData) -> bool:
    """Test the standardised residuals' mean, variance and maximum against those of a standard normal sample."""
    z_scores = data.targets / np.sqrt(data.variances)
    threshold = GP.significant_z_score / np.sqrt(len(z_scores))
    has_bias = abs(z_scores.mean()) > threshold
    has_excess_variance = (z_scores**2).mean() > 1 + threshold * np.sqrt(2)
    return bool(has_bias or has_excess_variance or np.abs(z_scores).max() > OUTLIERS.min_z_score)


def _create_prior(column: int, scale: OutcomeScale, is_assumed: bool, is_constrained: bool, has_drift: bool) -> Prior:
    """The inputs are the simulated stimuli, the features, and the changes of this stimulus under shifts.

    The discrepancy is expected to depend on the features on which the simulated stimulus does. One that `is_assumed`
    lacks the two smallest amplitudes, since agreement so far does not show agreement elsewhere. A constrained stimulus
    lacks the largest noise, which would explain any breach away. A controller's parameters determine its discrepancy,
    so it has no nugget.
    """
    n_columns, n_features = scale.sensitivities.shape
    stimulus_weights = DISCREPANCY.stimulus_weight / np.where(np.arange(n_columns) == column, 1, n_columns - 1)
    shift_weights = np.full(2 * n_features, DISCREPANCY.shift_weight)
    input_weights = np.concatenate([stimulus_weights, scale.sensitivities[column] / 2, shift_weights])
    return Prior(
        amplitudes=dict(DISCREPANCY.amplitudes[2:] if is_assumed else DISCREPANCY.amplitudes),
        roughnesses=dict(DISCREPANCY.roughnesses),
        length_scales=dict(DISCREPANCY.length_scales),
        noises=dict(DISCREPANCY.noises[:-1] if is_constrained else DISCREPANCY.noises),
        nuggets={0.0: 0.0} if n_features else dict(DISCREPANCY.nuggets),
        weights={1.0: 0.0},
        groups=np.zeros(len(input_weights), int),
        input_weights=input_weights,
        quadratic=0.0,
        has_drift=has_drift,
    )
