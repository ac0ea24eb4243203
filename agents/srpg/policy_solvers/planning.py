"""Step 1 by planning on counts, which lets every simulated step serve every later target."""

import copy
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from rlenvs import checks
from rlenvs._support.types import Array
from rlenvs.agents import archive
from rlenvs.agents.archive import Tree
from rlenvs.agents.srpg.candidates import Candidate, CandidateBatch, Objective
from rlenvs.agents.srpg.history import Proposal, RewardObservation
from rlenvs.agents.srpg.policy_solvers.base import EpisodeUtility, SurveyState
from rlenvs.agents.srpg.policy_solvers.constants import PLANNING, TARGET
from rlenvs.agents.srpg.policy_solvers.counting import CountingSolver
from rlenvs.agents.srpg.policy_solvers.mixture import OccupancyMixture
from rlenvs.agents.srpg.policy_solvers.target import correct_target
from rlenvs.agents.srpg.settings import SRPGSettings
from rlenvs.agents.srpg.tabular_model import calibration, natural_gradient
from rlenvs.agents.srpg.tabular_model.counts import TransitionCounts
from rlenvs.agents.srpg.tabular_model.model import EpisodeLengths, TabularModel
from rlenvs.agents.srpg.tabular_model.states import SavedStates
from rlenvs.sampling import Sampler

MAX_VARIANCE_STATES = 400
MAX_VARIANCE_STIMULI = 12
"""The utility's Hessian takes four predictions for each pair of stimuli."""


class PlanningState(msgspec.Struct):
    """The planning solver's counts and progress, in a saved agent."""

    counts: TransitionCounts
    lengths: EpisodeLengths
    n_idle_rounds: int
    survey_steps: int
    n_mixtures: int
    is_contradicted: bool
    is_survey_predicted: bool
    goal_policies: list[Candidate]
    calibrated: tuple[TransitionCounts, SurveyState] | None
    calibration_data: Array


class PlanningSolver(CountingSolver):
    """Solves F(θ) = Φ on the counts.

    A vertex of the reachable set is the optimal policy for a weighted sum of the stimuli. A target's policy is an
    occupancy mixture of the vertices around it. Once trials show how the real dynamics differ, a second solver on
    calibrated counts supplies and describes the candidates.
    """

    def __init__(self, sampler: Sampler, settings: SRPGSettings, rng: np.random.Generator) -> None:
        super().__init__(sampler, settings, rng)
        self._goal_policies: list[Candidate] = []
        self._survey_steps = 0
        self._n_mixtures = 0
        self._is_survey_predicted = False
        self._vertex_counts: object = None
        self._calibrated: PlanningSolver | None = None
        self._calibration_data = np.zeros(0)
        self._predictions: dict[Candidate, Candidate] = {}

    def initialise_candidates(self) -> None:
        """Explore. The survey restarts if the counts were few and have doubled since, or have been contradicted."""
        model = self._model
        self._explore_states()
        has_doubled = 2 * self._survey_steps <= model.lengths.total
        was_sparse = self._survey_steps < self.settings.exploration_steps
        if (has_doubled and was_sparse) or self._is_survey_predicted != self._is_model_trusted:
            self._restart_survey()
        elif self._is_model_trusted and self._vertex_counts is not model.counts:
            self.candidates = list(map(model.update_candidate, self.candidates))
            self._vertex_counts = model.counts
        self._simulate_baseline()

    def _restart_survey(self) -> None:
        self._is_survey_predicted = self._is_model_trusted
        self.candidates = [self._evaluate_parameters(self.default_parameters)]
        self._goal_policies = []
        self._directions = self._directions[:0]
        self._survey_steps = 2 * self._model.lengths.total

    def _maximise_direction(self, direction: Array) -> Candidate:
        """Plan, simulate the plan, and plan again on the updated counts, while that improves the vertex."""
        model = self._model
        best = max(self.candidates, key=lambda vertex: vertex.frequencies @ direction)
        tried: list[Candidate] = []
        for _ in range(PLANNING.max_replans):
            # With variable lengths, the mean per step is a ratio, which Dinkelbach's method maximises.
            gain = best.frequencies @ direction if model.lengths.vary else 0
            rewards = model.counts.transitions.stimuli @ direction - gain
            table = model.plan_policy(rewards) if self._can_simulate else model.plan_pessimistic_policy(rewards)
            predicted = model.predict(table, self._rng) if self._is_model_trusted else None
            if predicted and not self._is_promising(predicted, tried, direction):
                break
            tried.append(self._evaluate_parameters(table, predicted))
            best = max(best, tried[-1], key=lambda candidate: candidate.frequencies @ direction)
        return max(tried, key=lambda candidate: candidate.frequencies @ direction, default=best)

    def _is_promising(self, predicted: Candidate, tried: list[Candidate], direction: Array) -> bool:
        """Return whether a plan lies outside the polytope, and significantly beyond the last plan tried."""
        threshold = 0.2 * self.settings.tolerance * np.linalg.norm(direction * self.span)
        threshold += np.linalg.norm(direction * predicted.standard_errors)
        gain = (predicted.frequencies - tried[-1].frequencies) @ direction if tried else math.inf
        return gain > threshold and self._is_outside(predicted, self.candidates)

    def survey_polytope(self) -> None:
        if not self._survey_steps:
            self.initialise_candidates()
        is_new = not len(self._directions)
        super().survey_polytope()
        if not is_new:
            return
        if self._is_model_trusted:  # further plans cost no steps unless they enlarge the polytope
            n_directions = PLANNING.n_random_directions if self._can_simulate else PLANNING.n_random_directions // 4
            for _ in range(min(7 * (self.n_stimuli - 1) ** 2, n_directions)):
                variances, axes = self._compute_principal_axes()
                whitened = self._rng.normal(size=self.n_stimuli) / np.sqrt(variances + TARGET.expansion_step**2)
                self._expand_polytope(axes @ whitened / self.span)
        if self.is_episodic:
            self._goal_policies = list(map(self._evaluate_parameters, self._model.plan_goal_policies(self._rng)))
        self._survey_steps = self._model.lengths.total

    @property
    def is_episodic(self) -> bool:
        if not self.candidates:
            return False
        episode_std = np.max([vertex.episode_std for vertex in self.candidates], axis=0)
        lengths_vary = any(np.ptp(vertex.outcomes[:, -1]) for vertex in self.candidates) or self._model.lengths.vary
        return lengths_vary or bool((episode_std > PLANNING.episodic_std * self.span).any())

    @property
    def _max_expansions(self) -> int:
        return TARGET.max_expansions * (1 if self._can_simulate else 3)

    def get_candidates(self) -> list[Candidate]:
        return [*self.candidates[: 1 if self._calibrated else None], *self._goal_policies]

    def get_landmarks(self) -> CandidateBatch | None:
        return self._calibrated.get_landmarks() if self._calibrated else super().get_landmarks()

    def solve_target(self, target: Array, start: Candidate | None = None) -> Candidate:
        """Mix the vertices on the counts. If simulation then shows other frequencies, correct the aim."""
        self.survey_polytope()
        vertices = [*self.candidates, *filter(None, [start])]
        mixture = OccupancyMixture(self._model, vertices, self.span, self.settings.tolerance, self._rng)
        aim = mixture.project_target(target)
        create_table, predicted = mixture.select_method(aim)
        goal = predicted.frequencies if self._is_model_trusted else aim
        first = self._test_prediction_periodically(predicted)

        def evaluate(aim: Array) -> tuple[Candidate, Array]:
            candidate = self._evaluate_parameters(create_table(aim))
            return candidate, candidate.frequencies

        def is_close(candidate: Candidate, _: Array) -> bool:
            return self.has_reached(candidate, goal)

        return correct_target(evaluate, mixture.project_target, goal, self.span, is_close, (first, first.frequencies))

    def _test_prediction_periodically(self, predicted: Candidate) -> Candidate:
        self._n_mixtures += 1
        interval = PLANNING.check_interval
        if self._is_model_trusted and self._n_mixtures > interval and self._n_mixtures % interval:
            return predicted
        return self._evaluate_parameters(predicted.get_parameters(), predicted)

    @property
    def _has_exact_means(self) -> bool:
        """Whether the counts give any policy's frequencies without sampling."""
        is_surveyed = bool(self._survey_steps and len(self._directions))
        return is_surveyed and self._is_model_trusted and not self._model.lengths.vary

    def reduce_variance(self, candidate: Candidate, utility: EpisodeUtility) -> Candidate:
        model = self._model
        if (
            not self._has_exact_means
            or model.counts.n_states > MAX_VARIANCE_STATES
            or self.n_stimuli > MAX_VARIANCE_STIMULI
        ):
            return candidate
        solver = self._calibrated or self
        start = self._predict_real_statistics(candidate)

        def compute_utility(frequencies: Array) -> Array:
            return utility(candidate, np.column_stack([frequencies, np.full(len(frequencies), model.horizon)]))

        steps = np.maximum(start.episode_std, self.settings.tolerance * self.span)
        quadratic = natural_gradient.QuadraticUtility.fit(compute_utility, start.frequencies, steps)
        gain_over_uniform = np.ptp(compute_utility(np.array([start.frequencies, solver.candidates[0].frequencies])))
        if quadratic.curvature.diagonal() @ start.episode_std**2 / 2 <= 1e-3 * gain_over_uniform:
            return candidate
        table = natural_gradient.optimise_policy(solver._model.counts, model.horizon, start.get_parameters(), quadratic)
        predicted = model.predict(table, self._rng, PLANNING.measurement_episodes)
        return predicted if self._calibrated else self._test_prediction_periodically(predicted)

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate_model` has fitted the transition counts to real trials."""
        return self._calibrated is not None

    def calibrate_model(self, trials: Sequence[RewardObservation]) -> None:
        """Tilt the counts toward the trials, whenever their number has grown by a quarter or one has been corrected.

        First, sample more in the states that the latest of them really visits.
        """
        complete = [
            (trial.proposal.candidate, trial.frequencies)
            for trial in trials
            if trial.proposal and trial.proposal.candidate.parameters is not None
            if trial.frequencies is not None and not np.isnan(trial.frequencies).any()
        ]
        candidates = [candidate for candidate, _ in complete]
        real = np.array([frequencies for _, frequencies in complete])
        n_fitted = len(self._calibration_data)
        is_current = len(real) < PLANNING.recalibration_growth * n_fitted
        if is_current and self._has_exact_means and np.array_equal(real[:n_fitted], self._calibration_data):
            return
        if self._calibrated and complete:
            self._survey_steps += self._explore_occupancy(self._predict_real_statistics(candidates[-1]).occupancy)
        counts = None
        self._calibration_data = real[:0]
        if self._has_exact_means and len(complete) > 1:
            counts = calibration.fit_tilt(self._model.counts, self._model.horizon, candidates, real, self.span)
            self._calibration_data = real
        solver = None if counts is None else self._copy_with_counts(counts.table)
        if solver:
            solver._restart_survey()
            solver.survey_polytope()
        self._calibrated = solver
        self._predictions = {}

    def _copy_with_counts(self, counts: TransitionCounts) -> PlanningSolver:
        """Return a solver that plans on `counts` and never simulates."""
        solver = copy.copy(self)
        solver._can_simulate = False
        solver._calibrated = None
        solver._model = copy.copy(self._model)
        solver._model.set_counts(counts, self._model.lengths)
        return solver

    def _predict_real_statistics(self, candidate: Candidate) -> Candidate:
        """Return a candidate as the calibrated counts predict it. The result is the same on every call."""
        if self._calibrated is None or candidate.parameters is None:
            return candidate
        if candidate not in self._predictions:
            predicted = self._calibrated._model.predict(candidate.parameters, np.random.default_rng(0))
            self._predictions[candidate] = msgspec.structs.replace(
                predicted, is_initial_policy=candidate.is_initial_policy
            )
        return self._predictions[candidate]

    def describe_candidates(self, candidates: Sequence[Candidate]) -> CandidateBatch:
        return super().describe_candidates(list(map(self._predict_real_statistics, candidates)))

    def propose_candidates(self, objective: Objective, incumbent: Candidate, incumbent_score: float) -> list[Proposal]:
        if self._calibrated is None:
            return super().propose_candidates(objective, incumbent, incumbent_score)
        proposals = []
        for proposal in self._calibrated.propose_candidates(
            objective, self._predict_real_statistics(incumbent), incumbent_score
        ):
            simulated = self._model.predict(proposal.candidate.get_parameters(), self._rng)
            target = proposal.target + simulated.frequencies - proposal.candidate.frequencies
            proposals.append(Proposal(target, simulated))
        return proposals

    def reset(self) -> None:
        super().reset()
        self._model = TabularModel(self._states, self.n_stimuli, self._model.time_limit)
        self._n_idle_rounds = self._survey_steps = 0
        self._is_contradicted = False
        self._goal_policies = []
        self._calibrated = None
        self._calibration_data = np.zeros(0)

    def get_representation(self) -> SavedStates:
        return self._states.get_state()

    def restore_representation(self, representation: Tree) -> None:
        self._states.restore(archive.convert_tree(representation, SavedStates))

    def check_parameters(self, parameters: Array) -> None:
        indices = checks.array("a policy's table", parameters, (None, 3))[:, :2].astype(int)
        checks.indices("a policy's states and actions", indices, np.array([len(self._states), self._states.n_actions]))

    def get_resume_state(self) -> PlanningState:
        return PlanningState(
            self._model.counts.table,
            self._model.lengths,
            self._n_idle_rounds,
            self._survey_steps,
            self._n_mixtures,
            self._is_contradicted,
            self._is_survey_predicted,
            self._goal_policies,
            (self._calibrated._model.counts.table, self._calibrated.get_survey()) if self._calibrated else None,
            self._calibration_data,
        )

    def restore_resume_state(self, state: Tree | None) -> None:
        saved = archive.convert_tree(state, PlanningState)
        self._model.set_counts(saved.counts, saved.lengths)
        self._model.counts.validate()
        self._n_idle_rounds = saved.n_idle_rounds
        self._survey_steps = saved.survey_steps
        self._n_mixtures = saved.n_mixtures
        self._is_contradicted = saved.is_contradicted
        self._is_survey_predicted = saved.is_survey_predicted
        self._goal_policies = list(map(self.check_candidate, saved.goal_policies))
        self._calibration_data = saved.calibration_data
        if saved.calibrated:
            self._calibrated = self._copy_with_counts(saved.calibrated[0])
            self._calibrated._model.counts.validate()
            self._calibrated.restore_survey(saved.calibrated[1])
