"""The utility: the expected reward of a real episode, as a function of its outcome."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.search.constants import GP, UTILITY
from rlenvs.agents.srpg.search.gaussian_process import MAX_FIT_ROWS, GaussianProcess, Posterior, Prior
from rlenvs.agents.srpg.search.outliers import fit_without_outliers
from rlenvs.agents.srpg.search.scale import OutcomeScale
from rlenvs.agents.srpg.search.training_data import TrainingData

MAX_RATING_STEPS = 10
"""Rewards that take equally spaced values, at most this many steps apart, are taken to be rounded."""
UNDEFINED_UTILITY = -1e30
"""Replaces a formula's value where that is not finite, such as the logarithm of a stimulus that is 0."""

type UtilityFormula = Callable[[Array], float]
"""A function from an episode's frequencies [stimulus] to its reward."""


class OutcomeEncoder:
    """Maps outcomes and policy features to inputs of about -1 to 1: from the frequencies, or from the totals."""

    def __init__(
        self, mode: Literal["means", "totals"], scale: OutcomeScale, observed: Array, use_features: bool
    ) -> None:
        self.mode = mode
        self.use_features = use_features
        self._n_columns = len(scale.low) - (not scale.lengths_vary and not np.ptp(observed[:, -1]))
        limits = np.array([scale.low, scale.high])[:, : self._n_columns]
        if mode == "totals":
            limits = scale.max_totals * np.array([-1.0 * (scale.low < 0), scale.high > 0])
        values = np.vstack([limits, self._select_columns(observed)])
        self._centre = (values.max(0) + values.min(0)) / 2
        self._half_range = np.where(np.ptp(values, axis=0) > 0, np.ptp(values, axis=0) / 2, 1)

    def _select_columns(self, outcomes: Array) -> Array:
        if self.mode == "totals":
            return np.column_stack([outcomes[:, :-1] * outcomes[:, -1:], outcomes[:, -1]])
        return outcomes[:, : self._n_columns]

    def encode_outcomes(self, outcomes: Array, features: Array) -> Array:
        """Return inputs [row, input] for `outcomes` [row, stimulus + 1], with `features` if `use_features`."""
        inputs = (self._select_columns(outcomes) - self._centre) / self._half_range
        return np.column_stack([inputs, features]) if self.use_features else inputs

    def decode_gradient(self, gradient: Array, outcomes: Array) -> Array:
        """Convert a gradient by the inputs to one by the outcomes [row, stimulus + 1]."""
        result = np.zeros(outcomes.shape)
        result[:, : self._n_columns] = gradient[:, : self._n_columns] / self._half_range
        if self.mode == "totals":
            result[:, -1] += (result[:, :-1] * outcomes[:, :-1]).sum(1)
            result[:, :-1] *= outcomes[:, -1:]
        return result


class UtilityModel:
    """A known formula, a Gaussian process, or a formula plus a Gaussian process for the rewards' residuals.

    Args:
        encoder: the inputs of the Gaussian process.
        data: with the encoded outcomes, and the rewards minus the formula as targets.
        formula: the known part.
        start: the previous fit's hyperparameters.

    Attributes:
        process: None if the formula explains every reward.
        is_outlier: [row]
        log_evidence: comparable between encodings of the same rewards.
    """

    def __init__(
        self, encoder: OutcomeEncoder, data: TrainingData, formula: UtilityFormula | None, start: list[int] | None
    ) -> None:
        self.encoder = encoder
        self._formula = formula
        self._start = start
        self.process: GaussianProcess | None = None
        self.is_outlier = np.zeros(len(data.targets), bool)
        self.noise_std = self.log_evidence = 0.0
        if formula is None or data.targets.any():
            is_protected = data.variances > 0  # a known error already limits the observation's influence
            self.process, self.is_outlier = fit_without_outliers(self._fit_process, data, is_protected, True)
            inliers = self.process.data
            self.noise_std = math.sqrt(self.process.noise_std**2 + np.median(inliers.variances))
            # An outlier has a prior probability of 0.01, and is uniform over the range of the targets.
            outlier_log_density = math.log(0.01 / (np.ptp(data.targets) or 1))
            self.log_evidence = self.process.log_posterior + self.is_outlier.sum() * outlier_log_density

    def _fit_process(self, data: TrainingData) -> GaussianProcess:
        n_rows, n_inputs = data.inputs.shape
        relevant = min(0.95, UTILITY.n_relevant_inputs / n_inputs)
        weights = {0.0: math.log(1 - relevant)} | {level: log + math.log(relevant) for level, log in UTILITY.weights}
        prior = Prior(
            amplitudes=dict(UTILITY.amplitudes) if data.variances.any() else {1.0: 0.0},
            roughnesses=dict(UTILITY.roughnesses),
            length_scales=dict(UTILITY.length_scales),
            noises=dict(UTILITY.noises),
            nuggets={0.0: 0.0},
            weights=weights,
            groups=np.arange(n_inputs),
            quadratic=1.0,
        )
        # Start from a rough function of all inputs, from a quadratic, and from noise alone.
        shapes = ([3, 3, 3, 3], 3), ([3, 1, 3, 1], 3), ([3, 2, 3, 9], 0)
        starts = [[*levels, 0, 0] + [weight] * n_inputs for levels, weight in shapes]
        if n_rows <= 3:
            starts = starts[1:2]
        elif self._start and len(self._start) == len(starts[0]) and n_rows > GP.min_observations:
            is_restart_due = n_rows % max(4, n_rows // 5) == 0 or self.process is not None
            starts = [self._start, *starts] if is_restart_due else [self._start]
        # The unit ignores the part of each deviation that a known error can explain.
        offset = float(np.median(data.targets))
        deviations = data.targets - offset
        errors = np.sqrt(data.variances)
        unit = max(np.ptp(np.sign(deviations) * (np.abs(deviations) - 2 * errors).clip(0)), 4 * errors.min()) or 1.0
        self.process = GaussianProcess(prior, data, starts, offset, float(unit))
        return self.process

    def predict_mean(self, outcomes: Array, features: Array) -> Array:
        """Return the expected reward [row]."""
        mean = evaluate_formula(self._formula, outcomes)
        return (
            mean + self.process.predict_mean(self.encoder.encode_outcomes(outcomes, features)) if self.process else mean
        )

    def predict(self, outcomes: Array, features: Array, steps: Array | None = None) -> Posterior:
        """Return the posterior. With `steps` [row, stimulus + 1], for a formula's differences, it has a gradient."""
        zeros = np.zeros(len(outcomes))
        mean = evaluate_formula(self._formula, outcomes)
        gradient = np.zeros(outcomes.shape)
        if self._formula and steps is not None:
            for column in np.flatnonzero(steps[:, :-1].any(0)):
                moved = outcomes.copy()
                moved[:, column] += steps[:, column]
                values = evaluate_formula(self._formula, moved)
                is_defined = np.minimum(values, mean) > UNDEFINED_UTILITY
                gradient[:, column] = is_defined * (values - mean) / (steps[:, column] + 1e-300)
        if self.process is None:
            return Posterior(mean, zeros, zeros, gradient)
        posterior = self.process.predict(
            self.encoder.encode_outcomes(outcomes, features), with_gradient=steps is not None
        )
        gradient += self.encoder.decode_gradient(posterior.gradient, outcomes)
        return posterior._replace(mean=mean + posterior.mean, gradient=gradient)

    def compute_relevance(self, outcomes: Array, features: Array) -> Array:
        """Return each column's fraction of the utility's variation over `outcomes` [row, stimulus + 1]."""
        rows = slice(None, None, math.ceil(len(outcomes) / MAX_FIT_ROWS))
        outcomes = outcomes[rows]
        features = features[rows]
        mean = self.predict_mean(outcomes, features)
        weights = outcomes[:, -1:] if self.encoder.mode == "totals" else np.ones((len(outcomes), 1))
        effects = np.zeros(outcomes.shape[1])
        for column in range(len(effects)):
            fixed = outcomes.copy()
            fixed[:, :-1] *= weights
            fixed[:, column] = fixed[:, column].mean()
            fixed[:, :-1] /= fixed[:, -1:] if self.encoder.mode == "totals" else 1
            effects[column] = np.std(self.predict_mean(fixed, features) - mean)
        return effects / (effects.sum() or 1)


def evaluate_formula(formula: UtilityFormula | None, outcomes: Array) -> Array:
    """Return the formula's value [row] for `outcomes` [row, stimulus + 1], or zeros without a formula."""
    if formula is None:
        return np.zeros(len(outcomes))
    with np.errstate(all="ignore"):
        values = np.array([formula(row) for row in outcomes[:, :-1].copy()], float).reshape(len(outcomes))
    return np.where(np.isfinite(values), values, UNDEFINED_UTILITY)


def find_rating_step(rewards: Array) -> float:
    """Return the spacing of rewards that are ratings, such as stars or pass and fail, and otherwise 0."""
    levels = np.unique(rewards)
    if not 1 < len(levels) < len(rewards) - 1:
        return 0.0
    step = np.diff(levels).min()
    multiples = (levels - levels[0]) / step
    is_lattice = multiples[-1] < MAX_RATING_STEPS + 0.5 and np.allclose(multiples, multiples.round(), atol=1e-6)
    return float(step) if is_lattice else 0.0
