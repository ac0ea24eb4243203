"""Step 1 on the user's own controller: a search over the keyword arguments of `policy_factory`.

Every setting is simulated on the same seeds (common random numbers), so that differences between settings have little
noise. A setting is first screened on a few seeds, and evaluated on all only if it may become a trial. New settings are
perturbations of the best ones, ranked by an emulator of the screened outcomes (DYCORS; Regis and Shoemaker, 2013).
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from rlenvs import checks
from rlenvs._support.types import Array
from rlenvs.agents import archive
from rlenvs.agents.archive import Tree
from rlenvs.agents.srpg.candidates import Candidate, CandidateBatch, Objective
from rlenvs.agents.srpg.history import Proposal
from rlenvs.agents.srpg.policy_solvers.base import PolicySolver, StepBudgetExhausted, get_outcomes
from rlenvs.agents.srpg.policy_solvers.constants import PARAMETERS
from rlenvs.agents.srpg.policy_solvers.emulator import Emulator
from rlenvs.agents.srpg.policy_solvers.parameter_space import ParameterSpace
from rlenvs.agents.srpg.settings import SRPGSettings
from rlenvs.policies.function import FunctionPolicy, PolicyFactory
from rlenvs.sampling import Sampler

MAX_INITIAL_SETTINGS = 256
MAX_POOL_SIZE = 384
"""Screened settings. Beyond it, those with the lowest scores are forgotten."""
MAX_EVALUATED_SETTINGS = 64
MAX_INTERPOLATION_POINTS = 150
MAX_PERTURBATIONS = 192
"""Ranked by the emulator, before the best are simulated."""
MAX_SEEDS = 96
MAX_CACHED_SETTINGS = 5000


class ScreeningPool(msgspec.Struct):
    """The screened settings.

    Attributes:
        streams: [seed, ...] states of the sampler's random stream. Screening uses the first few.
        parameters: [setting, parameter]
        outcomes: [setting, episode, stimulus + 1]
        design: the parameters and the mean outcomes of the initial design, once that is complete.
    """

    streams: Array
    parameters: Array
    outcomes: Array
    design: tuple[Array, Array] | None = None


class ParameterSolver(PolicySolver):
    """`candidates` are the settings that were evaluated on all seeds."""

    def __init__(
        self,
        sampler: Sampler,
        settings: SRPGSettings,
        rng: np.random.Generator,
        factory: PolicyFactory,
        bounds: dict[str, tuple[float, float]],
        initial_parameters: dict[str, float] | None,
    ) -> None:
        super().__init__(sampler, settings)
        self.parameter_names = list(bounds)
        self._has_baseline = initial_parameters is not None
        self._rng = rng
        self._factory = factory
        self._space = space = ParameterSpace(bounds)
        self._pool: ScreeningPool | None = None
        self._emulator: Emulator | None = None
        self._neighbours: dict[bytes, Array] = {}
        self._sensitivities = np.full((self.n_stimuli + 1, space.size), 1 / space.size)
        self.default_parameters = space.decode_features(np.zeros(space.size))
        if initial_parameters:
            self.default_parameters = space.convert_to_setting(initial_parameters)

    def create_policy(self, parameters: Array) -> FunctionPolicy:
        return FunctionPolicy(self._factory, self._space.convert_to_keywords(parameters), self.sampler.spaces)

    def _simulate_seeds(self, parameters: Array, streams: Array) -> Array:
        """Return the outcomes [seed, env copy, stimulus + 1] of a setting."""
        policy = self.create_policy(parameters)
        policy.records_indices = False
        sampler = self.sampler
        saved_stream = sampler.random_stream
        outcomes = []
        try:
            for stream in streams:
                sampler.random_stream = stream.copy()
                outcomes.append(get_outcomes(self._simulate_episodes(policy, sampler.n_envs)))
                if len(outcomes[-1]) < sampler.n_envs:
                    raise StepBudgetExhausted
        finally:
            sampler.random_stream = saved_stream
        return np.array(outcomes)

    def initialise_candidates(self) -> None:
        """Evaluate the default setting, and screen an initial design on at most half of the remaining steps."""
        budget = self.sampler.budget
        if self._pool is None:
            self._pool = self._create_pool()
        if self._pool.design is None:
            steps = min(self.settings.exploration_steps, budget.remaining_steps / 2)
            baseline = self.default_parameters if self.baseline else None
            with budget.apply_limits(steps=steps), contextlib.suppress(StepBudgetExhausted):
                self._screen_settings(self._space.sample_design(self._rng, MAX_INITIAL_SETTINGS, baseline))
            self._pool.design = self._pool.parameters, self._pool.outcomes.mean(1)
            self._fit_emulator(*self._pool.design)

    def _fit_emulator(self, settings: Array, means: Array) -> None:
        """Fit the initial design, and estimate the sensitivities by its mean elementary effects (Morris, 1991)."""
        features = self._space.encode_settings(settings)
        self._emulator = Emulator(features, means)
        self._neighbours = {}
        neighbours = self._emulator.predict(self._space.shift_features(features))
        effects = np.abs(neighbours[:, 1:] - neighbours[:, :1]).reshape(-1, *self._sensitivities.T.shape).mean(0).T ** 2
        # Reality may depend on a parameter that the simulator ignores, so each has a floor.
        effects += effects.mean(1, keepdims=True) * PARAMETERS.sensitivity_floor + 1e-300
        self._sensitivities = effects / effects.sum(1, keepdims=True)

    @property
    def sensitivities(self) -> Array:
        return self._sensitivities

    def _create_pool(self) -> ScreeningPool:
        """Choose the seeds, in an order that makes the first few representative for the default setting."""
        like = self.sampler.random_stream
        streams = self._rng.integers(2**63, size=(MAX_SEEDS, *like.shape)).astype(like.dtype)
        steps = min(
            self.settings.practice_steps or PARAMETERS.evaluation_steps, self.sampler.budget.remaining_steps / 4
        )
        batches: list[Array] = []
        while len(batches) < 2 or (len(batches) < MAX_SEEDS and np.array(batches)[..., -1].sum() < steps):
            batches.append(self._simulate_seeds(self.default_parameters, streams[len(batches), None])[0])
        outcomes = np.array(batches)
        deviations = (outcomes.mean(1) - outcomes.mean((0, 1))) / (outcomes.std((0, 1)) + 1e-300)
        order: list[int] = []
        for _ in outcomes:  # kernel herding with a linear kernel
            distances = np.linalg.norm(deviations + deviations[order].sum(0), axis=1)
            distances[order] = np.inf
            order.append(int(distances.argmin()))
        candidate = Candidate.from_outcomes(self.default_parameters, np.concatenate(outcomes))
        candidate = msgspec.structs.replace(candidate, is_initial_policy=self.initial_policy is not None)
        self.candidates = [candidate]
        if self._has_baseline:
            self.baseline = candidate
        screening = np.concatenate(outcomes[order[: math.ceil(PARAMETERS.screening_fraction * len(order))]])
        return ScreeningPool(streams[order], self.default_parameters[None], screening[None])

    def _screen_settings(self, settings: Array, max_count: int | None = None) -> None:
        """Add to the pool the first `max_count` of `settings` [setting, parameter] that are new."""
        pool = self._pool
        assert pool is not None
        n_seeds = pool.outcomes.shape[1] // self.sampler.n_envs or 1
        for parameters in self._select_new_settings(settings)[:max_count]:
            outcomes = np.concatenate(self._simulate_seeds(parameters, pool.streams[:n_seeds]))
            outcomes = np.resize(outcomes, pool.outcomes.shape[1:])  # a loaded search may have a different `n_envs`
            pool.parameters, pool.outcomes = (
                np.vstack([pool.parameters, parameters]),
                np.vstack([pool.outcomes, [outcomes]]),
            )

    def _select_new_settings(self, settings: Array) -> Array:
        assert self._pool is not None
        screened = set(map(tuple, self._pool.parameters.tolist()))
        new = [row for row in dict.fromkeys(map(tuple, settings.tolist())) if row not in screened]
        return np.reshape(new, (-1, self._space.size))

    def _add_features(self, batch: CandidateBatch, settings: Array) -> CandidateBatch:
        """Return `batch` with the features and the neighbours of `settings`."""
        features = self._space.encode_settings(settings)
        if self._emulator is None:
            return batch._replace(features=features, neighbours=batch.neighbours.repeat(1 + 2 * self._space.size, 1))
        if len(self._neighbours) > MAX_CACHED_SETTINGS:
            self._neighbours = {}
        keys = [row.tobytes() for row in features]
        if new := [index for index, key in enumerate(keys) if key not in self._neighbours]:
            # Single precision removes the rounding that depends on the other rows, so a loaded search is identical.
            neighbours = self._emulator.predict(self._space.shift_features(features[new])).astype(np.float32)
            self._neighbours.update(zip([keys[index] for index in new], neighbours, strict=True))
        return batch._replace(features=features, neighbours=np.array([self._neighbours[key] for key in keys], float))

    def describe_candidates(self, candidates: Sequence[Candidate]) -> CandidateBatch:
        settings = np.array([candidate.get_parameters() for candidate in candidates])
        return self._add_features(super().describe_candidates(candidates), settings)

    def _describe_pool(self, first: int = 0) -> CandidateBatch:
        assert self._pool is not None
        outcomes = self._pool.outcomes[first:]
        n_settings, n_episodes, n_columns = outcomes.shape
        batch = CandidateBatch.from_means(outcomes.mean(1))._replace(
            outcomes=outcomes.reshape(-1, n_columns),
            weights=np.full(n_settings * n_episodes, 1 / n_episodes),
            counts=np.full(n_settings, n_episodes),
        )
        return self._add_features(batch, self._pool.parameters[first:])

    def get_landmarks(self) -> CandidateBatch | None:
        """The extremes of the initial design are clipped, since a few settings are often absurd."""
        if self._pool is None or self._pool.design is None:
            return super().get_landmarks()
        means = self._pool.design[1]
        low, high = np.quantile(means, [PARAMETERS.clipped_fraction, 1 - PARAMETERS.clipped_fraction], axis=0)
        reference = self.candidates[0].mean_outcome
        batch = CandidateBatch.from_means(np.vstack([np.where(high > low, means.clip(low, high), means), reference]))
        features = np.zeros((len(means) + 1, self._space.size))
        return batch._replace(outcomes=np.vstack([means, reference]), features=features)

    @property
    def span(self) -> Array:
        landmarks = self.get_landmarks()
        assert landmarks is not None
        span = np.ptp(landmarks.means[:, :-1], axis=0)
        return np.where(span > 0, span, 1.0)

    def sample_alternatives(self, candidate: Candidate) -> CandidateBatch:
        return self._describe_pool() if self._pool else self.describe_candidates([candidate])

    def find_vertices(self) -> Array:
        """Return the screened settings' frequencies that are extreme in some of many directions."""
        self.initialise_candidates()
        assert self._pool is not None
        points = np.vstack([self.frequencies, self._pool.outcomes.mean(1)[:, :-1]])
        axes = np.eye(self.n_stimuli)
        directions = np.vstack([axes, -axes, np.random.default_rng(0).normal(size=(256, self.n_stimuli))])
        return points[np.unique((points / self.span @ directions.T).argmax(0))]

    def solve_target(self, target: Array) -> Candidate:
        objective = _TargetObjective(target, self.span)
        self.propose_candidates(
            objective, self.candidates[0], objective.compute_scores(self.describe_candidates(self.candidates)).max()
        )
        return self.candidates[objective.compute_scores(self.describe_candidates(self.candidates)).argmax()]

    def evaluate_keywords(self, keywords: dict[str, float]) -> Candidate:
        """Return the candidate with these keyword arguments of `policy_factory`, which must be valid."""
        self.initialise_candidates()
        setting = self._space.convert_to_setting(keywords)
        known = (candidate for candidate in self.candidates if np.array_equal(candidate.get_parameters(), setting))
        return next(known, None) or self._evaluate_setting(setting)

    def _evaluate_setting(self, setting: Array) -> Candidate:
        assert self._pool is not None
        candidate = Candidate.from_outcomes(setting, np.concatenate(self._simulate_seeds(setting, self._pool.streams)))
        self.candidates = [self.candidates[0], *self.candidates[1:][2 - MAX_EVALUATED_SETTINGS :], candidate]
        return candidate

    def propose_candidates(self, objective: Objective, incumbent: Candidate, incumbent_score: float) -> list[Proposal]:
        """Spend half of this trial's steps on screening new settings, and half on evaluating the best."""
        pool = self._pool
        assert pool is not None
        steps = PARAMETERS.step_fraction_per_trial * self.settings.exploration_steps / 2
        evaluation_steps = self.candidates[0].mean_outcome[-1] * len(pool.streams) * self.sampler.n_envs
        n_evaluations = max(round(steps / evaluation_steps), 1)
        scores = objective.compute_scores(self._describe_pool())
        centres = np.vstack([incumbent.get_parameters(), pool.parameters[np.argsort(-scores)[:3]]])
        n_screened = round(n_evaluations / PARAMETERS.screening_fraction)
        self._screen_settings(self._rank_perturbations(objective, centres), n_screened)
        if len(pool.parameters) > len(scores):
            scores = np.append(scores, objective.compute_scores(self._describe_pool(len(scores))))

        # Settings with equal outcomes on the screening seeds probably act alike, so one of them is evaluated at a time.
        evaluated = {candidate.get_parameters().tobytes() for candidate in self.candidates}
        order = np.argsort(-scores, kind="stable")
        contenders: dict[bytes, Array] = {}
        for index in order:
            if pool.parameters[index].tobytes() not in evaluated:
                contenders.setdefault(pool.outcomes[index].tobytes(), pool.parameters[index])
        kept = np.sort(order[:MAX_POOL_SIZE])
        pool.parameters = pool.parameters[kept]
        pool.outcomes = pool.outcomes[kept]
        settings = list(contenders.values())[:n_evaluations]
        return [Proposal.from_candidate(self._evaluate_setting(setting)) for setting in settings]

    def _rank_perturbations(self, objective: Objective, centres: Array) -> Array:
        """Return perturbations of `centres` [centre, parameter], in descending order of their emulated score."""
        assert self._pool is not None
        settings = self._select_new_settings(self._space.sample_perturbations(self._rng, MAX_PERTURBATIONS, centres))
        if not len(settings):
            return settings
        features = self._space.encode_settings(self._pool.parameters)
        distances = np.linalg.norm(features - self._space.encode_settings(centres[1]), axis=1)
        nearest = np.argsort(distances)[:MAX_INTERPOLATION_POINTS]
        means = self._pool.outcomes[nearest].mean(1)
        means = np.minimum(means, np.quantile(means, 1 - PARAMETERS.clipped_fraction, axis=0))
        predicted = Emulator(features[nearest], means).predict(self._space.encode_settings(settings))
        batch = self._add_features(CandidateBatch.from_means(predicted), settings)
        return settings[np.argsort(-objective.compute_scores(batch))]

    def reset(self) -> None:
        super().reset()
        self._pool = None

    def get_representation(self) -> Tree:
        return {}

    def restore_representation(self, representation: Tree) -> None:
        """The factory and the settings define every policy."""

    def check_parameters(self, parameters: Array) -> None:
        archive.validate_array(self.default_parameters, parameters)

    def get_resume_state(self) -> ScreeningPool | None:
        return self._pool

    def restore_resume_state(self, state: Tree | None) -> None:
        if state is not None:
            self._pool = pool = archive.convert_tree(state, ScreeningPool)
            checks.array("the screened parameters", pool.parameters, (None, self._space.size))
            checks.array("the screened outcomes", pool.outcomes, (len(pool.parameters), None, self.n_stimuli + 1))
            if pool.design:
                self._fit_emulator(*pool.design)


@dataclasses.dataclass(frozen=True)
class _TargetObjective:
    """The negative distance from a target."""

    target: Array
    span: Array

    def compute_scores(self, batch: CandidateBatch) -> Array:
        return -np.linalg.norm((batch.means[:, :-1] - self.target) / self.span, axis=1)

    def compute_violations(self, batch: CandidateBatch) -> Array:
        return np.zeros(len(batch.means))

    def add_margin(self, margin: float) -> Objective:
        return self
