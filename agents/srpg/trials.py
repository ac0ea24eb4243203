"""Trials, observations and recommendations as users see them, and the validation of what users report."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rlenvs import checks
from rlenvs._support.types import Array, SpaceElement
from rlenvs.agents.settings import SettingValue
from rlenvs.agents.srpg.history import RewardObservation, TrialHistory
from rlenvs.model import MAX_HORIZON
from rlenvs.policies import PolicyLike, as_policy
from rlenvs.policies.prediction import PredictFunction, PredictState
from rlenvs.spaces import Spaces

MAX_MAGNITUDE = 1e100
"""The square of a larger number might overflow."""

type Frequencies = ArrayLike | Mapping[str, ArrayLike | None]
"""Each stimulus's mean per step: in the env's order, or by name."""
type PolicyWithPredict = Any
"""A table, a grid, a linear policy, a network or the user's own function, each with `predict`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A policy that awaits its primary reward.

    Attributes:
        frequencies: those of the policy on the simulator.
        reached: False if step 1 could not come within its tolerance of `target`.
        parameters: the keyword arguments of `policy_factory`, or the weights that correct `initial_policy`; else None.
        predict: plays `policy`, as `Agent.predict` plays the recommended one.
    """

    number: int
    target: Array
    frequencies: Array
    reached: bool
    policy: PolicyWithPredict = dataclasses.field(repr=False)
    predict: PredictFunction = dataclasses.field(repr=False)
    parameters: dict[str, float] | None = None


class Observation(NamedTuple):
    """One primary reward, with the target, the simulated frequencies and those of the real episode."""

    target: Array
    reached: Array
    frequencies: Array
    reward: float


@dataclasses.dataclass(frozen=True, eq=False)
class Recommendation:
    """The policy to deploy, and the evidence for it.

    Attributes:
        reward: its expected real reward.
        interval: the 95% credible interval of `reward`.
        times_played: the number of trials of this policy that have been passed to `tell`.
        expected_gain: by how much the most informative further trial is expected to raise `reward`.
        frequencies: its expected real frequencies.
        feasible: whether it probably satisfies the constraints. If not, no policy is known to.
        is_baseline: whether it is `initial_policy`, or has the `initial_parameters`.
        parameters: as those of a `Trial`.
    """

    reward: float
    interval: tuple[float, float]
    times_played: int
    expected_gain: float
    frequencies: dict[str, float]
    feasible: bool
    is_baseline: bool
    parameters: dict[str, float] | None
    policy: PolicyWithPredict = dataclasses.field(repr=False)

    @property
    def confirmed(self) -> bool:
        """Whether `times_played` is above 0. It does not mean that the policy has been shown to be good."""
        return self.times_played > 0


class LazyPredictor:
    """The `predict` of a policy that does not know its spaces. Its tables are prepared on the first call."""

    def __init__(self, policy: PolicyLike, spaces: Spaces, rng: np.random.Generator) -> None:
        self._arguments = policy, spaces, rng
        self._predict: PredictFunction | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[SpaceElement, PredictState]:
        if self._predict is None:
            policy, spaces, rng = self._arguments
            self._predict = as_policy(policy, spaces).make_predictor(spaces, rng)
        return self._predict(*arguments, **keywords)


def get_open_number(trial: Trial | int, history: TrialHistory) -> int:
    """Return the number of a trial, which must be open."""
    number = trial.number if isinstance(trial, Trial) else checks.integer("trial", trial)
    if number not in history.open:
        raise ValueError(f"trial {number} was told already, or never asked for; open now: {list(history.open)}")
    if isinstance(trial, Trial) and not np.array_equal(trial.target, history.open[number].target):
        raise ValueError(f"this agent's trial {number} has another target, so that one came from another agent")
    return number


def check_index(index: int, history: TrialHistory) -> int:
    """Return `index`, which must be that of an observation."""
    if not (size := len(history.observations)):
        raise ValueError(f"there is no observation at index {index}, since there are none yet")
    return checks.integer("index", index, -size, size - 1)


def check_scalar(name: str, value: SettingValue, low: float = -MAX_MAGNITUDE) -> float:
    """Return a number, or an array or tensor of one number, as a float. True and False are 1 and 0."""
    value = value.item() if getattr(value, "size", None) == 1 else value
    return checks.real(name, float(value) if isinstance(value, bool) else value, low, MAX_MAGNITUDE)


def check_length(length: SettingValue) -> float | None:
    """Return `length` as a float, or None if it is None. It must be an integer from 1 to `MAX_HORIZON`."""
    length = length.item() if getattr(length, "size", None) == 1 else length
    return None if length is None else float(checks.integer("length", checks.amount("length", length), 1, MAX_HORIZON))


def check_frequencies(name: str, value: SettingValue, names: tuple[str, ...], allow_missing: bool = False) -> Array:
    """Return [stimulus] from numbers in order or by name. A missing one is absent, None or NaN, and becomes NaN."""
    if hasattr(value, "keys"):  # a dict, or a row of pandas
        keys = set(value.keys())
        if not (keys <= set(names) if allow_missing else keys == set(names)):
            raise ValueError(f"{name} must have the names {names}, got {tuple(value.keys())}")
        value = [value[key] if key in keys else None for key in names]
    is_missing = np.zeros(len(names), bool)
    if allow_missing and isinstance(value, list | tuple | np.ndarray) and np.shape(value) == (len(names),):
        is_missing[:] = [item is None or item != item for item in value]
        value = [0 if missing else item for item, missing in zip(value, is_missing, strict=True)]
    frequencies = checks.array(name, value, (len(names),))
    checks.real(f"the magnitude of {name}", np.abs(frequencies).max(), 0, MAX_MAGNITUDE)
    return np.where(is_missing, np.nan, frequencies)


def check_frequency_rows(value: SettingValue, names: tuple[str, ...]) -> Array:
    """Return [row, stimulus] from a matrix, a list of dicts, or columns by name."""
    if hasattr(value, "keys"):
        if set(value.keys()) != set(names):
            raise ValueError(f"frequencies must have the names {names}, got {tuple(value.keys())}")
        value = checks.array("frequencies", [value[name] for name in names]).T
    elif isinstance(value, list | tuple):
        value = np.reshape([check_frequencies("frequencies", row, names) for row in value], (-1, len(names)))
    rows = checks.array("frequencies", value, (None, len(names)))
    checks.real("the magnitude of frequencies", np.abs(rows).max(initial=0), 0, MAX_MAGNITUDE)
    return rows


def is_single_row(frequencies: SettingValue) -> bool:
    """Return whether `frequencies` is a sequence or mapping of scalars, and so describes one episode."""
    items = [frequencies[name] for name in list(frequencies.keys())] if hasattr(frequencies, "keys") else frequencies
    return all(np.ndim(item) == 0 and not hasattr(item, "keys") for item in np.atleast_1d(items))


class ReportValidator(NamedTuple):
    """Validates what a user reports about an episode.

    Attributes:
        names: of the stimuli.
        step_range: [(minimum, maximum), stimulus] over simulated steps, or None before any simulation.
        is_constrained: [stimulus]
        formula: the utility, if it is known.
    """

    names: tuple[str, ...]
    step_range: Array | None
    is_constrained: Array
    formula: Callable[[Array], float] | None

    def update_observation(
        self,
        old: RewardObservation,
        reward: SettingValue,
        frequencies: SettingValue,
        length: SettingValue,
        reward_std: SettingValue = None,
    ) -> RewardObservation:
        """Return `old` with the reported values. One that is None or missing stays as it was, except `reward`."""
        real = old.frequencies
        if frequencies is not None:
            reported = check_frequencies("frequencies", frequencies, self.names, allow_missing=True)
            self._check_plausibility(reported)
            real = reported if real is None else np.where(np.isnan(reported), real, reported)
            real = None if np.isnan(real).all() else real
        if reward is not None or self.formula is None:
            reward = check_scalar("reward", reward)
        elif real is None:
            raise ValueError("reward may be None only if frequencies has at least one stimulus")
        elif not np.isnan(real).any():
            reward = check_scalar("the value of utility", self.formula(real.copy()))
        return msgspec.structs.replace(
            old,
            reward=reward,
            frequencies=real,
            length=check_length(length) or old.length,
            reward_std=old.reward_std if reward_std is None else check_scalar("reward_std", reward_std, 0),
        )

    def _check_plausibility(self, frequencies: Array) -> None:
        """Reject a mean that is probably a total, or in the wrong position.

        A stimulus whose simulated steps run from exactly 0 to exactly 1 is a fraction, and one from 0 up is
        non-negative. Any other may exceed `step_range` by twice its width, or by any amount if it is constrained.
        """
        if self.step_range is None:
            return
        low, high = self.step_range
        margin = np.where((high > low) & ~self.is_constrained, 2 * (high - low), np.inf)
        is_non_negative = (low == 0) & (high > 0)
        lower = np.where(is_non_negative, 0, low - margin)
        upper = np.where(is_non_negative & (high == 1), 1, high + margin)
        for index in np.flatnonzero((frequencies < lower - 1e-6) | (frequencies > upper + 1e-6)):
            raise ValueError(
                f"frequencies has {frequencies[index]:g} for {self.names[index]!r}, but the simulator shows that only "
                f"{lower[index]:g} to {upper[index]:g} is possible. Give each stimulus's mean per step, by name or in "
                f"the order {self.names}"
            )
