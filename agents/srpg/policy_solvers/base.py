"""The interface of step 1, and simulation. No solver ever reads a primary reward."""

import abc
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec
import numpy as np

from rlenvs import checks
from rlenvs._support.types import Array
from rlenvs.agents.archive import Tree
from rlenvs.agents.srpg.candidates import Candidate, CandidateBatch, Objective
from rlenvs.agents.srpg.history import Proposal, RewardObservation
from rlenvs.agents.srpg.policy_solvers.constants import PLANNING, TARGET
from rlenvs.agents.srpg.settings import SRPGSettings
from rlenvs.policies import Policy, PolicyLike, as_policy
from rlenvs.sampling import Episodes, Sampler

MAX_RANGE_STEPS = 1000
"""The maximum number of steps per episode that update `stimulus_range`."""

type EpisodeUtility = Callable[[Candidate, Array], Array]
"""Gives the utility of each row of outcomes of policies near a candidate."""


class StepBudgetExhausted(Exception):
    """The step budget ran out during simulation."""


class SurveyState(msgspec.Struct):
    """A solver's known candidates, in a saved agent."""

    candidates: list[Candidate] = msgspec.field(name="corners")
    directions: Array
    mean_length: int
    stimulus_range: Array | None
    baseline: Candidate | None = None


class PolicySolver(abc.ABC):
    """Supplies candidates to step 2.

    Attributes:
        candidates: those that are ready to be tried. The first is the reference policy, which is never removed.
        baseline: the user's present policy, once it has been simulated.
        initial_policy: that policy, if the user passed it as `initial_policy`.
        default_parameters: those of the policy before any learning.
        parameter_names: the keyword arguments that define a policy, if it is a function of named parameters.
        stimulus_range: [(minimum, maximum), stimulus] over single steps.
        on_batch: called after each simulated batch.
    """

    default_parameters: Array
    parameter_names: Sequence[str] = ()

    def __init__(self, sampler: Sampler, settings: SRPGSettings) -> None:
        self.sampler = sampler
        self.settings = settings
        self.n_stimuli = len(sampler.reinforcer_names)
        self.candidates: list[Candidate] = []
        self.baseline: Candidate | None = None
        self.initial_policy: PolicyLike | None = None
        self.stimulus_range: Array | None = None
        self.on_batch: Callable[[], None] | None = None
        self._directions = np.zeros((0, self.n_stimuli))
        self._mean_length = sampler.horizon or 0
        self._keys: weakref.WeakKeyDictionary[Candidate, int] = weakref.WeakKeyDictionary()

    @abc.abstractmethod
    def create_policy(self, parameters: Array) -> PolicyLike:
        """Return the policy in the form that the public API exposes."""

    def create_sampling_policy(self, parameters: Array) -> Policy:
        """Return the policy in the form that the sampler executes."""
        return as_policy(self.create_policy(parameters), self.sampler.spaces)

    @abc.abstractmethod
    def initialise_candidates(self) -> None:
        """Do the simulation that precedes any other, if it is due. This sets `baseline`."""

    def survey_polytope(self) -> None:  # noqa: B027 (an optional hook)
        """Find the reachable set, if that is not yet done."""

    @abc.abstractmethod
    def solve_target(self, target: Array) -> Candidate:
        """Solve F(θ) = `target` (equation 4), or come as near as possible."""

    @abc.abstractmethod
    def propose_candidates(self, objective: Objective, incumbent: Candidate, incumbent_score: float) -> list[Proposal]:
        """Return new candidates that may score higher than `incumbent`, the best known one."""

    @abc.abstractmethod
    def sample_alternatives(self, candidate: Candidate) -> CandidateBatch:
        """Return hypothetical candidates that could compete with `candidate`, without simulation."""

    @abc.abstractmethod
    def find_vertices(self) -> Array:
        """Return [vertex, stimulus] of the reachable set, without changing the course of the search."""

    def calibrate_model(self, trials: Sequence[RewardObservation]) -> None:  # noqa: B027 (an optional hook)
        """Fit the simulator's dynamics to the trials, so that `describe_candidates` predicts reality better."""

    def reduce_variance(self, candidate: Candidate, utility: EpisodeUtility) -> Candidate:
        """Return a similar policy whose episodes vary less, if `utility` rewards that; or else `candidate`."""
        return candidate

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate_model` has fitted the simulator's dynamics to real trials."""
        return False

    @property
    def is_episodic(self) -> bool:
        """Whether episodes differ so much that a policy's mean frequencies do not determine its reward."""
        return False

    @property
    def sensitivities(self) -> Array:
        """[stimulus + 1, feature]: the fraction of each column's simulated variation that is due to each feature."""
        return np.zeros((self.n_stimuli + 1, 0))

    def get_candidates(self) -> list[Candidate]:
        """Return the policies that are ready to be tried."""
        return self.candidates

    def get_landmarks(self) -> CandidateBatch | None:
        """Return candidates that span the range of outcomes, or None before any simulation."""
        return self.describe_candidates(self.get_candidates()) if self.candidates else None

    def describe_candidates(self, candidates: Sequence[Candidate]) -> CandidateBatch:
        """Return the candidates as a batch for step 2."""
        return CandidateBatch.from_candidates(candidates, list(map(self.get_key, candidates)))

    def get_key(self, candidate: Candidate) -> int:
        """Return an integer that is equal for identical policies. A discarded policy equals only itself."""
        if candidate not in self._keys:
            if candidate.is_initial_policy or candidate.parameters is None:
                self._keys[candidate] = 0 if candidate.is_initial_policy else id(candidate)
            else:
                self._keys[candidate] = hash((b"policy", self._canonicalise_parameters(candidate.parameters).tobytes()))
        return self._keys[candidate]

    def _canonicalise_parameters(self, parameters: Array) -> Array:
        return parameters

    def is_baseline(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is the same policy as `baseline`."""
        return self.baseline is not None and self.get_key(candidate) == self.get_key(self.baseline)

    def is_playable(self, candidate: Candidate) -> bool:
        """Return False for a baseline whose function was not passed to `load`."""
        return not candidate.is_initial_policy or self.initial_policy is not None

    @property
    def frequencies(self) -> Array:
        """[candidate, stimulus]"""
        return np.array([candidate.frequencies for candidate in self.candidates])

    @property
    def span(self) -> Array:
        """Each stimulus's reachable range, which is the unit of every distance."""
        return self._compute_span(self.candidates)

    def _compute_span(self, candidates: list[Candidate]) -> Array:
        frequencies = np.array([candidate.frequencies for candidate in candidates])
        errors = np.array([candidate.standard_errors for candidate in candidates])
        span = np.maximum(np.ptp(frequencies, axis=0), TARGET.min_span_in_errors * errors.max(0))
        if self.settings.step2 == "differences":  # equation 6 steps in raw units; projecting in others would bias it
            span[:] = span.max()
        return np.where(span > 1e-9 * np.abs(frequencies).max(0), span, 1.0)

    def has_reached(self, candidate: Candidate, target: Array) -> bool:
        """Return whether each frequency is within 2 · (tolerance + standard error) of `target`."""
        allowed = 2 * (self._compute_tolerance(candidate, self.span) + candidate.standard_errors)
        return bool((np.abs(candidate.frequencies - target) <= allowed).all())

    def _compute_tolerance(self, candidate: Candidate, span: Array) -> Array:
        return np.maximum(self.settings.tolerance * span, TARGET.episode_std_tolerance * candidate.episode_std)

    def _simulate_steps(self, policy: Policy, steps: int, min_episodes: int) -> Episodes:
        """Simulate about `steps` steps. If episodes are much shorter than expected, the batch is simulated again."""
        while True:
            n_episodes = max(min_episodes, math.ceil(steps / self._mean_length) if self._mean_length else 0)
            batch = self._simulate_episodes(policy, n_episodes)
            if len(batch.lengths) < n_episodes:
                raise StepBudgetExhausted
            if 4 * batch.lengths.sum() >= steps:
                return batch

    def _simulate_episodes(self, policy: Policy, n_episodes: int) -> Episodes:
        """Simulate as many of `n_episodes` as the budget allows, and at least one."""
        batch = self.sampler.collect_episodes(policy, n_episodes, practice=True, stimuli=True)
        if self.on_batch:
            self.on_batch()
        if not len(batch.lengths):
            raise StepBudgetExhausted
        if batch.frequencies.shape[1] != self.n_stimuli:
            raise ValueError(f"the env named {self.n_stimuli} stimuli, but its steps gave {batch.frequencies.shape[1]}")
        self._mean_length = int(batch.lengths.mean())
        extreme = {0, *batch.frequencies.argmin(0).tolist(), *batch.frequencies.argmax(0).tolist()}
        stimuli = np.asarray(batch.stimuli)[:MAX_RANGE_STEPS]
        rows = [stimuli[: batch.lengths[episode], episode] for episode in extreme]
        values = np.vstack(rows if self.stimulus_range is None else [*rows, self.stimulus_range]).T.copy()
        self.stimulus_range = np.array([values.min(1), values.max(1)])
        return batch

    def _is_consistent(self, candidate: Candidate, outcomes: Array) -> bool:
        """Return whether simulated `outcomes` [episode, stimulus + 1] agree with a candidate's frequencies."""
        frequencies = outcomes[:, :-1]
        variance = np.maximum(candidate.episode_std**2, frequencies.var(0)) / len(outcomes)
        allowed = TARGET.contradiction_z_score * np.sqrt(variance + candidate.standard_errors**2)
        allowed += 2 * self.settings.tolerance * self._compute_span([*self.candidates, candidate])
        return bool((np.abs(frequencies.mean(0) - candidate.frequencies) <= allowed).all())

    def has_simulator_changed(self, sampler: Sampler) -> bool:
        """Return whether a small and then a larger batch on `sampler` both contradict a stored candidate."""
        for candidate in self.candidates[:3]:
            policy = self.create_sampling_policy(candidate.get_parameters())
            n_episodes = math.ceil(PLANNING.check_steps / candidate.mean_outcome[-1])
            batches = (
                sampler.collect_episodes(policy, size, practice=True) for size in (n_episodes, 4 * n_episodes + 4)
            )
            for batch in batches:
                # A candidate from very few episodes understates its own error.
                n_stored = len(candidate.weights) if candidate.episode_std.any() else 1
                errors = np.maximum(candidate.standard_errors, batch.frequencies.std(0) / math.sqrt(n_stored))
                if self._is_consistent(msgspec.structs.replace(candidate, standard_errors=errors), get_outcomes(batch)):
                    break
            else:
                return True
        return False

    def resimulate_candidate(self, candidate: Candidate) -> Candidate:
        """Return the same policy with statistics from new episodes, or `candidate` if it cannot be executed."""
        if candidate.parameters is None or not self.is_playable(candidate):
            return candidate
        policy = self.create_candidate_policy(candidate)
        outcomes = get_outcomes(self._simulate_steps(policy, 4 * PLANNING.check_steps, 4))
        measured = Candidate.from_outcomes(candidate.parameters, outcomes, candidate.occupancy)
        return msgspec.structs.replace(measured, is_initial_policy=candidate.is_initial_policy)

    def create_candidate_policy(self, candidate: Candidate) -> Policy:
        """Return the policy of `candidate` for the sampler. Raise a ValueError if `is_playable` is False."""
        if not candidate.is_initial_policy:
            return self.create_sampling_policy(candidate.get_parameters())
        if self.initial_policy is None:
            raise_missing_initial_policy()
        return as_policy(self.initial_policy, self.sampler.spaces)

    def reset(self) -> None:
        """Clear the simulation results, but keep the stored policies' representation."""
        self.candidates = []
        self.stimulus_range = None
        self._directions = self._directions[:0]

    @abc.abstractmethod
    def get_representation(self) -> Tree | msgspec.Struct:
        """Return what a policy needs besides its parameters."""

    @abc.abstractmethod
    def restore_representation(self, representation: Tree) -> None:
        """Invert `get_representation`."""

    @abc.abstractmethod
    def check_parameters(self, parameters: Array) -> None:
        """Raise a ValueError if parameters from a file do not fit."""

    def get_survey(self) -> SurveyState:
        """Return the known candidates and the simulation statistics, for saving."""
        return SurveyState(self.candidates, self._directions, self._mean_length, self.stimulus_range, self.baseline)

    def restore_survey(self, state: SurveyState) -> None:
        """Invert `get_survey`. Raise a ValueError if `state` does not match the env."""
        self.candidates = [self.check_candidate(candidate) for candidate in state.candidates]
        self.baseline = state.baseline and self.check_candidate(state.baseline)
        self._mean_length = state.mean_length
        self._directions = checks.array("the expanded directions", state.directions, (None, self.n_stimuli))
        if state.stimulus_range is not None:
            self.stimulus_range = checks.array("the stimuli's range", state.stimulus_range, (2, self.n_stimuli))

    def get_resume_state(self) -> msgspec.Struct | None:
        """Return what else is needed to continue identically after loading."""
        return None

    def restore_resume_state(self, state: Tree | None) -> None:  # noqa: B027 (an optional hook)
        """Invert `get_resume_state`."""

    def check_candidate(self, candidate: Candidate) -> Candidate:
        """Return a candidate from a file, or raise a ValueError if it does not fit."""
        for vector in (candidate.frequencies, candidate.standard_errors, candidate.episode_std):
            checks.array("a policy's frequencies, one for each of this env's stimuli,", vector, (self.n_stimuli,))
        checks.array("a policy's outcomes", candidate.outcomes, (len(candidate.weights), self.n_stimuli + 1))
        if candidate.parameters is not None:
            self.check_parameters(candidate.parameters)
        return candidate


def raise_missing_initial_policy(*_: object) -> NoReturn:
    """Raise the ValueError for a loaded search whose `initial_policy` was not passed to `load`."""
    raise ValueError("the baseline of this search is your initial_policy, which is not saved: pass it to SRPG.load")


def get_outcomes(batch: Episodes) -> Array:
    """Return [episode, stimulus + 1]."""
    return np.column_stack([batch.frequencies, batch.lengths])
