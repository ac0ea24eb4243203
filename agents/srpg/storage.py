"""The contents of a saved SRPG, and the conversion from format version 1."""

import functools
from typing import Any

import msgspec
import numpy as np

from rlenvs import checks
from rlenvs._support.types import Array
from rlenvs.agents.archive import Tree
from rlenvs.agents.srpg.candidates import Candidate
from rlenvs.agents.srpg.history import Proposal, RewardObservation, TrialHistory
from rlenvs.agents.srpg.policy_solvers.base import PolicySolver, SurveyState
from rlenvs.agents.srpg.policy_solvers.residual import ResidualSolver
from rlenvs.agents.srpg.search.evidence import SearchState
from rlenvs.policies import TabularPolicy, as_policy


class SavedSearch(msgspec.Struct):
    """What the user owns.

    Attributes:
        representation: what a policy needs besides its parameters: the states, the features' scales, or a network.
        is_outdated: whether the history has changed since `best` was chosen.
        initial_table: [observation, action] of `initial_policy`, if it has one.
        has_formula: whether the search has a `utility`.
    """

    reinforcer_names: list[str]
    representation: Any
    history: TrialHistory = msgspec.field(name="evidence")
    best: Candidate | None
    is_outdated: bool
    survey: SurveyState = msgspec.field(name="surveyed")
    initial_table: Array | None = None
    has_formula: bool = False


class ResumeState(msgspec.Struct):
    """The solver and search state that a loaded agent needs to continue identically."""

    solver: Any
    search: SearchState


def collect_search(
    solver: PolicySolver, history: TrialHistory, best: Candidate | None, is_outdated: bool, has_formula: bool
) -> SavedSearch:
    """Return what `restore_search` reads."""
    names = list(solver.sampler.reinforcer_names)
    table = getattr(solver.initial_policy, "action_probs", None)
    return SavedSearch(
        names, solver.get_representation(), history, best, is_outdated, solver.get_survey(), table, has_formula
    )


def restore_search(state: Tree, solver: PolicySolver, history: TrialHistory) -> SavedSearch:
    """Validate a file's search against the env, and fill a new agent's `solver` and `history` from it."""
    saved = msgspec.convert(state, SavedSearch, str_keys=True)
    if (names := tuple(saved.reinforcer_names)) != solver.sampler.reinforcer_names:
        raise ValueError(f"it has the stimuli {names}, and the env {solver.sampler.reinforcer_names}")
    if isinstance(solver, ResidualSolver) != ("residual" in saved.representation):
        raise ValueError("on these spaces, pass `initial_policy` to load if and only if the search began with one")
    solver.restore_representation(saved.representation)
    solver.restore_survey(saved.survey)
    observations = saved.history.observations
    proposals = [entry.proposal for entry in observations] + [trial.proposal for trial in saved.history.dropped]
    for proposal in filter(None, [*proposals, *saved.history.open.values()]):
        checks.array("a target", proposal.target, (len(names),))
        solver.check_candidate(proposal.candidate)
    for observation in observations:
        if observation.reward is not None or not saved.has_formula:
            checks.real("a reward", observation.reward)
        if observation.proposal is None:
            checks.array("a reward's frequencies", observation.frequencies, (len(names),))
        elif observation.frequencies is not None:
            checks.array("a reward's frequencies", np.nan_to_num(observation.frequencies), (len(names),))
    if saved.best:
        solver.check_candidate(saved.best)
    if saved.initial_table is not None and solver.initial_policy is None:
        solver.initial_policy = TabularPolicy(saved.initial_table)
        as_policy(solver.initial_policy, solver.sampler.spaces)
    history.observations, history.dropped, history.open, history.n_trials = msgspec.structs.astuple(saved.history)
    return saved


def resimulate_search(solver: PolicySolver, history: TrialHistory) -> None:
    """Discard all simulated statistics, and measure the baseline and the trials' policies again."""
    solver.reset()
    resimulate = functools.cache(solver.resimulate_candidate)
    solver.baseline = solver.baseline and resimulate(solver.baseline)
    solver.initialise_candidates()
    history.replace_candidates(resimulate)


def upgrade_version_1(settings: Tree, state: Tree) -> tuple[Tree, Tree]:
    """Return the settings and the search. Version 1 stored no outcomes, and no played policy except the best."""
    solver = state["steering"]
    length = max(solver["length"], 1)

    def create_candidate(fields: list[Array]) -> Candidate:
        parameters, frequencies, errors, episode_std, occupancy = fields
        offsets = np.diag(episode_std) * np.sqrt(len(episode_std))  # sigma points with that standard deviation
        outcomes = np.column_stack([frequencies + np.vstack([offsets, -offsets]), np.full(2 * len(offsets), length)])
        weights = np.full(len(outcomes), 1 / len(outcomes))
        return Candidate(parameters, frequencies, errors, episode_std, occupancy, outcomes, weights)

    best = state["best"] and create_candidate(state["best"])
    has_slots = settings["step2"] == "differences"
    typical_std = np.median([fields[3] for fields in solver["corners"]] or [0], axis=0)
    observations = []
    for slot, (row, reward) in enumerate(zip(state["observed"], state["rewards"].tolist(), strict=True)):
        target, simulated, real = row
        zeros = 0 * simulated
        candidate = create_candidate([zeros, simulated, zeros, typical_std + zeros, zeros]).discard_parameters()
        candidate = best if best and np.array_equal(best.frequencies, simulated) else candidate
        proposal = Proposal(target, candidate, slot if has_slots else None)
        observations.append(
            RewardObservation(reward, None if np.array_equal(real, simulated) else real, None, proposal)
        )
    open_trials = {
        number: Proposal(target, create_candidate(fields), len(observations) if has_slots and not index else None)
        for index, (number, target, fields) in enumerate(state["open"])
    }
    network = {key: solver.get(key) for key in ("weights", "limits", "trained", "seed")}
    search = SavedSearch(
        reinforcer_names=state["reinforcer_names"],
        representation=solver.get("family", network),
        history=TrialHistory(observations, [], open_trials, state["n_trials"]),
        best=best,
        is_outdated=False,
        survey=SurveyState(list(map(create_candidate, solver["corners"])), solver["pushed"], solver["length"], None),
    )
    return settings, {field.encode_name: getattr(search, field.name) for field in msgspec.structs.fields(search)}
