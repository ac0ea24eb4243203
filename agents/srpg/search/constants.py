"""The tuned constants of step 2. All are heuristic, except where a source is given.

A table of levels maps each value of a hyperparameter to its log prior probability.
"""

import dataclasses

type LevelTable = tuple[tuple[float, float], ...]


@dataclasses.dataclass(frozen=True)
class GaussianProcessConstants:
    """Constants shared by the utility and discrepancy Gaussian processes."""

    ensemble_size: int = 6
    constant_variance: float = 50.0
    """Of an offset common to all inputs, relative to the amplitude."""
    drift_log_prior: float = -6.0
    drift_variance: float = 0.03
    """Of a random walk over the whole search, relative to the prior."""
    min_observations: int = 8
    """Before drift or outliers are considered."""
    significant_z_score: float = 3.0
    """Beyond it, a residual is not attributed to noise."""


@dataclasses.dataclass(frozen=True)
class OutlierConstants:
    """Thresholds for detecting outliers and penalty rewards."""

    min_error: float = 0.3
    """As a fraction of the range of the other targets."""
    min_z_score: float = 6.0
    neighbour_radius: float = 0.15
    """Observations within it are similar."""
    gap_ratio: float = 8.0
    """A gap in the sorted rewards of this many times the range above it separates penalties from the rest."""


@dataclasses.dataclass(frozen=True)
class UtilityConstants:
    """Hyperparameter priors and other constants of the utility model."""

    roughnesses: LevelTable = (1e-4, -1), (1e-2, -0.3), (0.3, 0), (3, -0.7), (30, -1.5), (300, -2.5)
    length_scales: LevelTable = (0.15, -3), (0.4, -1), (0.8, 0), (1.6, 0), (3.2, -1)
    noises: LevelTable = (
        *((1e-8, -1.5), (1e-6, -1.5), (1e-5, -1), (1e-4, -0.5), (1e-3, 0)),
        *((3e-3, 0), (1e-2, 0), (3e-2, -0.5), (1e-1, -1.5), (1, -3)),
    )
    weights: LevelTable = (0.06, -1.9), (0.25, -1.2), (1, -0.8), (4, -2.3)
    """Of an input that is relevant."""
    n_relevant_inputs: int = 4
    """The prior mean."""
    amplitudes: LevelTable = (0.003, -2), (0.03, -1), (0.1, 0), (0.3, 0), (1, 0), (3, -0.5), (30, -1.5)
    """Used only if some reward's error is known, since the scale cannot be integrated out then."""
    encoding_log_prior: float = -2.0
    """Of each alternative to the first encoding of the outcomes."""


@dataclasses.dataclass(frozen=True)
class DiscrepancyConstants:
    """Variances are in squared half ranges of a transformed stimulus."""

    amplitudes: LevelTable = (1e-5, 0), (3e-4, -0.5), (2e-3, 0), (0.01, 0), (0.05, -1), (0.4, -3)
    roughnesses: LevelTable = (0.1, 0), (1, 0), (5, -0.5)
    length_scales: LevelTable = (0.7, -0.5), (2, 0)
    noises: LevelTable = (1e-6, 0), (6e-4, 0), (2.5e-3, -0.3), (0.01, -0.6), (0.05, -1.5), (0.4, -3)
    stimulus_weight: float = 4.0
    """The relevance weight of a stimulus's own simulated value, and of all the others together."""
    shift_weight: float = 20.0
    """The relevance weight of its change when a controller's parameter is shifted."""
    nuggets: LevelTable = (0.05, 0), (0.3, -0.5), (3, -1.5)
    """Of each policy's individual discrepancy, relative to the amplitude."""
    simulation_error: float = 0.015
    """The minimum standard deviation of a residual."""
    relative_error: float = 0.12
    """A residual's further standard deviation, relative to its distance from the median: large ones vary more."""
    prior_std: float = 0.1
    """Of the discrepancy in a constrained stimulus before it has been reported."""


@dataclasses.dataclass(frozen=True)
class AcquisitionConstants:
    """Distances are in ranges of the stimuli."""

    n_design_trials: int = 5
    """Space-filling trials before the surrogate is followed; fewer with one or two stimuli."""
    n_baseline_design_trials: int = 2
    """The same, after a baseline."""
    trust_radii: tuple[float, float] = 0.12, 0.45
    """The distance from acceptable trials within which the next lies, if there is a baseline: for free policies, and
    for a controller."""
    trust_penalty: float = 16.0
    """On the square of the relative distance beyond that radius."""
    centre_weight: float = 0.25
    """The preference of a space-filling trial for the centre, against its distance from the others."""
    design_spacing: float = 0.35
    """The distance between space-filling trials."""
    trial_z_score: float = 1.0
    """The standard deviations by which a trial's forecast must satisfy each constraint."""
    recommendation_z_score: float = 1.5
    """The same for the recommendation: a probability of 0.93."""
    pessimism: float = 0.5
    """In standard deviations: the lower confidence bound that ranks recommendations, their selection bias, the gain
    over the baseline that one must show, and the loss that a trial may risk."""
    max_failure_probability: float = 0.3
    """Of a trial. The recommendation may have half of it."""
    max_breach_rate: float = 0.1
    """With a baseline, trials get the stricter margins while more of them have broken a constraint."""
    neighbour_radius: float = 0.05
    """The minimum distance between open trials, and the bandwidth of the failure estimate."""
    min_information: float = 1e-3
    """A trial whose reward is known to this fraction of the rewards' range is replaced by a space-filling one."""


GP = GaussianProcessConstants()
OUTLIERS = OutlierConstants()
UTILITY = UtilityConstants()
DISCREPANCY = DiscrepancyConstants()
ACQUISITION = AcquisitionConstants()
