"""What a search reports to its user. Nothing here changes its course."""

import abc
import copy
import csv
import io
import math
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from rlenvs._support.files import FilePath, open_atomically
from rlenvs._support.types import Array
from rlenvs.agents.srpg import trials
from rlenvs.agents.srpg.candidates import Candidate
from rlenvs.agents.srpg.history import Proposal, TrialHistory
from rlenvs.agents.srpg.policy_solvers.base import PolicySolver, raise_missing_initial_policy
from rlenvs.agents.srpg.policy_solvers.parameters import ParameterSolver
from rlenvs.agents.srpg.search.bayesian import BayesianSearch
from rlenvs.agents.srpg.search.finite_differences import FiniteDifferenceSearch
from rlenvs.agents.srpg.trials import Frequencies, Observation, PolicyWithPredict, Recommendation, Trial
from rlenvs.policies.function import FunctionPolicy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COVERAGE = 0.95
MIN_RELEVANCE = 0.05


class SearchReport(abc.ABC):
    """The reporting members of `SRPG`."""

    reinforcer_names: tuple[str, ...]
    _solver: PolicySolver
    _bayesian: BayesianSearch
    _search: BayesianSearch | FiniteDifferenceSearch
    _history: TrialHistory
    _predict_rng: np.random.Generator
    _attach_masks: Any

    @abc.abstractmethod
    def _get_best(self) -> Candidate | None:
        """Return the recommended candidate, or None before the first reward."""

    @abc.abstractmethod
    def _allow_simulation(self) -> AbstractContextManager[None]:
        """Time the simulation that happens outside `learn`."""

    @property
    def reachable(self) -> Array:
        """[vertex, stimulus]: the convex hull of these rows is reachable in simulation."""
        with self._allow_simulation():
            return self._solver.find_vertices()

    @property
    def policy(self) -> PolicyWithPredict:
        """The recommended policy. Before the first reward, the baseline if there is one."""
        return self._create_policy(self._get_best())

    def _create_policy(self, candidate: Candidate | None) -> PolicyWithPredict:
        solver = self._solver
        spaces = solver.sampler.spaces
        candidate = candidate or solver.baseline
        policy: PolicyWithPredict = solver.initial_policy
        if candidate and not candidate.is_initial_policy:
            policy = solver.create_policy(candidate.get_parameters())
        elif candidate and policy is None:
            policy = FunctionPolicy(raise_missing_initial_policy, {}, spaces)
        elif policy is None:
            policy = solver.create_policy(solver.default_parameters)
        policy = self._attach_masks(policy)
        if not hasattr(policy, "predict"):
            policy = copy.copy(policy)
            object.__setattr__(policy, "predict", trials.LazyPredictor(policy, spaces, self._predict_rng))
        return policy

    @property
    def open_trials(self) -> list[Trial]:
        """The trials returned by `ask` and not yet passed to `tell`, oldest first."""
        return [self._create_trial(number) for number in self._history.open]

    def _create_trial(self, number: int) -> Trial:
        proposal = self._history.open[number]
        candidate = proposal.candidate
        policy = self._create_policy(candidate)
        reached = not self._solver.candidates or self._solver.has_reached(candidate, proposal.target)
        frequencies = candidate.frequencies.copy()
        parameters = self._get_parameters(candidate)
        return Trial(number, proposal.target.copy(), frequencies, reached, policy, policy.predict, parameters)

    def _get_parameters(self, candidate: Candidate) -> dict[str, float] | None:
        if not isinstance(self._solver, ParameterSolver):
            return None
        return self._solver.create_policy(candidate.get_parameters()).parameters

    def _label_stimuli(self, values: Array) -> dict[str, float]:
        return dict(zip(self.reinforcer_names, values[: len(self.reinforcer_names)].tolist(), strict=True))

    @property
    def observations(self) -> list[Observation]:
        """Every primary reward so far. The simulated value replaces a stimulus that was not reported."""
        result = []
        for entry in self._history.observations:
            real = entry.impute_frequencies()
            target, simulated = (
                (entry.proposal.target, entry.proposal.candidate.frequencies) if entry.proposal else (real, real)
            )
            reward = math.nan if entry.reward is None else entry.reward
            result.append(Observation(target.copy(), simulated.copy(), real.copy(), reward))
        return result

    @property
    def frequencies(self) -> Array | None:
        """The simulated frequencies of `policy`, or None before the first reward."""
        best = self._get_best()
        return None if best is None else best.frequencies.copy()

    @property
    def recommendation(self) -> Recommendation | None:
        """The best policy with its expected reward and its uncertainty, or None before the first reward."""
        if (best := self._get_best()) is None:
            return None
        search = self._bayesian
        model = search.model
        forecast = model.predict(self._solver.describe_candidates([best]), self._solver.is_episodic)
        reward = float(np.clip(forecast.reward[0], *model.reward_limits))
        return Recommendation(
            reward=reward,
            interval=model.compute_interval(forecast, COVERAGE) if search.is_model_validated else (-math.inf, math.inf),
            times_played=search.count_trials(best),
            expected_gain=search.compute_expected_gain(best) if search.is_model_validated else math.inf,
            frequencies=self._label_stimuli(forecast.outcomes[0]),
            feasible=search.is_feasible(best),
            is_baseline=self._solver.is_baseline(best),
            parameters=self._get_parameters(best),
            policy=self._create_policy(best),
        )

    @property
    def mismatch(self) -> dict[str, float]:
        """By how much each real frequency exceeds the simulated one under `policy`. 0 until trials show it."""
        if (best := self._get_best()) is None:
            return self._label_stimuli(np.zeros(len(self.reinforcer_names)))
        discrepancy = self._bayesian.model.discrepancy
        difference = discrepancy.predict(self._solver.describe_candidates([best])).means[0] - best.mean_outcome
        return self._label_stimuli(np.where(discrepancy.is_significant | self._solver.is_calibrated, difference, 0))

    @property
    def suspects(self) -> list[int]:
        """The indices of the `observations` whose reward or frequencies the others contradict."""
        self._get_best()
        return np.flatnonzero(self._bayesian.model.is_outlier).tolist() if self._history.observations else []

    def fitted_utility(self, frequencies: Frequencies, length: int | None = None) -> tuple[Array, Array]:
        """Return the reward's mean and standard deviation for a real episode with each row of `frequencies`.

        The default `length` is that of the episode with the highest reward.
        """
        model = self._bayesian.model
        rows = trials.check_frequency_rows(
            [frequencies] if trials.is_single_row(frequencies) else frequencies, self.reinforcer_names
        )
        best = model.rewards.argmax()
        lengths = np.full(len(rows), trials.check_length(length) or model.outcomes[best, -1])
        posterior = model.utility.predict(np.column_stack([rows, lengths]), model.features[[best] * len(rows)])
        return posterior.mean.clip(*model.reward_limits), np.sqrt(posterior.variance)

    @property
    def reward_gradient(self) -> Array:
        """[stimulus]: the ∂ρ/∂Φ of equation 9 that the published search follows next."""
        if not isinstance(self._search, FiniteDifferenceSearch):
            raise ValueError('only step2="differences" estimates a gradient; this search has a fitted_utility')
        return self._search.estimate_gradient()

    @property
    def relevance(self) -> dict[str, float]:
        """Each stimulus's fraction of the fitted utility's variation over the observations."""
        model = self._bayesian.model
        return self._label_stimuli(model.utility.compute_relevance(model.outcomes, model.features))

    @property
    def selected_reinforcers(self) -> tuple[str, ...]:
        """The stimuli with a `relevance` of 5% or more."""
        return tuple(name for name, fraction in self.relevance.items() if fraction >= MIN_RELEVANCE)

    def plot(self) -> "Figure":  # noqa: UP037 (inspect.signature would evaluate it)
        """Return a figure of the targets, the real frequencies, the fitted utility and the rewards."""
        from rlenvs.agents.srpg.plotting import plot_search

        best = self._get_best()
        model = self._bayesian.model
        centre = model.outcomes[model.rewards.argmax()]
        if best is not None:
            centre = model.predict(self._solver.describe_candidates([best])).outcomes[0]
        vertices = self._solver.frequencies.reshape(-1, len(self.reinforcer_names))
        return plot_search(self.observations, self.fitted_utility, vertices, centre[:-1], self.relevance, self.suspects)

    def export_trials(self, path: FilePath) -> None:
        """Write a CSV file with a row for each observation, dropped trial and open trial. Unknown values are empty."""
        history = self._history
        suspects = set(self.suspects)
        rows = []
        for index, entry in enumerate(history.observations):
            row = self._describe_trial(entry.trial_number, "told" if entry.proposal else "logged", entry.proposal)
            row |= {"observation": index, "reward": entry.reward, "reward_std": entry.reward_std}
            row |= {"length": entry.length and int(entry.length), "suspect": index in suspects}
            if entry.frequencies is not None:
                reported = self._label_stimuli(entry.frequencies).items()
                row |= {f"real_{name}": value for name, value in reported if not math.isnan(value)}
            rows.append(row)
        rows += [self._describe_trial(trial.trial_number, trial.cause, trial.proposal) for trial in history.dropped]
        rows += [self._describe_trial(number, "open", proposal) for number, proposal in history.open.items()]

        # The prefixes keep names distinct, and keep a spreadsheet from reading a name as a formula.
        columns = ["observation", "trial", "status", "is_baseline", "reward", "reward_std", "length", "suspect"]
        columns += [f"parameter_{name}" for name in self._solver.parameter_names]
        columns += [f"{prefix}_{name}" for prefix in ("real", "simulated") for name in self.reinforcer_names]
        text = io.StringIO()
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows(rows)
        with open_atomically(path) as file:
            file.write(text.getvalue().encode())

    def _describe_trial(self, number: int | None, status: str, proposal: Proposal | None) -> dict[str, object]:
        row: dict[str, object] = {"trial": number, "status": status}
        if proposal:
            candidate = proposal.candidate
            row["is_baseline"] = self._solver.is_baseline(candidate)
            row |= {f"parameter_{name}": value for name, value in (self._get_parameters(candidate) or {}).items()}
            row |= {f"simulated_{name}": value for name, value in self._label_stimuli(candidate.frequencies).items()}
        return row
