"""SRPG and Optuna on a plant's own controller: `python -m rlenvs.benchmarks.studies.controller_tuning`.

Every search starts from the initial parameters, and reads one noisy real episode for each trial. Optuna is given the
constraints, and recommends its best feasible trial.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import typer
from scipy.optimize import differential_evolution

from rlenvs._support.extras import import_optional
from rlenvs._support.types import Array
from rlenvs.agents import SRPG
from rlenvs.agents.srpg.trials import PolicyWithPredict
from rlenvs.benchmarks.studies.controlled_plants import TUNING_PLANTS, ControlledPlant
from rlenvs.benchmarks.studies.harness import RowFilter, SeedCount, get_report_seeds, matches_filter, print_table
from rlenvs.benchmarks.studies.held_out_plants import HELD_OUT_PLANTS
from rlenvs.conventions import STIMULI
from rlenvs.policies.function import ActionFunction

PLANTS = HELD_OUT_PLANTS | TUNING_PLANTS
N_TRIALS = 20
CHECKPOINTS = 10, N_TRIALS
N_EVALUATION_EPISODES = 150
type Plant = type[ControlledPlant]
type ControllerFactory = Callable[[], ActionFunction]
"""Gives a controller in its initial state, for one episode."""


class Result(NamedTuple):
    """The true reward of the recommendation at each checkpoint, and statistics of the last one and of the trials."""

    early_reward: float
    final_reward: float
    is_feasible: bool
    is_covered: float
    mean_trial_reward: float
    breach_fraction: float


def play_episode(plant: Plant, factory: ControllerFactory, seed: int) -> Array:
    """Return the frequencies of one real episode."""
    env = plant(real=True)
    observation, _ = env.reset(seed=seed)
    controller = factory()
    stimuli = []
    for _ in range(plant.HORIZON):
        observation, *_, info = env.step(controller(observation))
        stimuli.append(info[STIMULI])
    return np.mean(stimuli, axis=0)


def compute_violation(plant: Plant, frequencies: Array) -> float:
    """Return the largest excess over an upper limit, which is negative for feasible frequencies."""
    limits = plant.CONSTRAINTS.items()
    return max(frequencies[plant.reinforcer_names.index(name)] - upper for name, (_, upper) in limits)


def evaluate_controller(
    plant: Plant, factory: ControllerFactory, n_episodes: int = N_EVALUATION_EPISODES, first_seed: int = 10**6
) -> tuple[float, float]:
    """Return the mean real reward, and the violation of the mean frequencies."""
    frequencies = np.array([play_episode(plant, factory, first_seed + index) for index in range(n_episodes)])
    return float(np.mean(plant.compute_utility(frequencies.T))), compute_violation(plant, frequencies.mean(0))


def run_trial(plant: Plant, factory: ControllerFactory, seed: int, number: int) -> tuple[float, Array]:
    """Return the noisy reward and the frequencies of one real episode."""
    frequencies = play_episode(plant, factory, 100 * seed + number)
    noise = np.random.default_rng([seed, number]).normal(0, plant.REWARD_STD)
    return plant.compute_utility(frequencies) + noise, frequencies


def _create_controller(policy: PolicyWithPredict) -> ActionFunction:
    if hasattr(policy, "create_function"):
        return policy.create_function()
    return lambda observation: policy.predict(observation)[0]


def run_srpg(has_factory: bool, plant: Plant, seed: int) -> Result:
    """Run SRPG for `N_TRIALS` trials, with `policy_factory` if `has_factory` and otherwise with `initial_policy`."""
    arguments: dict = {"initial_policy": plant.make_controller(**plant.INITIAL_PARAMETERS)}
    if has_factory:
        arguments = {"policy_factory": plant.make_controller, "parameter_bounds": plant.BOUNDS}
        arguments["initial_parameters"] = plant.INITIAL_PARAMETERS
    agent = SRPG(plant(), seed=seed, constraints=plant.CONSTRAINTS, **arguments)
    values = []
    for number in range(N_TRIALS):
        trial = agent.ask()
        agent.tell(trial, *run_trial(plant, partial(_create_controller, trial.policy), seed, number))
        if number + 1 in CHECKPOINTS and (best := agent.recommendation):
            value, violation = evaluate_controller(plant, partial(_create_controller, best.policy))
            values.append(value)
            is_covered = best.interval[0] <= value <= best.interval[1]
    rewards = [observation.reward for observation in agent.observations]
    breaches = [compute_violation(plant, observation.frequencies) > 0 for observation in agent.observations]
    return Result(values[0], values[1], violation <= 0, is_covered, float(np.mean(rewards)), float(np.mean(breaches)))


def run_optuna(sampler_name: str, plant: Plant, seed: int) -> Result:
    """Run the Optuna sampler `sampler_name` for `N_TRIALS` trials, starting from the initial parameters."""
    optuna = import_optional("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = []
    with warnings.catch_warnings(action="ignore"):  # constraints are experimental
        sampler = getattr(optuna.samplers, sampler_name)(
            seed=seed, constraints_func=lambda trial: [trial.user_attrs["violation"]]
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.enqueue_trial(plant.INITIAL_PARAMETERS)
        for number in range(N_TRIALS):
            trial = study.ask()
            parameters = {
                name: (trial.suggest_int if isinstance(low, int) else trial.suggest_float)(name, low, high)
                for name, (low, high) in plant.BOUNDS.items()
            }
            reward, frequencies = run_trial(plant, partial(plant.make_controller, **parameters), seed, number)
            trial.set_user_attr("violation", float(compute_violation(plant, frequencies)))
            study.tell(trial, reward)
            trials.append((compute_violation(plant, frequencies) <= 0, reward, parameters))
    recommended = (max(trials[:count], key=lambda trial: trial[:2])[2] for count in CHECKPOINTS)
    (early, _), (final, violation) = (
        evaluate_controller(plant, partial(plant.make_controller, **entry)) for entry in recommended
    )
    feasible_fraction, mean_reward = np.mean([trial[:2] for trial in trials], axis=0)
    return Result(early, final, violation <= 0, np.nan, mean_reward, 1 - feasible_fraction)


def find_best_parameters(plant: Plant) -> dict[str, float]:
    """Search the real plant by differential evolution, with some 20,000 episodes. The result is no proven optimum."""
    is_integer = [isinstance(low, int) for low, _ in plant.BOUNDS.values()]

    def compute_loss(values: Array) -> float:
        value, violation = evaluate_controller(plant, partial(plant.make_controller, **name_values(values)), 20, 0)
        return 2000 * max(violation, 0) - value

    def name_values(values: Array) -> dict[str, float]:
        return dict(zip(plant.BOUNDS, values.tolist(), strict=True))

    bounds = list(plant.BOUNDS.values())
    result = differential_evolution(
        compute_loss,
        bounds,
        popsize=40 // len(bounds),
        maxiter=25,
        tol=1e-3,
        rng=0,
        polish=False,
        integrality=is_integer,
    )
    return name_values(result.x)


SEARCHES = {
    "SRPG, policy_factory": partial(run_srpg, True),
    "SRPG, initial_policy": partial(run_srpg, False),
    "Optuna, TPE": partial(run_optuna, "TPESampler"),
    "Optuna, GP": partial(run_optuna, "GPSampler"),
}


def generate_rows(n_seeds: int, only: list[str] | None) -> Iterator[list[str]]:
    """Yield each plant's reference rows and one row per search, filtered by `only`."""
    for plant_name, plant in PLANTS.items():
        if matches_filter(f"{plant_name}: references", only):
            for name, parameters in (
                ("present", plant.INITIAL_PARAMETERS),
                ("best found", find_best_parameters(plant)),
            ):
                value, _ = evaluate_controller(plant, partial(plant.make_controller, **parameters))
                yield [f"{plant_name}: {name}", "", f"{value:.1f}", *[""] * 5]
        for name, run in SEARCHES.items():
            is_applicable = not (plant.HAS_STATE and name.endswith("initial_policy"))
            if is_applicable and matches_filter(f"{plant_name}: {name}", only):
                results = np.array([run(plant, seed) for seed in get_report_seeds(n_seeds)], float)
                early, final, feasible, covered, trial_rewards, breaches = results.T
                rewards = (f"{value:.1f}" for value in (np.median(early), np.median(final), final.min()))
                counts = (
                    "–" if np.isnan(flags).any() else f"{flags.sum():.0f} of {n_seeds}" for flags in (feasible, covered)
                )
                yield [
                    f"{plant_name}: {name}",
                    *rewards,
                    *counts,
                    f"{trial_rewards.mean():.1f}",
                    f"{breaches.mean():.0%}",
                ]


def main(seeds: SeedCount = 10, only: RowFilter = None) -> None:
    """Print the median true reward of the recommendations, and the statistics of the trials."""
    header = "search", "10 trials", "20 trials", "worst seed", "feasible", "interval covers", "mean trial", "breaches"
    print_table(header, generate_rows(seeds, only))


if __name__ == "__main__":
    typer.run(main)
