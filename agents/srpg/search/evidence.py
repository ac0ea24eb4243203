"""What the history of a search implies: the fitted surrogate, the acquisition, and which policies are rejected."""

from typing import Literal

import msgspec
import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.candidates import Candidate, CandidateBatch
from rlenvs.agents.srpg.history import TrialHistory
from rlenvs.agents.srpg.policy_solvers.base import PolicySolver
from rlenvs.agents.srpg.search.acquisition import Acquisition, TrialLocations, compute_locations
from rlenvs.agents.srpg.search.constants import ACQUISITION
from rlenvs.agents.srpg.search.scale import OutcomeScale
from rlenvs.agents.srpg.search.surrogate import SurrogateModel
from rlenvs.agents.srpg.search.utility import UtilityFormula
from rlenvs.agents.srpg.settings import SRPGSettings

MAX_LOGGED_LOCATIONS = 1000


class SearchState(msgspec.Struct):
    """What the surrogate depends on besides the history, so that a loaded search continues identically.

    Attributes:
        scale: that of the current surrogate; None if the history has changed since.
        starts: the hyperparameters from which the current surrogate is fitted.
        next_starts: those from which the next one is fitted.
    """

    scale: OutcomeScale | None = None
    starts: dict[str, list[int]] = msgspec.field(default_factory=dict)
    next_starts: dict[str, list[int]] = msgspec.field(default_factory=dict)


class SearchEvidence:
    """The surrogate and the safety conditions. Call `invalidate_model` after any change to `history`."""

    def __init__(
        self, solver: PolicySolver, settings: SRPGSettings, history: TrialHistory, formula: UtilityFormula | None
    ) -> None:
        self.settings = settings
        self.formula = formula
        self.state = SearchState()
        self._solver = solver
        self._history = history
        self._model: SurrogateModel | None = None

    def invalidate_model(self) -> None:
        """Discard the fitted surrogate, so that the next access to `model` refits it from `state.next_starts`."""
        self.state = SearchState(None, self.state.next_starts, self.state.next_starts)
        self._model = None

    @property
    def limits(self) -> Array:
        """[(lower, upper), stimulus + 1]: the constraints, infinite where there are none."""
        constraints = self.settings.constraints or {}
        pairs = [constraints.get(name, (None, None)) for name in self._solver.sampler.reinforcer_names]
        limits = np.array([*pairs, (None, None)], float).T
        return np.where(np.isnan(limits), [[-np.inf], [np.inf]], limits)

    @property
    def model(self) -> SurrogateModel:
        """The surrogate, which is fitted on first use."""
        if self._model is None:
            solver = self._solver
            if not self._history.observations:
                raise ValueError("there is no fitted utility before the first primary reward")
            self.state.scale = self.state.scale or self._compute_scale()
            played = self._history.played
            self._model = SurrogateModel(
                self._history.observations,
                solver.describe_candidates(played) if played else None,
                self.state.scale,
                self.limits,
                self.formula,
                solver.is_calibrated or solver.baseline is not None,
                self.state.starts,
            )
        return self._model

    def _compute_scale(self) -> OutcomeScale:
        """Return the range of the simulated outcomes, or of the logged ones before any simulation."""
        solver = self._solver
        observations = self._history.observations
        real = [np.append(entry.impute_frequencies(), entry.length or np.nan) for entry in observations]
        outcomes = np.reshape(real, (-1, solver.n_stimuli + 1))
        landmarks = solver.get_landmarks() or CandidateBatch.from_means(np.nan_to_num(outcomes, nan=1))
        return OutcomeScale.from_outcomes(landmarks, outcomes, self.limits, solver.stimulus_range, solver.sensitivities)

    @property
    def _n_design_trials(self) -> int:
        return min(self._solver.n_stimuli + 2, ACQUISITION.n_design_trials)

    @property
    def is_model_informative(self) -> bool:
        """Whether the surrogate can rank candidates."""
        rewards = {observation.reward for observation in self._history.observations}
        n_design_trials = 0 if self.formula else self._n_design_trials
        if self._solver.baseline:
            n_design_trials = ACQUISITION.n_baseline_design_trials
        return len(self._history.observations) > n_design_trials and (self.formula is not None or len(rewards) > 1)

    @property
    def is_model_validated(self) -> bool:
        """Whether its uncertainty is reliable. Only trials, not logged episodes, measure the simulator's error."""
        return self.is_model_informative and len(self._history.played) > self._n_design_trials

    def create_acquisition(self, mode: Literal["design", "trial", "recommendation"]) -> Acquisition:
        """Return the acquisition function for `mode`, with the safety conditions that the history implies."""
        solver = self._solver
        history = self._history
        model = self.model if history.observations else None
        scale = model.scale if model else self._compute_scale()

        limits = self.limits

        def locate_candidates(candidates: list[Candidate]) -> Array:
            if not candidates:
                return np.zeros((0, solver.n_stimuli + scale.sensitivities.shape[1]))
            batch = solver.describe_candidates(candidates)
            return compute_locations(scale, limits, batch.means, batch.features)

        failed = locate_candidates(history.failed)
        succeeded = logged = failed[:0]
        is_strict = mode == "recommendation"
        if model:
            means = model.outcomes.copy()
            if model.trials:
                means[model.is_trial] = model.trials.means
            points = compute_locations(scale, limits, means, model.features)
            is_failure = model.is_penalty
            is_breach = model.is_trial & model.is_breach.any(1)
            if solver.baseline and (model.is_trial & ~is_breach).any():  # otherwise no location is known to be safer
                is_failure = is_failure | is_breach
            if solver.baseline and is_breach.sum() > ACQUISITION.max_breach_rate * model.is_trial.sum():
                is_strict = True
            failed = np.vstack([failed, points[is_failure]])
            succeeded = points[model.is_trial & ~is_failure]
            logged = points[~model.is_trial & ~is_failure][-MAX_LOGGED_LOCATIONS:]
        acceptable = failed[:0]
        baseline = None
        if solver.baseline:
            if mode != "recommendation":
                acceptable = np.vstack([locate_candidates([solver.baseline]), succeeded])
            if not self._is_rejected([solver.baseline])[0]:
                baseline = solver.describe_candidates([solver.baseline])
        withdrawn = locate_candidates(history.withdrawn)
        pending = locate_candidates(history.pending)
        locations = TrialLocations(acceptable, succeeded, failed, withdrawn, pending, logged)
        radius = ACQUISITION.trust_radii[bool(scale.sensitivities.size)]
        return Acquisition(mode, model, scale, limits, locations, baseline, solver.is_episodic, radius, is_strict)

    def _is_rejected(self, candidates: list[Candidate]) -> Array:
        """Return [candidate]: whether a trial of that policy failed, or its trials break a constraint on average."""
        keys = [self._solver.get_key(candidate) for candidate in candidates]
        is_rejected = np.isin(keys, [self._solver.get_key(candidate) for candidate in self._history.failed])
        if self.settings.constraints and self._history.played:
            model = self.model
            assert model.trials is not None
            reported = model.reported[model.is_trial]
            is_same = (np.array(keys)[:, None] == model.trials.keys).astype(float)
            counts = is_same @ ~np.isnan(reported)
            with np.errstate(invalid="ignore"):
                means = is_same @ np.nan_to_num(reported) / counts
            # The baseline is in use, so it is rejected only by a breach that its episodes' noise cannot explain.
            stds = [np.append(entry.episode_std, 0) * self._solver.is_baseline(entry) for entry in candidates]
            margins = 2 * np.array(stds) / np.sqrt(counts.clip(1))
            is_rejected |= ((means + margins < self.limits[0]) | (means - margins > self.limits[1])).any(1)
        return is_rejected

    def count_trials(self, candidate: Candidate) -> int:
        """Return the number of observed trials of this policy."""
        return list(map(self._solver.get_key, self._history.played)).count(self._solver.get_key(candidate))

    def is_feasible(self, candidate: Candidate) -> bool:
        """Return whether the policy has not failed, and probably satisfies the constraints."""
        if self._is_rejected([candidate])[0]:
            return False
        if not self.settings.constraints:
            return True
        acquisition = self.create_acquisition("recommendation")
        slacks, std = acquisition.compute_slacks(
            acquisition.compute_forecast(self._solver.describe_candidates([candidate]))[0]
        )
        return self.is_model_validated and bool((slacks >= ACQUISITION.pessimism * std).all())
