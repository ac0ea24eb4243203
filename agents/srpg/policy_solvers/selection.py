"""The choice of step 1 from the user's arguments."""

import dataclasses

import numpy as np

from rlenvs import checks
from rlenvs.agents.parameterisations import select_parameterisation
from rlenvs.agents.srpg.policy_solvers.base import PolicySolver
from rlenvs.agents.srpg.policy_solvers.gradient import GradientSolver
from rlenvs.agents.srpg.policy_solvers.parameters import ParameterSolver
from rlenvs.agents.srpg.policy_solvers.planning import PlanningSolver
from rlenvs.agents.srpg.policy_solvers.residual import ResidualSolver, supports_residual
from rlenvs.agents.srpg.settings import SB3_SOLVERS, SRPGSettings
from rlenvs.agents.srpg.tabular_model.states import supports_table
from rlenvs.encoders.features import FeatureFunction
from rlenvs.policies import PolicyLike, TabularPolicy, as_policy
from rlenvs.policies.function import ActionFunction, FunctionPolicy, PolicyFactory
from rlenvs.sampling import Sampler
from rlenvs.spaces import Spaces


@dataclasses.dataclass(frozen=True)
class _ConstantFactory:
    function: ActionFunction

    def __call__(self) -> ActionFunction:
        return self.function


def convert_initial_policy(policy: PolicyLike | ActionFunction, spaces: Spaces) -> PolicyLike:
    """Return a policy that acts exactly as the user's does. An agent's policy is taken as it is now."""
    if callable(policy) and not hasattr(policy, "predict"):
        return FunctionPolicy(_ConstantFactory(policy), {}, spaces)
    playable = as_policy(policy, spaces)
    try:
        (controller,) = playable.to_controllers()
    except TypeError:
        return getattr(playable, "source", playable)
    return TabularPolicy(controller.action_table[0]) if controller.n_contexts == 1 else playable


def create_solver(
    sampler: Sampler,
    settings: SRPGSettings,
    rng: np.random.Generator,
    features: FeatureFunction | None,
    initial_policy: PolicyLike | ActionFunction | None,
    policy_factory: PolicyFactory | None,
) -> PolicySolver:
    """Return the solver for these arguments of `SRPG`, or raise a ValueError if they conflict."""
    if (n_agents := len(sampler.spaces.actions)) != 1:
        raise ValueError(f"SRPG requires a single-agent env, got {n_agents} agents; use gym.make for joint control")
    if (checks.function("policy_factory", policy_factory) is None) != (settings.parameter_bounds is None):
        raise ValueError("policy_factory and parameter_bounds require each other; pass policy_factory to load too")
    if policy_factory is not None:
        assert settings.parameter_bounds is not None
        if features is not None or initial_policy is not None:
            raise ValueError("policy_factory takes no `features`, and initial_parameters instead of initial_policy")
        return ParameterSolver(
            sampler, settings, rng, policy_factory, settings.parameter_bounds, settings.initial_parameters
        )

    baseline = None if initial_policy is None else convert_initial_policy(initial_policy, sampler.spaces)
    is_automatic = settings.step1 == "auto" and features is None
    can_correct = settings.step2 == "surrogate" and is_automatic
    if can_correct and isinstance(baseline, FunctionPolicy) and supports_residual(sampler.spaces):
        return ResidualSolver(sampler, settings, rng, baseline)

    solver: PolicySolver
    if settings.step1 in SB3_SOLVERS:
        from rlenvs.agents.srpg.policy_solvers.sb3 import SB3Solver

        if features is not None:
            raise ValueError(
                f"step1={settings.step1!r} trains its own network, and takes no `features`. "
                "To change its inputs, use Gymnasium's TransformObservation"
            )
        solver = SB3Solver(sampler, settings, rng)
    elif is_automatic and supports_table(sampler.spaces):
        solver = PlanningSolver(sampler, settings, rng)
    else:
        solver = GradientSolver(sampler, settings, rng, select_parameterisation(sampler, features, rng)[0])
    solver.initial_policy = baseline
    return solver
