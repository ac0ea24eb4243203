"""SRPG's settings."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import ClassVar

from rlenvs import checks
from rlenvs.agents.settings import Settings, SettingValue, setting

GRADIENT_SOLVERS = ("natural", "gradient")
SB3_SOLVERS = ("PPO", "A2C", "SAC", "TD3")
MAX_PARAMETERS = 20

type Constraints = dict[str, tuple[float | None, float | None]]
"""The lower and upper limit of each constrained stimulus's mean, by name. None is no limit."""


def _check_solver(name: str, value: SettingValue) -> str:
    is_sb3_class = getattr(value, "__module__", "").startswith("stable_baselines3")
    return checks.choice(name, value.__name__ if is_sb3_class else value, ("auto", *GRADIENT_SOLVERS, *SB3_SOLVERS))


def _check_vector(name: str, value: SettingValue) -> tuple[float, ...]:
    return tuple(checks.array(name, value, (None,)).tolist())


def _check_mapping(name: str, value: SettingValue) -> dict[str, SettingValue]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict with string keys, got {value!r}")
    return dict(value)


def _check_number(name: str, value: SettingValue) -> float:
    """Return a finite number as an int if its type is integral, and otherwise as a float."""
    number = checks.real(name, value)
    return int(value) if isinstance(value, numbers.Integral) else number


def _check_intervals(name: str, value: SettingValue, allow_unbounded: bool) -> dict[str, SettingValue]:
    """Check a dict of (lower, upper). With `allow_unbounded`, an infinite or missing limit becomes None."""
    intervals = {}
    for key, pair in _check_mapping(name, value).items():
        label = f"{name}[{key!r}]"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{label} must be a pair (lower, upper), got {pair!r}")
        lower, upper = (
            None if allow_unbounded and limit in (None, infinity) else _check_number(label, limit)
            for limit, infinity in zip(pair, (-math.inf, math.inf), strict=True)
        )
        if lower is not None and upper is not None and lower > upper:
            raise ValueError(f"{label} must be (lower, upper), but {lower} is above {upper}")
        intervals[key] = lower, upper
    return intervals


def _check_parameters(name: str, value: SettingValue) -> dict[str, float]:
    return {key: _check_number(f"{name}[{key!r}]", number) for key, number in _check_mapping(name, value).items()}


@dataclasses.dataclass(frozen=True)
class SRPGSettings(Settings):
    """The hyperparameters of `SRPG`."""

    initial_target: tuple[float, ...] | None = setting(None, _check_vector)
    """A prior estimate of the best frequencies, tried first."""
    constraints: Constraints | None = setting(None, _check_intervals, True)
    """Limits on the real mean of stimuli."""
    parameter_bounds: dict[str, tuple[float, float]] | None = setting(None, _check_intervals, False)
    """The range of each keyword argument of `policy_factory`. A parameter is an integer if both bounds are."""
    initial_parameters: dict[str, float] | None = setting(None, _check_parameters)
    """The keyword arguments of `policy_factory` that give the baseline."""

    step1: str = setting("auto", _check_solver)
    """With "auto", a linear correction of `initial_policy` or planning on counts where they apply, and otherwise
    "natural": Gauss-Newton on natural gradients. Or "gradient" for equation 7, or an SB3 algorithm or its name."""
    exploration_steps: int = setting(150_000, checks.integer, 1, 10**9)
    """The maximum steps of initial exploration. Planning takes twice as many while a stimulus is too rare."""
    tolerance: float = setting(0.01, checks.positive, 1)
    """The error that step 1 accepts, as a fraction of each stimulus's reachable range."""
    practice_steps: int | None = setting(None, checks.integer, 1, 20_000_000)
    """Steps in a simulated batch. The default depends on step 1."""
    beta: float = setting(0.01, checks.positive)
    """β of equation 7."""
    sb3_steps: int = setting(150_000, checks.integer, 1, 10**10)
    """The steps for which an SB3 algorithm learns to track targets."""
    sb3_settings: dict[str, SettingValue] | None = setting(None, _check_mapping)
    """Keyword arguments for that algorithm."""

    step2: str = setting("surrogate", checks.choice, ["surrogate", "differences"])
    """Bayesian optimisation, or equations 6 and 9."""
    optimism: float = setting(2.0, checks.real, 0, 100)
    """The number of standard deviations in the upper confidence bound."""
    alpha: float = setting(0.1, checks.positive)
    """α of equation 6."""
    delta: float = setting(0.05, checks.positive)
    """δ of equation 9."""

    PRESETS: ClassVar[dict[str, dict[str, SettingValue]]] = {"paper": {"step1": "natural", "step2": "differences"}}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraints and self.step2 == "differences":
            raise ValueError('constraints require step2="surrogate": finite differences cannot enforce them')
        if self.parameter_bounds is not None:
            checks.integer("the number of parameter_bounds", len(self.parameter_bounds), 1, MAX_PARAMETERS)
            if (self.step1, self.step2) != ("auto", "surrogate"):
                raise ValueError('parameter_bounds requires step1="auto" and step2="surrogate"')
        if self.initial_parameters is not None:
            self.check_parameters("initial_parameters", self.initial_parameters)

    def check_parameters(self, name: str, value: SettingValue) -> dict[str, float]:
        """Return the argument `name`, which must give each of `parameter_bounds` a value within its bounds."""
        parameters = _check_parameters(name, value)
        bounds = self.parameter_bounds or {}
        if not bounds or parameters.keys() != bounds.keys():
            raise ValueError(f"{name} must have the names in parameter_bounds, {tuple(bounds)}; got {tuple(value)}")
        for key, (lower, upper) in bounds.items():
            number = checks.real(f"{name}[{key!r}]", parameters[key], lower, upper)
            if isinstance(lower, int) and isinstance(upper, int) and not number.is_integer():
                raise ValueError(
                    f"{name}[{key!r}] is {number}, but parameter_bounds[{key!r}] are integers. "
                    f"For a real parameter, write them as ({lower}.0, {upper}.0)"
                )
        return parameters
