"""Gaussian process regression with discrete hyperparameters.

    k(x, x') = amplitude · (c + 1 + 2q + quadratic · q² + roughness · Matérn₅⸝₂(r / length_scale)) / (1 + roughness)
    q = Σ_n w_n x_n x'_n        r² = Σ_n w_n (x_n - x'_n)²

The polynomial finds a smooth optimum from few observations, and the Matérn term fits the rest. A relevance weight w_n
of 0 removes an input. Each hyperparameter has a few levels, which coordinate ascent searches. Predictions are averaged
over an ensemble of the settings visited, by posterior probability.

Predictions are for the present. Drift is therefore modelled as correlated noise on older observations: a linear trend,
a random walk of the function, or a changepoint.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import NO_KEY
from rlenvs.agents.srpg.search.constants import GP
from rlenvs.agents.srpg.search.training_data import TrainingData, aggregate_rows, select_centres

MAX_SEARCH_ROWS = 100
"""Rows used to choose hyperparameters."""
MAX_FIT_ROWS = 400
"""Rows of the exact posterior. More observations are averaged into this many clusters."""

AMPLITUDE, ROUGHNESS, LENGTH_SCALE, NOISE, NUGGET, DRIFT, FIRST_WEIGHT = range(7)
NO_DRIFT, TREND, RANDOM_WALK, FIRST_CHANGEPOINT = range(4)

type Levels = dict[float, float]
"""The values that a hyperparameter may take, each with its log prior probability."""


@dataclasses.dataclass(frozen=True)
class Prior:
    """The hyperparameters' levels and the kernel's fixed terms.

    Attributes:
        amplitudes: variances. With a single level, the overall scale is integrated out (a Student-t process).
        noises: variances, in addition to any that are known.
        nuggets: variances of a term that only rows with equal keys share, relative to the amplitude.
        groups: [input] the index of each input's relevance weight.
        input_weights: [input] factors on the relevance weights.
        has_drift: whether the function may change over time.
    """

    amplitudes: Levels
    roughnesses: Levels
    length_scales: Levels
    noises: Levels
    nuggets: Levels
    weights: Levels
    groups: Array
    quadratic: float
    input_weights: Array | float = 1.0
    has_drift: bool = True

    @property
    def tables(self) -> list[Levels]:
        """The levels at each index of a setting. Those of the drift depend on the data, so its table is empty."""
        scalars = [self.amplitudes, self.roughnesses, self.length_scales, self.noises, self.nuggets, {}]
        return scalars + [self.weights] * (int(self.groups.max()) + 1)


class Posterior(NamedTuple):
    """Each [row]. `covariance` is with the first row, and `gradient` [row, input] is that of the mean."""

    mean: Array
    variance: Array
    covariance: Array
    gradient: Array


class _Kernels:
    """The kernels of several settings [setting, hyperparameter] of level indices."""

    def __init__(self, prior: Prior, settings: Array) -> None:
        self.prior = prior
        self.settings = settings
        amplitude, self.roughness, self.length_scale, self.noise, nugget = (
            np.array(list(table))[settings[:, index], None, None] for index, table in enumerate(prior.tables[:DRIFT])
        )
        self.nugget = amplitude * nugget
        self.amplitude = amplitude / (1 + self.roughness)
        self.weights = np.array(list(prior.weights))[settings[:, FIRST_WEIGHT + prior.groups]] * prior.input_weights

    def compute_terms(self, left: Array, right: Array, rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return q and √5 r / length_scale, each [setting, left, right]."""
        weights = self.weights[rows]
        weighted = left * weights[:, None]
        products = weighted @ right.T
        squares = (weighted * left).sum(-1)[..., None] + (weights @ (right**2).T)[:, None] - 2 * products
        return products, np.sqrt(np.maximum(squares, 0)) * (math.sqrt(5) / self.length_scale[rows])

    def compute_polynomial(self, products: Array) -> Array:
        return GP.constant_variance + 1 + products * (2 + self.prior.quadratic * products)

    def combine_terms(self, polynomial: Array, matern: Array, is_same_key: Array) -> Array:
        covariance = self.amplitude * (polynomial + self.roughness * matern)
        return covariance + self.nugget * is_same_key if is_same_key.any() else covariance

    def compute_observation_covariance(self, data: TrainingData) -> Array:
        """Return [setting, row, row], with noise and drift. Settings that share the distances compute them once."""
        first_with: dict[bytes, int] = {}
        shapes = np.column_stack([self.settings[:, LENGTH_SCALE], self.settings[:, FIRST_WEIGHT:]])
        owners = [first_with.setdefault(shape.tobytes(), index) for index, shape in enumerate(shapes)]
        distinct = np.array(list(first_with.values()))
        products, distances = self.compute_terms(data.inputs, data.inputs, distinct)
        inverse = distinct.searchsorted(owners)
        diagonal = np.arange(len(data.targets))
        is_same_key = _match_keys(data.keys, data.keys) | (diagonal[:, None] == diagonal)
        covariance = self.combine_terms(
            self.compute_polynomial(products)[inverse], _compute_matern(distances)[inverse], is_same_key
        )
        for index in np.flatnonzero(self.settings[:, DRIFT]):
            covariance[index] += _compute_drift(self.settings[index, DRIFT], covariance[index], data.times)
        covariance[:, diagonal, diagonal] += self.noise[:, 0] / data.counts + data.variances
        return covariance


def _compute_matern(distances: Array) -> Array:
    return (1 + distances * (1 + distances / 3)) * np.exp(-distances)


def _match_keys(left: Array, right: Array) -> Array:
    return (left[:, None] == right) & (right != NO_KEY)


def _compute_drift(level: int, covariance: Array, times: Array) -> Array:
    """Return the covariance [row, row] of the difference between the past function and the present one."""
    ages = 1 - times / max(times.max(), 1)
    if level == TREND:
        return np.outer(ages, ages)
    if level == RANDOM_WALK:
        return GP.drift_variance * np.minimum.outer(ages, ages) * covariance
    is_before = times <= level - FIRST_CHANGEPOINT
    return np.outer(is_before, is_before) * covariance


def _list_drift_levels(times: Array, starts: Sequence[Sequence[int]]) -> dict[int, float]:
    """Return the drift levels to try, with their log priors.

    A changepoint needs two later observations. Changepoints are tried at geometrically growing ages, and beside those
    of `starts`, so that one that has been found is kept as it ages.
    """
    latest = int(times.max())
    if latest < GP.min_observations:
        return {NO_DRIFT: 0.0}
    recent = latest - 1 - np.geomspace(1, latest - 1, min(latest - 1, 16)).round().astype(int)
    known = [start[DRIFT] - FIRST_CHANGEPOINT + offset for start in starts for offset in (-1, 0, 1)]
    log_prior = GP.drift_log_prior - math.log(latest)
    changepoints = {
        FIRST_CHANGEPOINT + time: log_prior for time in (*recent.tolist(), *known) if 0 <= time < latest - 1
    }
    return {NO_DRIFT: 0.0, TREND: GP.drift_log_prior, RANDOM_WALK: GP.drift_log_prior} | changepoints


def _compute_log_likelihood(kernels: _Kernels, data: TrainingData) -> Array:
    """Return [setting]. Bordering K with y makes one Cholesky factor give both log det K and yᵀ K⁻¹ y."""
    size = len(data.targets)
    bordered = np.empty((len(kernels.settings), size + 1, size + 1))
    bordered[:, :-1, :-1] = kernels.compute_observation_covariance(data)
    bordered[:, -1, :-1] = bordered[:, :-1, -1] = data.targets
    bordered[:, -1, -1] = 1e300
    factors = np.linalg.cholesky(bordered)
    half_log_determinant = np.log(factors.diagonal(0, 1, 2)[:, :-1]).sum(1)
    quadratic_form = (factors[:, -1, :-1] ** 2).sum(1)
    if len(kernels.prior.amplitudes) == 1:
        n_free = max(size - 1, 1)
        return math.lgamma(n_free / 2) - half_log_determinant - n_free / 2 * np.log(math.pi * quadratic_form + 1e-12)
    return -half_log_determinant - (quadratic_form + size * math.log(2 * math.pi)) / 2


def _search_settings(prior: Prior, data: TrainingData, starts: Sequence[Sequence[int]]) -> dict[tuple[int, ...], float]:
    """Return the log posterior of every setting that steepest coordinate ascent from `starts` evaluates."""
    log_priors = [dict(enumerate(table.values())) for table in prior.tables]
    log_priors[DRIFT] = _list_drift_levels(data.times, starts) if prior.has_drift else {NO_DRIFT: 0.0}
    if len(log_priors[DRIFT]) > 1 and not data.times.all():
        # Only trials can show drift. With logs, it would also explain away trials that disagree with their trend.
        trial_scores = _search_settings(prior, data.select_rows(data.times > 0), starts)
        level = max(trial_scores, key=trial_scores.__getitem__)[DRIFT]
        log_priors[DRIFT] = {NO_DRIFT: 0.0, level: 0.0}
    moves = [(index, level) for index, table in enumerate(log_priors) for level in table]
    scores: dict[tuple[int, ...], float] = {}
    for start in starts:
        current = tuple(
            min(table, key=lambda level: abs(level - index)) for index, table in zip(start, log_priors, strict=True)
        )
        while True:
            neighbours = [current] + [(*current[:index], level, *current[index + 1 :]) for index, level in moves]
            if new := [setting for setting in dict.fromkeys(neighbours) if setting not in scores]:
                likelihoods = _compute_log_likelihood(_Kernels(prior, np.array(new)), data).tolist()
                for setting, likelihood in zip(new, likelihoods, strict=True):
                    scores[setting] = likelihood + sum(map(dict.__getitem__, log_priors, setting, strict=True))
            best = max(neighbours, key=scores.__getitem__)
            if scores[best] <= scores[current] + 1e-6:
                break
            current = best
    return scores


class GaussianProcess:
    """The posterior of a function, fitted to `data` in `unit`s around `offset`.

    Args:
        prior: the kernel, and the levels of its hyperparameters.
        data: with inputs of about -1 to 1.
        starts: settings of level indices from which to search.
        offset: the prior mean.
        unit: the scale in which the prior's variances are stated.

    Attributes:
        setting: the most probable level indices.
        log_posterior: of `setting`, with the targets' density in their own units.
        noise_std: the standard deviation of an observation, without its known part.
        is_input_active: [input] whether `setting` uses it.
    """

    def __init__(
        self, prior: Prior, data: TrainingData, starts: Sequence[Sequence[int]], offset: float = 0, unit: float = 1
    ) -> None:
        self.data = data
        self._offset = offset
        self._unit = unit
        # Rounding removes the floating-point residue of the offset, so that a shift of all targets changes nothing.
        data = data._replace(targets=((data.targets - offset) / unit).round(9), variances=data.variances / unit**2)
        scores = _search_settings(prior, data.select_rows(select_centres(data, MAX_SEARCH_ROWS)[0]), starts)
        ranked = sorted(scores, key=lambda setting: -scores[setting])
        self.setting = list(ranked[0])
        self.log_posterior = scores[ranked[0]] - (min(len(data.targets), MAX_SEARCH_ROWS) - 1) * math.log(unit)
        masses = np.cumsum(np.exp([scores[setting] - scores[ranked[0]] for setting in ranked]))
        quantiles = np.append(0, np.arange(1.5, GP.ensemble_size) / GP.ensemble_size)
        members, counts = np.unique(masses.searchsorted(masses[-1] * quantiles), return_counts=True)
        self._probabilities = counts / counts.sum()
        self._kernels = _Kernels(prior, np.array([ranked[member] for member in members]))
        self.is_input_active = self._kernels.weights[0] > 0

        self._fitted, self._clusters = aggregate_rows(data, MAX_FIT_ROWS, self._kernels.weights.mean(0))
        factors = np.linalg.cholesky(self._kernels.compute_observation_covariance(self._fitted))
        self._whiteners = np.linalg.inv(factors).transpose(0, 2, 1)
        whitened = self._fitted.targets @ self._whiteners
        self._coefficients = (self._whiteners @ whitened[..., None])[..., 0]
        self._quadratic_forms = (whitened**2).sum(1)
        self._scales = np.ones(len(members))
        if len(prior.amplitudes) == 1 and self._quadratic_forms.all():
            self._scales = self._quadratic_forms / max(whitened.shape[1] - 2, 1)
        self.noise_std = unit * math.sqrt(self._probabilities @ (self._scales * self._kernels.noise.ravel()))

    def _compute_cross_covariance(
        self, inputs: Array, keys: Array, others: Array, other_keys: Array
    ) -> tuple[Array, Array, Array]:
        """Return the kernel [member, row, other], with the terms of `_Kernels.compute_terms`."""
        kernels = self._kernels
        products, distances = kernels.compute_terms(inputs, others)
        is_same_key = _match_keys(keys, other_keys)
        covariance = kernels.combine_terms(
            kernels.compute_polynomial(products), _compute_matern(distances), is_same_key
        )
        return covariance, products, distances

    def predict_mean(self, inputs: Array) -> Array:
        """Return the posterior mean [row] for new keys."""
        fitted = self._fitted
        cross = self._compute_cross_covariance(inputs, np.full(len(inputs), NO_KEY), fitted.inputs, fitted.keys)[0]
        return self._offset + self._unit * self._probabilities @ (cross @ self._coefficients[..., None])[..., 0]

    def predict(self, inputs: Array, keys: Array | None = None, with_gradient: bool = False) -> Posterior:
        """Return the posterior at `inputs` [row, input]. Without `with_gradient`, its gradient is 0."""
        kernels = self._kernels
        fitted = self._fitted
        keys = np.full(len(inputs), NO_KEY) if keys is None else keys
        others = np.vstack([fitted.inputs, inputs[0]]), np.append(fitted.keys, keys[0])
        terms = self._compute_cross_covariance(inputs, keys, *others)
        cross, products, distances = (term[..., :-1] for term in terms)
        means = (cross @ self._coefficients[..., None])[..., 0]
        whitened = cross @ self._whiteners
        norms = (kernels.weights @ (inputs**2).T)[..., None]
        variances = kernels.combine_terms(kernels.compute_polynomial(norms), np.ones(1), np.ones(1))[..., 0]
        variances = np.maximum(variances - np.einsum("mij,mij->mi", whitened, whitened), 0)
        covariances = terms[0][..., -1] - (whitened @ whitened[:, 0, :, None])[..., 0]

        gradient = np.zeros(inputs.shape)
        if with_gradient:
            coefficients = kernels.amplitude * self._coefficients[:, None]
            by_product = 2 * coefficients * (1 + kernels.prior.quadratic * products)
            by_distance = coefficients * (1 + distances) * np.exp(-distances)
            by_distance *= 5 / 3 * kernels.roughness / kernels.length_scale**2
            gradients = (by_product + by_distance) @ fitted.inputs - by_distance.sum(2)[..., None] * inputs
            gradient = np.einsum("m,mn,min->in", self._probabilities, kernels.weights, gradients)

        mean = self._probabilities @ means
        deviations = means - mean
        variance = self._probabilities @ (self._scales[:, None] * variances + deviations**2)
        covariance = self._probabilities @ (self._scales[:, None] * covariances + deviations * deviations[:, :1])
        unit = self._unit
        return Posterior(self._offset + unit * mean, unit**2 * variance, unit**2 * covariance, unit * gradient)

    def cross_validate(self) -> tuple[Array, Array]:
        """Return the leave-one-out error [row], and its size in standard deviations as the other rows estimate them."""
        precisions = (self._whiteners**2).sum(2)
        errors = self._unit * self._probabilities @ (self._coefficients / precisions)
        squares = self._coefficients[0] ** 2 / precisions[0]
        others = np.maximum(self._quadratic_forms[0] - squares, 1e-12) / max(len(squares) - 2, 1)
        errors = errors[self._clusters]
        if len(squares) < len(errors):
            residuals = self.data.targets - self.predict_mean(self.data.inputs)
            errors += residuals - (np.bincount(self._clusters, residuals) / self._fitted.counts)[self._clusters]
        return errors, np.sqrt(squares / others)[self._clusters]
