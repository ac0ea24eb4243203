"""Secondary Reinforcers Policy Gradient (Grudic and Ungar).

Step 1 (policy_solvers/) supplies candidates from the simulator. Step 2 (search/) chooses among them by real rewards.
"""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import ArrayLike

from rlenvs import checks
from rlenvs._support.files import FilePath
from rlenvs._support.interrupts import defer_interrupts
from rlenvs._support.types import Array, Env
from rlenvs.agents import archive
from rlenvs.agents.archive import Tree
from rlenvs.agents.base import Agent
from rlenvs.agents.progress import open_progress_bar
from rlenvs.agents.settings import SettingValue
from rlenvs.agents.srpg import storage, trials
from rlenvs.agents.srpg.candidates import Candidate
from rlenvs.agents.srpg.history import DroppedTrial, Proposal, RewardObservation, TrialHistory
from rlenvs.agents.srpg.policy_solvers.base import StepBudgetExhausted
from rlenvs.agents.srpg.policy_solvers.parameters import ParameterSolver
from rlenvs.agents.srpg.policy_solvers.selection import create_solver
from rlenvs.agents.srpg.reporting import SearchReport
from rlenvs.agents.srpg.search.bayesian import BayesianSearch
from rlenvs.agents.srpg.search.finite_differences import FiniteDifferenceSearch
from rlenvs.agents.srpg.search.utility import UtilityFormula
from rlenvs.agents.srpg.settings import Constraints, SRPGSettings
from rlenvs.agents.srpg.trials import Frequencies, Trial
from rlenvs.conventions import make_missing_stimuli_error
from rlenvs.encoders.features import FeatureFunction
from rlenvs.policies import PolicyLike
from rlenvs.policies.function import ActionFunction, PolicyFactory
from rlenvs.sampling import make_sampler

MAX_REINFORCERS = 100


class SRPG(SearchReport, Agent[SRPGSettings]):
    """Alternates two steps, so that the costly reward is spent on a search in as many dimensions as there are stimuli.

    1. On the simulator alone, find policies with promising mean stimuli: F(θ) = Φ (equation 4).
    2. Read one policy's primary reward, and choose the next (equations 5 and 6).

    `learn` reads the rewards from the env. With `ask` and `tell` they come from you. No function is saved: pass each
    one to `load` again.

    Args:
        features: a function of the observation, which makes the policy linear in its values.
        initial_policy: the baseline: a policy, or a function from an observation to an action.
        policy_factory: returns such a function, given the keywords in `parameter_bounds`, which step 1 searches.
        utility: the reward as a known function of an episode's frequencies [stimulus].
    """

    Settings = SRPGSettings
    RESUME_LAYOUT = 4

    def __init__(
        self,
        env: Env | VectorEnv,
        seed: int | None = None,
        preset: str = "default",
        features: FeatureFunction | None = None,
        initial_policy: PolicyLike | ActionFunction | None = None,
        policy_factory: PolicyFactory | None = None,
        utility: UtilityFormula | None = None,
        **settings: SettingValue,
    ) -> None:
        super().__init__(env, seed, preset, **settings)
        self.reinforcer_names = self._sampler.reinforcer_names
        if not self.reinforcer_names:
            raise make_missing_stimuli_error("SRPG")
        n_stimuli = checks.integer("the number of stimuli", len(self.reinforcer_names), 1, MAX_REINFORCERS)
        if self.settings.initial_target is not None:
            checks.array("initial_target", self.settings.initial_target, (n_stimuli,))
        self._check_constraints(self.settings)
        self._sampler.applies_masks = True
        self._solver = create_solver(self._sampler, self.settings, self._rng, features, initial_policy, policy_factory)
        self._history = TrialHistory()
        self._bayesian = BayesianSearch(self._solver, self.settings, self._history, checks.function("utility", utility))
        self._search = self._bayesian
        if self.settings.step2 == "differences":
            if utility is not None:
                raise ValueError('utility requires step2="surrogate"')
            self._search = FiniteDifferenceSearch(self._solver, self.settings, self._history)
        self._best: Candidate | None = None
        self._is_outdated = False

    def _check_constraints(self, settings: SRPGSettings) -> None:
        for name in settings.constraints or ():
            checks.choice("each name in constraints", name, self.reinforcer_names)

    def _update(self, steps: float, primary_rewards: float) -> float | None:
        try:
            proposal = self._search.propose_trial(self._best)
        except StepBudgetExhausted:
            return None
        episode = self._sampler.collect_episodes(self._solver.create_candidate_policy(proposal.candidate), 1)
        if episode.rewards is None or not len(episode.lengths):
            return None
        reward = trials.check_scalar("reward", episode.rewards.sum())
        with self._change_history():
            observation = RewardObservation(reward, episode.frequencies[0], float(episode.lengths[0]), proposal)
            self._history.observations.append(observation)
        self._update_recommendation()
        return reward

    def _update_recommendation(self) -> None:
        """If the step budget runs out, choose among the candidates that need no further simulation."""
        self._predictor = None
        try:
            if self._history.observations and not self._solver.candidates:
                self._solver.initialise_candidates()
            self._best = self._search.recommend_candidate(self._best, simulate=True)
        except StepBudgetExhausted:
            self._best = self._search.recommend_candidate(self._best, simulate=False)
        self._is_outdated = False
        self._history.limit_memory(self._best)

    def _get_best(self) -> Candidate | None:
        if self._is_outdated:
            with self._allow_simulation():
                self._update_recommendation()
        return self._best

    def ask(self, target: Frequencies | None = None, *, steps: int | None = None, progress: bool = False) -> Trial:
        """Return the next trial. While a trial is open, `ask()` returns that one again, also after `save` and `load`.

        Args:
            target: the simulated frequencies of a further trial, or a dict of the parameters of `policy_factory`. No
                safety condition applies. The agent's own `frequencies` give its `policy`.
            steps: the maximum steps to simulate. With too few, the trial is the best that they allow.
            progress: show a progress bar.
        """
        goal = None if target is None else self._check_target(target)
        with self._allow_simulation(steps, progress):
            if goal is None and self._history.open:
                return self._create_trial(next(iter(self._history.open)))
            return self._open_trial(goal)

    def _check_target(self, target: SettingValue) -> Array | dict[str, float]:
        """A mapping that names a parameter holds parameters, unless its names are exactly those of the stimuli."""
        names = target.keys() if isinstance(target, Mapping) else set()
        bounds = self.settings.parameter_bounds or {}
        if names & bounds.keys() and (names == bounds.keys() or names != set(self.reinforcer_names)):
            return self.settings.check_parameters("the parameters", target)
        return trials.check_frequencies("target", target, self.reinforcer_names)

    def ask_batch(self, size: int, *, steps: int | None = None, progress: bool = False) -> list[Trial]:
        """Return `size` further trials, which differ from each other and from open ones. `steps` is their total."""
        if checks.integer("size", size, 1) > (limit := self._search.max_batch_size):
            raise ValueError(f"size may be at most {limit:,} until open trials are told, got {size:,}")
        with self._allow_simulation(steps, progress):
            return [self._open_trial(None) for _ in range(size)]

    def _open_trial(self, target: Array | dict[str, float] | None) -> Trial:
        history = self._history
        solver = self._solver
        if self._is_outdated:
            self._update_recommendation()
        try:
            if target is None:
                proposal = self._search.propose_trial(self._best)
            elif isinstance(target, dict):
                assert isinstance(solver, ParameterSolver)
                proposal = Proposal.from_candidate(solver.evaluate_keywords(target))
            elif self._best and np.array_equal(target, self._best.frequencies):
                proposal = Proposal(target, self._best)
            else:
                solver.initialise_candidates()
                proposal = Proposal(target, solver.solve_target(target))
        except StepBudgetExhausted:
            if isinstance(target, dict):
                raise ValueError("steps ran out before the parameters were simulated; allow more") from None
            proposal = self._bayesian.propose_known_trial(target, self._best)
        with defer_interrupts():
            history.open[history.n_trials] = proposal
            history.n_trials += 1
        return self._create_trial(history.n_trials - 1)

    def tell(
        self,
        trial: Trial | int,
        reward: float | None,
        frequencies: Frequencies | None = None,
        length: int | None = None,
        *,
        reward_std: float | None = None,
    ) -> None:
        """Report the real episode of an open trial.

        Args:
            trial: the trial, or its number.
            reward: higher is better. With `utility`, it may be None.
            frequencies: the episode's mean stimuli. Any of them may be missing.
            length: the episode's number of steps.
            reward_std: the standard deviation of the error in `reward`, if it is known.
        """
        number = trials.get_open_number(trial, self._history)
        observation = RewardObservation(None, None, None, self._history.open[number], None, number)
        observation = self._create_validator().update_observation(observation, reward, frequencies, length, reward_std)
        with self._change_history():
            del self._history.open[number]
            self._history.observations.append(observation)
            self._sampler.budget.charge_usage(primary_rewards=1)
        self._get_best()
        if observation.reward is not None:
            self._record_checkpoint(observation.reward)

    def drop(self, trial: Trial | int, failed: bool = False) -> None:
        """Withdraw an open trial, at no cost. Later trials avoid it; if it `failed`, so does the recommendation."""
        number = trials.get_open_number(trial, self._history)
        with self._change_history() if checks.flag("failed", failed) else defer_interrupts():
            proposal = self._history.open.pop(number)
            self._history.dropped.append(DroppedTrial(proposal, "failed" if failed else "withdrawn", number))

    def amend(
        self,
        index: int,
        reward: float | None,
        frequencies: Frequencies | None = None,
        length: int | None = None,
        *,
        reward_std: float | None = None,
    ) -> None:
        """Correct `observations[index]`. Frequencies, a length or a `reward_std` that is not given stays as it was."""
        observations = self._history.observations
        old = observations[trials.check_index(index, self._history)]
        observation = self._create_validator().update_observation(old, reward, frequencies, length, reward_std)
        with self._change_history():
            observations[index] = observation
        self._get_best()

    def remove_observation(self, index: int) -> None:
        """Delete `observations[index]`. Later indices move down, and its primary reward stays charged."""
        trials.check_index(index, self._history)
        with self._change_history():
            del self._history.observations[index]
        self._get_best()

    def add_observations(self, frequencies: Frequencies, rewards: ArrayLike, lengths: ArrayLike | None = None) -> None:
        """Add episodes of other policies, such as old logs, each as a row of mean stimuli. Nothing is simulated."""
        rows = trials.check_frequency_rows(frequencies, self.reinforcer_names)
        values = checks.array("rewards", rewards, (len(rows),))
        steps = [None] * len(rows) if lengths is None else checks.array("lengths", lengths, (len(rows),)).tolist()
        empty = RewardObservation(None, None, None, None)
        validator = self._create_validator()
        observations = [validator.update_observation(empty, *row) for row in zip(values, rows, steps, strict=True)]
        if observations:
            with self._change_history():
                self._history.observations.extend(observations)
                self._sampler.budget.charge_usage(primary_rewards=len(observations))

    def set_constraints(self, constraints: Constraints | None) -> None:
        """Replace all the constraints, and choose the recommendation again. Open trials stay open."""
        settings = dataclasses.replace(self.settings, constraints=constraints)
        self._check_constraints(settings)
        with self._change_history():
            self.settings = self._bayesian.settings = settings

    def _create_validator(self) -> trials.ReportValidator:
        is_constrained = np.isfinite(self._bayesian.limits[:, :-1]).any(0)
        return trials.ReportValidator(
            self.reinforcer_names, self._solver.stimulus_range, is_constrained, self._bayesian.formula
        )

    @contextlib.contextmanager
    def _change_history(self) -> Iterator[None]:
        """Invalidate the recommendation. Ctrl-C leaves the change either complete or not begun."""
        with defer_interrupts():
            self._bayesian.invalidate_model()
            self._is_outdated = True
            self._predictor = None
            yield

    @contextlib.contextmanager
    def _allow_simulation(self, steps: int | None = None, progress: bool = False) -> Iterator[None]:
        """Limit, time and display the simulation that happens outside `learn`."""
        start_time = time.perf_counter()
        start_steps = self.steps
        limit = math.inf if steps is None else checks.amount("steps", steps)
        expected = min(limit, self.settings.exploration_steps) or 1

        def report_progress(is_complete: bool = False) -> None:
            n_steps = self.steps - start_steps
            if show:
                show(1 if is_complete else min(n_steps / expected, 0.99), f"{n_steps:,} steps")

        bar = open_progress_bar("simulation", checks.flag("progress", progress))
        with self._sampler.budget.apply_limits(steps=limit), bar as show:
            self._solver.on_batch = report_progress
            try:
                yield
                report_progress(is_complete=True)
            finally:
                self._solver.on_batch = None
                self.seconds += time.perf_counter() - start_time

    @classmethod
    def load(cls, path: FilePath, env: Env | VectorEnv, **functions: SettingValue) -> Self:
        """Open a saved search. Pass again any `features`, `initial_policy`, `policy_factory` and `utility`.

        A few stored policies are simulated, without charge. If they show that the simulator has changed, this warns,
        and simulates the played policies again.
        """
        agent = super().load(path, env, **functions)
        if agent._solver.has_simulator_changed(make_sampler(env, 0)):
            message = (
                f"the simulator's stimuli have changed since {path} was saved, so its policies are simulated again"
            )
            warnings.warn(f"{message}. If their units have changed, amend the observations", stacklevel=2)
            with agent._allow_simulation():
                storage.resimulate_search(agent._solver, agent._history)
            with agent._change_history():
                agent._best = None
        return agent

    def _state(self) -> storage.SavedSearch:
        has_formula = self._bayesian.formula is not None
        return storage.collect_search(self._solver, self._history, self._best, self._is_outdated, has_formula)

    def _restore(self, state: Tree) -> None:
        saved = storage.restore_search(state, self._solver, self._history)
        if saved.has_formula and self._bayesian.formula is None:
            raise ValueError("it was saved with `utility`; pass that function to load")
        self._best = saved.best
        self._is_outdated = saved.is_outdated

    def _resume_state(self) -> storage.ResumeState:
        return storage.ResumeState(self._solver.get_resume_state(), self._bayesian.state)

    def _restore_resume_state(self, state: Tree) -> None:
        saved = archive.convert_tree(state, storage.ResumeState)
        self._solver.restore_resume_state(saved.solver)
        self._bayesian.state = saved.search

    @classmethod
    def _upgrade_version_1(cls, settings: Tree, state: Tree) -> tuple[Tree, Tree]:
        return storage.upgrade_version_1(settings, state)
