"""The tuned constants of step 1. All are heuristic. Distances are fractions of the stimuli's reachable ranges."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TargetConstants:
    """Constants for solving a target and expanding the reachable polytope."""

    episode_std_tolerance: float = 0.15
    """A target is never resolved more finely than this fraction of the standard deviation between episodes."""
    min_span_in_errors: float = 10.0
    """A stimulus's range is at least this many standard errors."""
    max_cosine: float = 0.999
    """Above it, a direction counts as already expanded."""
    expansion_step: float = 0.03
    """How far outside the polytope the objective is probed."""
    max_expansions: int = 3
    """For one decision. Planning on calibrated counts, which takes no simulation, has three times as many."""
    max_corrections: int = 6
    """Of the aim, when a policy misses its target."""
    min_improvement: float = 3e-5
    """The minimum score improvement for which a new policy is solved."""
    contradiction_z_score: float = 4.5
    """Beyond it, simulated episodes contradict a candidate's statistics."""


@dataclasses.dataclass(frozen=True)
class GradientConstants:
    """Constants of the policy-gradient solver."""

    batch_steps: int = 5000
    """The minimum. A policy with many parameters takes `steps_per_parameter` for each."""
    steps_per_parameter: int = 4
    max_batch_growth: int = 16
    max_iterations: int = 30
    max_stalled_iterations: int = 2
    """Six times as many while the stimulus has not occurred."""
    tabular_trust_radius: float = 3.0
    """The largest change of a log-probability in one step."""
    linear_trust_radius: float = 2.0
    step_growth: float = 1.3
    """Per iteration of a maximisation, so that small advantages are followed eventually."""
    probability_floor: float = 1e-3
    """The total probability of the other actions in a saturated row."""
    max_std_ratio: float = 1.7
    """Of the occupancy-weighted mixture's episodes to the plain mixture's."""
    trace_decay: float = 0.9
    """λ of generalised advantage estimation, for a linear critic."""
    fisher_ridge: float = 0.03
    """As a fraction of the mean diagonal."""


@dataclasses.dataclass(frozen=True)
class PlanningConstants:
    """Constants of the solver that plans on transition counts."""

    check_steps: int = 1000
    """Simulated to test a prediction of the counts. Measuring a policy without the counts takes four times as many."""
    measurement_episodes: int = 24
    check_interval: int = 3
    """While the counts are trusted, one mixture in this many is tested."""
    max_replans: int = 4
    """For one vertex."""
    n_random_directions: int = 36
    """The maximum, in the first survey."""
    recalibration_growth: float = 1.25
    """The factor by which the number of trials grows between two calibrations of the counts."""
    episodic_std: float = 0.2
    """If episodes vary by more, a policy's mean frequencies do not determine its reward."""


@dataclasses.dataclass(frozen=True)
class ParameterConstants:
    """Constants of the search over the keyword arguments of `policy_factory`."""

    evaluation_steps: int = 4800
    """Simulated for a parameter setting that may become a trial."""
    screening_fraction: float = 1 / 8
    """Of those steps, for any other setting."""
    step_fraction_per_trial: float = 0.2
    """Of `exploration_steps`, for each later trial."""
    clipped_fraction: float = 0.1
    """Of the screened settings, whose outcomes are clipped where an absurd one would dominate."""
    shift: float = 0.45
    """Of a parameter, as a fraction of half its range, by which reality may act as the simulator does elsewhere."""
    sensitivity_floor: float = 0.3
    """Added to each parameter's squared effect on a stimulus, relative to the mean over the parameters."""
    max_integer_step: float = 0.3
    """An integer's range is widened until a step of 1 is this fraction of half of it, and so in the trust region."""
    perturbation_std: float = 0.2
    """The largest, as a fraction of a parameter's range. Published: Regis and Shoemaker, 2013."""
    min_action_unit: float = 0.1
    """Of a residual correction, as a fraction of the action's range, for a baseline whose action hardly varies."""


TARGET = TargetConstants()
GRADIENT = GradientConstants()
PLANNING = PlanningConstants()
PARAMETERS = ParameterConstants()
