"""The robust noise model, which serves rewards and stimuli alike.

An observation is either the function plus Gaussian noise, or a gross error that carries no information about it. It is
classified as a gross error if a fit without it misses it by many standard deviations and by a large fraction of the
targets' range, and observations at similar inputs contradict it. A reward that is far too low needs no such
contradiction: the search treats it as a failed trial, and so does not ignore it.
"""

from collections.abc import Callable

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.search.constants import GP, OUTLIERS
from rlenvs.agents.srpg.search.gaussian_process import GaussianProcess
from rlenvs.agents.srpg.search.training_data import TrainingData

MAX_OUTLIER_REFITS = 8

type Fit = Callable[[TrainingData], GaussianProcess]


def fit_without_outliers(
    fit: Fit, data: TrainingData, is_protected: Array, has_penalties: bool
) -> tuple[GaussianProcess, Array]:
    """Fit `data` without its gross errors, which are found by backward elimination.

    Args:
        fit: fits a Gaussian process to a subset of the rows.
        data: all the rows.
        is_protected: [row] those that are never classified as errors.
        has_penalties: whether a very low target is an outlier even if no similar observation contradicts it.

    Returns:
        The fit, and [row] whether each was left out.
    """
    is_screened = ~is_protected & has_penalties
    is_outlier = _find_low_extremes(data.inputs, data.targets) & is_screened
    is_suspect = is_outlier | (_find_low_extremes(data.inputs, -data.targets) & is_screened)
    process = fit(data.select_rows(~is_suspect))
    for _ in range(MAX_OUTLIER_REFITS):
        rows = np.flatnonzero(~is_suspect)
        if len(rows) <= GP.min_observations:
            break
        errors, z_scores = process.cross_validate()
        # Another outlier inflates the estimated noise, so this screening has a lower threshold.
        errors = np.abs(errors) * (z_scores > GP.significant_z_score) * ~is_protected[rows]
        if errors.max() <= OUTLIERS.min_error * np.ptp(np.delete(data.targets[rows], errors.argmax())):
            break
        is_suspect[rows[errors.argmax()]] = True
        process = fit(data.select_rows(~is_suspect))
    for row in np.flatnonzero(is_suspect & ~is_outlier).tolist():
        is_outlier[row] = _is_gross_error(row, data, process, has_penalties)
    return process if (is_outlier == is_suspect).all() else fit(data.select_rows(~is_outlier)), is_outlier


def _is_gross_error(row: int, data: TrainingData, process: GaussianProcess, has_penalties: bool) -> bool:
    """Test one row against a fit that excludes it."""
    posterior = process.predict(data.inputs[row, None], data.keys[row, None])
    error = data.targets[row] - posterior.mean[0]
    std = np.sqrt(posterior.variance[0] + process.noise_std**2 + data.variances[row])
    if abs(error) <= max(OUTLIERS.min_error * np.ptp(process.data.targets), OUTLIERS.min_z_score * std):
        return False
    distances = np.sqrt((data.inputs - data.inputs[row]) ** 2 @ process.is_input_active)
    distances[row] = np.inf
    neighbours = data.targets[distances < OUTLIERS.neighbour_radius]
    if not len(neighbours):
        return bool(has_penalties and error < 0)
    is_contradicted = np.mean(np.abs(neighbours - data.targets[row]) > abs(error) / 2) > 0.5
    # A high reward of plausible size may lie beside a discontinuity, where its neighbours are lower.
    is_plausible_peak = has_penalties and 0 < error < OUTLIERS.gap_ratio * np.ptp(process.data.targets)
    return bool(is_contradicted and not is_plausible_peak)


def _find_low_extremes(inputs: Array, targets: Array) -> Array:
    """Return [row]: targets so low that they would distort the fit that cross-validation uses.

    They are a minority below a wide gap, and further below the maximum than a quadratic through the others explains.
    """
    drops = targets.max() - targets
    levels = np.unique(drops)
    n_above = np.arange(max(len(levels) // 2, 2), len(levels))
    # A few targets may be close together by chance, so the gap below them must be far wider.
    ratios = OUTLIERS.gap_ratio ** np.maximum((GP.min_observations - 2) / (n_above - 1), 1)
    is_below = drops >= max(levels[n_above][levels[n_above] > ratios * levels[n_above - 1]], default=np.inf)
    squares = ((inputs - inputs[drops.argmin()]) ** 2).sum(1)
    curvature = drops[~is_below].max() / max(squares[~is_below].max(), 1e-8)
    return is_below & (drops > OUTLIERS.gap_ratio * curvature * squares)
