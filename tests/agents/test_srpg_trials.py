"""SRPG with real trials: an inaccurate simulator, rewards of single episodes, and imperfect data."""

import gymnasium as gym
import mo_gymnasium
import numpy as np
import pytest

import rlenvs
from rlenvs import exact
from rlenvs.agents import SRPG
from rlenvs.benchmarks.studies.real_trials import RATINGS
from rlenvs.benchmarks.studies.simulators import make_call_centre
from rlenvs.sampling import make_sampler
from rlenvs.wrappers import RewardsAsStimuli

MDP = "rlenvs:FullyConnectedMDP-v0"


def make_rooms(stimuli=((0,), (1,))):
    transitions = [[[0.9, 0.1], [0.1, 0.9]]] * 2
    model = rlenvs.model_from_arrays(transitions, horizon=1000, stimuli=stimuli, reinforcer_names=["warm"])
    return rlenvs.FiniteEnv(model)


def compute_warmth(agent):
    return exact.frequencies(make_rooms(), agent.policy)[0]


def make_pump(wear_probability):
    """Running wears a pump at random, and a repair restores it. The stimuli are its output and the repairs."""

    def step(wear, repair):
        if repair:
            return rlenvs.Outcome(0, stimuli=(0, 1))
        worn, unworn = (rlenvs.Outcome(level, stimuli=(1 - wear / 5, 0)) for level in (min(wear + 1, 5), wear))
        return [(wear_probability, worn), (1 - wear_probability, unworn)]

    model = rlenvs.model_from_rules(0, step, actions=2, horizon=400, reinforcer_names=["output", "repairs"])
    return rlenvs.FiniteEnv(model)


def run_trials(agent, real_env, n_trials, compute_reward, seed=0):
    """Play each trial for one episode of `real_env`. A reward of None drops the trial as failed."""
    sampler = make_sampler(real_env, seed)
    for _ in range(n_trials):
        trial = agent.ask()
        episode = sampler.sample(trial.policy, 1, practice=True)
        frequencies = episode.frequencies[0]
        if (reward := compute_reward(frequencies, episode.lengths[0])) is None:
            agent.drop(trial, failed=True)
        else:
            agent.tell(trial, reward, frequencies, length=episode.lengths[0])
    return agent


def test_learns_and_compensates_a_sensor_bias():
    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms([[0.15], [0.95]]), 14, lambda f, _: -((f[0] - 0.4) ** 2))
    assert 0.15 + 0.8 * compute_warmth(agent) == pytest.approx(0.4, abs=0.03)
    assert agent.mismatch["warm"] == pytest.approx(0.15 - 0.2 * compute_warmth(agent), abs=0.02)
    assert agent.recommendation.frequencies["warm"] == pytest.approx(0.4, abs=0.03)


def test_sensor_bias_does_not_tilt_the_dynamics():
    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms([[0.1], [0.9]]), 12, lambda f, _: -((f[0] - 0.4) ** 2))
    assert agent.mismatch["warm"] != 0
    assert not agent._solver.is_calibrated


def test_exact_simulator_shows_no_mismatch():
    assert run_trials(SRPG(make_rooms(), seed=0), make_rooms(), 10, lambda f, _: f[0]).mismatch == {"warm": 0}


def test_mismatch_confined_to_one_region_is_found():
    agent = SRPG(make_rooms(), seed=0, utility=lambda f: f[0])
    for target in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.15, 0.25, 0.35, 0.45, 0.9, 0.9):
        trial = agent.ask([target])
        agent.tell(trial, None, trial.frequencies - 0.2 * (target > 0.7))
    low, high = agent.recommendation.interval
    assert low < compute_warmth(agent) - 0.2 * (compute_warmth(agent) > 0.7) < high
    assert agent.suspects == []


@pytest.mark.parametrize("seed", range(3))
def test_frequencies_that_are_only_noise_do_no_harm(seed):
    agent = SRPG(make_rooms(), seed=seed)
    rng = np.random.default_rng(seed)
    for _ in range(15):
        trial = agent.ask()
        agent.tell(trial, -((compute_warmth(trial) - 0.25) ** 2), [rng.random()])
    assert compute_warmth(agent) == pytest.approx(0.25, abs=0.04)


def test_shop_satisfies_its_real_service_level():
    simulator, shop = (gym.make("rlenvs:Inventory-v0", mismatch=mismatch) for mismatch in (0, 1))
    compute_profit = shop.unwrapped.model.utility
    agent = SRPG(simulator, seed=0, constraints={"service": (0.95, None)})
    run_trials(agent, shop, 20, lambda frequencies, _: compute_profit(frequencies))
    real = exact.frequencies(shop, agent.policy)
    assert real[0] >= 0.95
    assert compute_profit(real) >= 1050
    assert agent.recommendation.feasible
    service_std = np.sqrt(real[0] * (1 - real[0]) / 100)  # of one episode of 100 days
    expected = real - exact.frequencies(simulator, agent.policy)
    np.testing.assert_allclose(list(agent.mismatch.values()), expected, rtol=0.2, atol=service_std)


@pytest.mark.parametrize("wear_probability", [0.05, 0.4])
def test_calibrated_counts_predict_policies_that_no_trial_played(wear_probability):
    real_env = make_pump(wear_probability)
    solver = run_trials(SRPG(make_pump(0.15), seed=0), real_env, 10, lambda f, _: f[0] - 2 * f[1])._solver
    wear_levels = solver.get_representation().keys[:, 0]
    errors = []
    for threshold in range(1, 6):
        probs = np.eye(2)[(np.arange(6) >= threshold).astype(int)]
        table = np.column_stack([np.arange(6), wear_levels >= threshold, np.ones(6)])
        predictions = [
            solver._calibrated._model.predict_frequencies(table, None),
            exact.frequencies(make_pump(0.15), probs),
        ]
        errors.append(np.abs(predictions - exact.frequencies(real_env, probs)))
    calibrated_error, simulator_error = np.mean(errors, axis=0)
    assert calibrated_error[1] < simulator_error[1] / 2


def test_calibrated_search_resumes_identically(tmp_path):
    agent = run_trials(SRPG(make_pump(0.15), seed=0), make_pump(0.4), 7, lambda f, _: f[0] - 9 * f[1] ** 2)
    failed, pending = agent.ask_batch(2)
    agent.drop(failed, failed=True)
    agent.save(tmp_path / "search.npz")
    loaded = SRPG.load(tmp_path / "search.npz", make_pump(0.15))
    assert loaded.recommendation.interval == agent.recommendation.interval
    assert loaded.mismatch == agent.mismatch
    (trial,) = agent.ask_batch(1)
    np.testing.assert_array_equal(trial.policy.action_probs, loaded.ask_batch(1)[0].policy.action_probs)
    assert all(np.abs(trial.frequencies - other.frequencies).max() > 0.005 for other in (failed, pending))


def test_logs_alone_validate_no_constraint_and_no_interval():
    agent = SRPG(make_rooms(), seed=0, constraints={"warm": (0.3, None)})
    logged = np.linspace(0.1, 0.9, 20)
    agent.add_observations({"warm": logged}, -logged)
    real_env = make_rooms([[0], [0.6]])
    assert not run_trials(agent, real_env, 1, lambda f, _: -f[0]).recommendation.feasible
    assert agent.recommendation.interval == (-np.inf, np.inf)
    assert run_trials(agent, real_env, 8, lambda f, _: -f[0]).recommendation.feasible
    assert 0.3 <= exact.frequencies(real_env, agent.policy)[0] <= 0.35


def test_logs_take_no_simulation_and_lead_to_a_recommendation():
    agent = SRPG(make_rooms(), seed=0)
    logged = np.linspace(0.1, 0.9, 9)
    agent.add_observations({"warm": logged}, -((logged - 0.25) ** 2))
    assert (agent.steps, agent.primary_rewards) == (0, 9)
    assert agent.fitted_utility({"warm": 0.45})[0] == pytest.approx(-0.04, abs=1e-3)
    assert compute_warmth(agent) == pytest.approx(0.25, abs=0.02)
    assert (agent.recommendation.times_played, agent.recommendation.confirmed) == (0, False)
    trial = agent.ask(agent.frequencies)
    agent.tell(trial, -((compute_warmth(trial) - 0.25) ** 2))
    assert (agent.recommendation.times_played, agent.recommendation.confirmed) == (1, True)


@pytest.mark.parametrize("factor", [0.1, 3])
def test_outlying_frequencies_are_reported(factor):
    env = make_rooms([[1], [3]])
    agent = run_trials(SRPG(env, seed=0), env, 12, lambda f, _: -((f[0] - 2) ** 2))
    assert agent.suspects == []
    index = int(np.argmax([observation.reward for observation in agent.observations]))
    _, _, frequencies, reward = agent.observations[index]
    agent.tell(agent.ask(frequencies), reward, factor * frequencies)
    assert agent.suspects == [12]
    assert exact.frequencies(env, agent.policy)[0] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize(("index", "error"), [(3, -10), (12, -1), (20, -10), (9, 1000)])
def test_outlying_reward_is_reported_and_ignored(index, error):
    env = gym.make(MDP)
    errors = iter(error * np.eye(30)[index])
    agent = run_trials(SRPG(env, seed=0), env, 30, lambda f, _: -np.sum((f - (0.7, 0.3)) ** 2) + next(errors))
    assert agent.suspects == [index]
    assert exact.regret(env, agent) <= 0.001


def test_infeasible_constraint_is_reported():
    agent = SRPG(make_rooms(), seed=0, constraints={"warm": (0.97, None)})
    assert not run_trials(agent, make_rooms(), 6, lambda f, _: -f[0]).recommendation.feasible
    assert compute_warmth(agent) == pytest.approx(0.9, abs=0.01)


def test_changed_constraint_changes_the_recommendation():
    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms(), 8, lambda f, _: f[0])
    assert compute_warmth(agent) > 0.88
    agent.set_constraints({"warm": (None, 0.6)})
    assert compute_warmth(agent) < 0.6
    assert 0.53 < compute_warmth(run_trials(agent, make_rooms(), 5, lambda f, _: f[0], seed=1)) < 0.6
    agent.set_constraints(None)
    assert compute_warmth(agent) > 0.88


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("name", "utility", "optimum"),
    [
        ("deep-sea-treasure-concave-v0", lambda totals: totals[0] * (totals[1] > -14.5), 50),
        ("resource-gathering-v0", lambda totals: min(totals[1:]) + totals[0], 1),
    ],
)
def test_finds_the_best_outcome_of_a_single_episode(name, utility, optimum):
    def make_env():
        return RewardsAsStimuli(mo_gymnasium.make(name))

    def run_search(seed):
        agent = run_trials(SRPG(make_env(), seed=seed), make_env(), 25, lambda means, length: utility(means * length))
        assert agent.steps < 300_000
        episodes = make_sampler(make_env(), 1).sample(agent.policy, 20)
        return np.mean(list(map(utility, episodes.frequencies * episodes.lengths[:, None])))

    assert any(run_search(seed) == pytest.approx(optimum) for seed in range(3))


def test_expected_utility_averages_over_episodes():
    transitions = np.array([np.eye(4)[1:], *(np.eye(4)[[state] * 3] for state in (1, 2, 3))])  # absorbing states
    stimuli = [[0, 0], [1, 0], [0, 1], [0.3, 0.3]]
    model = rlenvs.model_from_arrays(transitions, horizon=50, stimuli=stimuli, utility=lambda f: float(f.min()))
    assert SRPG(rlenvs.FiniteEnv(model), seed=0).learn(primary_rewards=15).policy.action_probs[0, 2] > 0.98


@pytest.mark.parametrize("penalty", [-1e6, None])
def test_avoids_large_penalties_and_failures(penalty):
    def compute_reward(frequencies, length):
        return penalty if frequencies[0] > 0.7 else -((frequencies[0] - 0.25) ** 2)

    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms(), 15, compute_reward)
    assert compute_warmth(agent) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("penalty", [-1e6, None])
def test_stops_before_failures_in_the_direction_of_the_gradient(penalty):
    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms(), 20, lambda f, _: penalty if f[0] > 0.7 else f[0])
    assert 0.55 < compute_warmth(agent) < 0.7


def test_predict_stops_playing_a_policy_that_failed():
    def estimate_warm_probability():
        return agent.predict(np.zeros(2000, int))[0].mean()

    agent = run_trials(SRPG(make_rooms(), seed=0), make_rooms(), 8, lambda f, _: f[0])
    assert estimate_warm_probability() > 0.99
    failed = agent.ask(agent.frequencies)
    agent.drop(failed, failed=True)
    assert np.abs(agent.policy.action_probs - failed.policy.action_probs).max() > 0.02
    assert estimate_warm_probability() == pytest.approx(agent.policy.action_probs[0, 1], abs=0.02)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_later_trials_avoid_withdrawn_ones(preset):
    agent = SRPG(make_rooms(), seed=0, preset=preset)
    for _ in range(20):
        trial = agent.ask()
        agent.drop(trial) if trial.frequencies[0] > 0.7 else agent.tell(trial, -((trial.frequencies[0] - 0.25) ** 2))
    assert len(agent.observations) >= 12


def test_batch_has_distinct_trials_and_leaves_the_fit_unchanged():
    agent = SRPG(gym.make(MDP), seed=0)
    for _ in range(4):
        before = agent.recommendation
        trials = agent.ask_batch(4)
        assert before is None or agent.recommendation.interval == before.interval
        frequencies = np.array([trial.frequencies for trial in trials])
        assert np.linalg.norm(frequencies[:, None] - frequencies, axis=2)[np.triu_indices(4, 1)].min() > 0.02
        for trial in reversed(trials):
            agent.tell(trial, -np.sum((trial.frequencies - (0.7, 0.3)) ** 2))
    assert exact.regret(gym.make(MDP), agent) <= 0.001


def test_interval_covers_the_truth_and_expected_gain_decreases():
    rng = np.random.default_rng(0)
    n_covered = 0
    gains = []
    for seed in range(5):
        agent = SRPG(make_rooms(), seed=seed)
        for n_trials in (8, 16):
            run_trials(
                agent, make_rooms(), n_trials, lambda f, _: rng.normal(-((f[0] - 0.4) ** 2), 0.02), seed + n_trials
            )
            low, high = agent.recommendation.interval
            n_covered += low < -((compute_warmth(agent) - 0.4) ** 2) < high
            gains.append(agent.recommendation.expected_gain)
    assert n_covered >= 8
    assert np.mean(gains[::2]) > np.mean(gains[1::2]) >= 0


@pytest.mark.parametrize("name", RATINGS)
def test_interval_of_ratings_stays_within_their_range_and_covers_the_truth(name):
    rng = np.random.default_rng(0)

    def rate_episode(frequencies, length=None):
        return RATINGS[name](0.85 * np.exp(-(((frequencies[0] - 0.4) / 0.3) ** 2)), rng)

    n_covered = 0
    for seed in range(5):
        agent = run_trials(SRPG(make_rooms(), seed=seed), make_rooms(), 20, rate_episode, seed)
        rewards = [observation.reward for observation in agent.observations]
        low, high = agent.recommendation.interval
        assert min(rewards) <= low <= agent.recommendation.reward <= high <= max(rewards)
        episodes = make_sampler(make_rooms(), 0).sample(agent.policy, 1000, practice=True)
        n_covered += low <= np.mean(list(map(rate_episode, episodes.frequencies))) <= high
    assert n_covered >= 4


@pytest.mark.filterwarnings("error")
def test_constrained_queue_gives_no_warning():
    simulator = make_call_centre(real=False)
    agent = SRPG(simulator, seed=0, constraints={"waiting": (None, 3)}, exploration_steps=20_000)
    agent.learn(primary_rewards=10)
    assert exact.frequencies(simulator, agent.policy)[0] <= 3


def test_policy_that_is_worse_only_in_reality_is_not_repeated():
    agent = SRPG(make_rooms(), seed=0, initial_policy=np.full((2, 2), 0.5), utility=lambda f: f[0])
    is_baseline = []
    for _ in range(12):
        trial = agent.ask()
        is_baseline.append((trial.policy.action_probs == 0.5).all())
        agent.tell(trial, None, trial.frequencies * (1 if is_baseline[-1] else 0.3))
    assert agent.recommendation.is_baseline
    assert not all(is_baseline)
    assert all(is_baseline[-4:])


@pytest.mark.parametrize("drift", ["changepoint", "trend"])
def test_follows_drift(drift):
    rng = np.random.default_rng(0)
    agent = SRPG(make_rooms(), seed=0)

    def compute_reward(frequencies, length):
        time = len(agent.observations)
        peak = 0.3 if drift == "changepoint" and time < 15 else 0.7
        return rng.normal(-((frequencies[0] - peak) ** 2), 0.005) + 0.01 * time * (drift == "trend")

    assert compute_warmth(run_trials(agent, make_rooms(), 30, compute_reward)) == pytest.approx(0.7, abs=0.06)


def test_changepoint_is_kept_as_it_ages():
    env = gym.make(MDP, n_states=3, horizon=200)
    agent = SRPG(env, seed=0)
    rng = np.random.default_rng(0)
    distances = []

    def compute_reward(frequencies, length):
        peak = (0.25, 0.55) if len(agent.observations) < 15 else (0.55, 0.2)
        if len(agent.observations) > 22:
            distances.append(np.linalg.norm(agent.frequencies - peak))
        return rng.normal(np.exp(-np.sum((frequencies - peak) ** 2) / 0.15), 0.02)

    run_trials(agent, env, 32, compute_reward)
    assert max(distances) < 0.1
