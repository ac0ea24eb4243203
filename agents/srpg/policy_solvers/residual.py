"""Step 1 by a linear correction of the user's function (residual policy learning; Silver et al., 2018):

    action = b + clip(W z, -limit, limit),    b = initial_policy(observation),    z = (the observation's numbers, b, 1)

This serves continuous actions where a grid over the observations would be too coarse. W = 0 is the baseline, so the
search starts from it and not from an imitation. The limit is the standard deviation of b. Without it, W z would
overpower a saturated baseline in states that the simulator never reached.
"""

import math
from functools import partial

import gymnasium as gym
import msgspec
import numpy as np

from rlenvs import checks
from rlenvs._support.types import Array, SpaceElement
from rlenvs.agents import archive
from rlenvs.agents.archive import Tree
from rlenvs.agents.srpg.policy_solvers.constants import PARAMETERS
from rlenvs.agents.srpg.policy_solvers.parameters import ParameterSolver
from rlenvs.agents.srpg.settings import MAX_PARAMETERS, SRPGSettings
from rlenvs.agents.srpg.tabular_model.states import MAX_GRID_INPUTS
from rlenvs.encoders.grid import GridEncoder, count_components, create_action_levels
from rlenvs.policies.function import ActionFunction, FunctionPolicy
from rlenvs.sampling import Sampler
from rlenvs.spaces import Spaces


class InputStatistics(msgspec.Struct):
    """The mean and standard deviation [input] of z under the baseline, without the constant."""

    mean: Array
    std: Array


def supports_residual(spaces: Spaces) -> bool:
    """Return whether the actions are continuous, the inputs too many for a grid, and the entries of W few enough."""
    n_inputs = count_components(spaces.observations[0])
    n_actions = count_components(spaces.actions[0])
    is_continuous = create_action_levels(spaces.actions[0]) is not None
    return is_continuous and n_inputs > MAX_GRID_INPUTS and n_actions * (n_inputs + n_actions + 1) <= MAX_PARAMETERS


def create_residual_function(
    baseline: FunctionPolicy, encoder: GridEncoder, names: list[str], /, **weights: float
) -> ActionFunction:
    """Return the corrected function. For each action, `names` has its row of W and then its limit."""
    function = baseline.create_function()
    (space,) = baseline.spaces.actions
    assert isinstance(space, gym.spaces.Box)
    rows = np.reshape([weights[name] for name in names], (space.low.size, -1))
    matrix = rows[:, :-1]
    limits = rows[:, -1]

    def select_action(observation: SpaceElement) -> Array:
        action = np.ravel(function(observation))
        correction = (matrix @ np.concatenate([encoder.flatten(observation), action, [1]])).clip(-limits, limits)
        return (action + correction).reshape(space.shape).clip(space.low, space.high).astype(space.dtype)

    return select_action


class ResidualSolver(ParameterSolver):
    """Searches W for standardised inputs. A parameter of 1 moves the action by its own standard deviation."""

    initial_policy: FunctionPolicy

    def __init__(
        self, sampler: Sampler, settings: SRPGSettings, rng: np.random.Generator, initial_policy: FunctionPolicy
    ) -> None:
        (action_space,) = sampler.spaces.actions
        assert isinstance(action_space, gym.spaces.Box)
        self._encoder = GridEncoder(sampler.spaces.observations[0])
        self._action_ranges = (action_space.high - action_space.low).ravel()
        self._statistics: InputStatistics | None = None
        actions = range(len(self._action_ranges))
        inputs = [f"input_{index}" for index in range(len(self._encoder.widths))]
        inputs += [*(f"baseline_{index}" for index in actions), "constant"]
        bounds = {f"action_{index}_{name}": (-1.0, 1.0) for index in actions for name in inputs}
        names = [f"action_{index}_{name}" for index in actions for name in (*inputs, "limit")]
        factory = partial(create_residual_function, initial_policy, self._encoder, names)
        super().__init__(sampler, settings, rng, factory, bounds, dict.fromkeys(bounds, 0.0))
        self.initial_policy = initial_policy
        self.parameter_names = names

    def initialise_candidates(self) -> None:
        if self._statistics is None:
            self._statistics = self._measure_inputs()
        super().initialise_candidates()

    def _measure_inputs(self) -> InputStatistics:
        function = self.initial_policy.create_function()
        rows = []

        def record_step(observation: SpaceElement) -> SpaceElement:
            action = function(observation)
            rows.append(np.append(self._encoder.flatten(observation), action))
            return action

        policy = FunctionPolicy(lambda: record_step, {}, self.sampler.spaces)
        steps = self.settings.practice_steps or PARAMETERS.evaluation_steps
        self._simulate_steps(policy, math.ceil(PARAMETERS.screening_fraction * steps), 2)
        inputs = checks.array("the observations and the actions of initial_policy", rows)
        return InputStatistics(inputs.mean(0), inputs.std(0))

    def create_policy(self, parameters: Array) -> FunctionPolicy:
        """The policy's `parameters` are the entries of W for the raw inputs, and the limits."""
        weights = np.zeros(len(self.parameter_names))
        if self._statistics is not None and parameters.any():
            mean, std = self._statistics.mean, self._statistics.std
            n_actions = len(self._action_ranges)
            limits = np.maximum(std[-n_actions:], PARAMETERS.min_action_unit * self._action_ranges)
            matrix = parameters.reshape(n_actions, -1) * limits[:, None]
            matrix[:, :-1] /= np.where(std > 1e-6 * np.abs(mean), std, np.inf)
            matrix[:, -1] -= matrix[:, :-1] @ mean
            weights = np.column_stack([matrix, limits]).ravel()
        keywords = dict(zip(self.parameter_names, weights.tolist(), strict=True))
        return FunctionPolicy(self._factory, keywords, self.sampler.spaces)

    def get_representation(self) -> Tree:
        return {"residual": self._statistics}

    def restore_representation(self, representation: Tree) -> None:
        if representation["residual"] is not None:
            self._statistics = archive.convert_tree(representation["residual"], InputStatistics)
            for vector in (self._statistics.mean, self._statistics.std):
                checks.array("the inputs' statistics", vector, (len(self._encoder.widths) + len(self._action_ranges),))
