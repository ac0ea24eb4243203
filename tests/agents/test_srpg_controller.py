"""SRPG on the user's own controller, and the safety of its baseline."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import rlenvs
from rlenvs import exact
from rlenvs.agents import SRPG
from rlenvs.sampling import make_sampler

BOUNDS = {"gain": (0.05, 1.0), "period": (1, 6)}
INITIAL = {"gain": 0.9, "period": 2}
QUICK = {"exploration_steps": 6000, "practice_steps": 320}


class TrackerEnv(gym.Env):
    """A position to be held at 0 against noise. The real actuator is weaker."""

    observation_space = gym.spaces.Dict(position=gym.spaces.Box(-9, 9, ()), clock=gym.spaces.Discrete(41))
    action_space = gym.spaces.Box(-3, 3, ())
    reinforcer_names = ("error", "effort")

    def __init__(self, strength=1.0):
        self.strength = strength

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0.0
        self.clock = 0
        return {"position": self.position, "clock": self.clock}, {}

    def step(self, action):
        self.position += self.strength * float(action) + self.np_random.normal(0, 0.3)
        self.clock += 1
        info = {"secondary_reinforcers": [abs(self.position), abs(float(action))]}
        return {"position": self.position, "clock": self.clock}, 0.0, False, self.clock == 40, info


def make_rule(gain, period):
    assert type(period) is int
    return lambda observation: -gain * observation["position"] * (observation["clock"] % period == 0)


def compute_utility(frequencies):
    return -(frequencies[0] ** 2) - 3 * frequencies[1]


def measure(policy, n_episodes=100, seed=0):
    """Return the real frequencies of each episode."""
    return make_sampler(TrackerEnv(0.8), seed).sample(policy, n_episodes, practice=True).frequencies


def make_agent(**arguments):
    return SRPG(
        TrackerEnv(),
        seed=0,
        policy_factory=make_rule,
        parameter_bounds=BOUNDS,
        initial_parameters=INITIAL,
        **QUICK,
        **arguments,
    )


def run_trials(agent, n_trials, compute_reward=compute_utility):
    for _ in range(n_trials):
        trial = agent.ask()
        (frequencies,) = measure(trial.policy, 1, trial.number + 1)
        agent.tell(trial, compute_reward(frequencies), frequencies)
    return agent


@pytest.mark.parametrize("has_formula", [False, True])
def test_closes_most_of_the_gap_to_the_best_parameters(has_formula):
    agent = make_agent(utility=compute_utility if has_formula else None)
    assert agent.ask().parameters == INITIAL
    run_trials(agent, 12, (lambda _: None) if has_formula else compute_utility)

    def compute_value(parameters):
        policy = rlenvs.policies.function.FunctionPolicy(make_rule, parameters, agent._sampler.spaces)
        return compute_utility(measure(policy).T).mean()

    grid = itertools.product((0.1, 0.2, 0.35, 0.6), (1, 3))
    best = max(compute_value({"gain": gain, "period": period}) for gain, period in grid)
    recommendation = agent.recommendation
    value = compute_value(recommendation.parameters)
    assert value - compute_value(INITIAL) > 0.7 * (best - compute_value(INITIAL))
    assert recommendation.interval[0] < value < recommendation.interval[1]
    observation = {"position": 2.0, "clock": 0}
    assert recommendation.policy.predict(observation)[0] == make_rule(**recommendation.parameters)(observation)


def test_reported_breaches_end_a_recommendation():
    agent = run_trials(make_agent(constraints={"error": (None, 0.7)}), 10)
    recommended = agent.recommendation.parameters
    target = agent.frequencies
    trials = [agent.ask(target) for _ in range(3)]
    for trial in trials:
        agent.tell(trial, -0.5, {"error": 5.0})
    assert agent.recommendation.parameters != recommended
    assert not set(agent.suspects) & {10, 11, 12}


def test_search_with_missing_stimuli_resumes_identically(tmp_path):
    agent = run_trials(make_agent(utility=compute_utility), 3)
    agent.tell(agent.ask(), None, {"effort": 0.1})
    agent.tell(agent.ask(), -0.6, reward_std=0.1)
    agent.save(tmp_path / "search.npz")
    for functions, message in (({}, "policy_factory"), ({"policy_factory": make_rule}, "utility")):
        with pytest.raises(ValueError, match=message):
            SRPG.load(tmp_path / "search.npz", TrackerEnv(), **functions)
    loaded = SRPG.load(tmp_path / "search.npz", TrackerEnv(), policy_factory=make_rule, utility=compute_utility)
    assert run_trials(loaded, 2).recommendation.interval == run_trials(agent, 2).recommendation.interval
    assert loaded.ask().parameters == agent.ask().parameters


def test_ask_plays_chosen_parameters():
    agent = make_agent()
    chosen = {"period": 3, "gain": 0.25}
    trial = agent.ask(chosen)
    assert (trial.parameters, trial.reached) == (chosen, True)
    simulated = make_sampler(TrackerEnv(), 0).sample(trial.policy, 100, practice=True).frequencies
    np.testing.assert_allclose(trial.frequencies, simulated.mean(0), rtol=0.3)
    agent.tell(trial, -1.0)
    assert agent.ask().parameters == INITIAL
    np.testing.assert_array_equal(agent.ask(chosen).frequencies, trial.frequencies)
    for invalid in ({"gain": 0.25}, chosen | {"gain": 2.0}, chosen | {"period": 2.5}, chosen | {"effort": 0}):
        with pytest.raises(ValueError, match="parameter"):
            agent.ask(invalid)
    with pytest.raises(ValueError, match="allow more"):
        agent.ask(chosen | {"period": 4}, steps=10)
    assert len(agent.open_trials) == 2


class LeakingTrackerEnv(TrackerEnv):
    def step(self, action):
        return super().step(action - 0.5)


def test_finds_an_optimum_that_the_simulator_ranks_lower():
    """The real plant needs a constant action of 0.5, which only adds error in simulation."""

    def make_biased_rule(gain, bias):
        return lambda observation: bias - gain * observation["position"]

    bounds = {"gain": (0.1, 0.6), "bias": (-1.0, 1.0)}
    arguments = {"parameter_bounds": bounds, "initial_parameters": {"gain": 0.3, "bias": 0.0}, **QUICK}
    agent = SRPG(TrackerEnv(), seed=0, policy_factory=make_biased_rule, utility=lambda f: -f[0], **arguments)
    sampler = make_sampler(LeakingTrackerEnv(), 0)
    for _ in range(12):
        trial = agent.ask()
        agent.tell(trial, None, sampler.sample(trial.policy, 1, practice=True).frequencies[0])
    # With bias 0.5, the position is an autoregression with coefficient 1 - gain. Else it settles at 0.5 / gain.
    min_error = 0.3 / np.sqrt(1 - (1 - 0.6) ** 2) * np.sqrt(2 / np.pi)
    error = sampler.sample(agent.policy, 50, practice=True).frequencies[:, 0].mean()
    assert error - min_error < 0.15 * (0.5 / 0.3 - min_error)


def make_wide_tracker(strength=1.0):
    def observe(observation):
        return np.float32([observation["position"], *np.cos(observation["clock"] * np.arange(4))])

    return gym.wrappers.TransformObservation(TrackerEnv(strength), observe, gym.spaces.Box(-50, 50, (5,)))


def select_proportional_action(inputs):
    return -0.9 * inputs[0]


def test_function_with_many_inputs_gets_a_linear_correction(tmp_path):
    agent = SRPG(make_wide_tracker(), seed=0, initial_policy=select_proportional_action, **QUICK)
    inputs = np.float32([0.5, 1, 0.2, -0.3, 0.4])
    baseline = agent.ask()
    assert baseline.predict(inputs)[0] == select_proportional_action(inputs)
    sampler = make_sampler(make_wide_tracker(0.8), 0)
    for _ in range(10):
        trial = agent.ask()
        (frequencies,) = sampler.sample(trial.policy, 1, practice=True).frequencies
        agent.tell(trial, compute_utility(frequencies), frequencies)
    before, after = (
        compute_utility(sampler.sample(policy, 100, practice=True).frequencies.T)
        for policy in (baseline.policy, agent.policy)
    )
    standard_error = np.sqrt((before.var() + after.var()) / 100)
    assert after.mean() - before.mean() > 3 * standard_error
    *weights, limit = agent.recommendation.parameters.values()
    action = select_proportional_action(inputs)
    correction = np.clip(np.dot(weights, [*inputs, action, 1]), -limit, limit)
    assert agent.predict(inputs)[0] == pytest.approx(action + correction)
    reordered = dict(sorted(agent.recommendation.parameters.items()))
    saturated = agent.policy.factory(**reordered | {"action_0_constant": 100.0})
    assert saturated(inputs) == pytest.approx(action + limit)

    agent.export_trials(tmp_path / "trials.csv")
    assert "parameter_action_0_constant" in (tmp_path / "trials.csv").read_text()
    agent.save(tmp_path / "search.npz")
    with pytest.raises(ValueError, match="initial_policy"):
        SRPG.load(tmp_path / "search.npz", make_wide_tracker())
    loaded = SRPG.load(tmp_path / "search.npz", make_wide_tracker(), initial_policy=select_proportional_action)
    assert loaded.ask().parameters == agent.ask().parameters
    rlenvs.export_policy(agent.policy, tmp_path / "policy.json")
    exported = rlenvs.load_policy(tmp_path / "policy.json", policy_factory=loaded.policy.factory)
    assert exported.predict(inputs)[0] == agent.predict(inputs)[0]


def test_continuous_actions_need_no_baseline_with_many_inputs():
    efforts = SRPG(make_wide_tracker(), seed=0, **QUICK).reachable[:, 1]
    assert efforts.min() < 0.5 < 2.5 < efforts.max()


def test_factory_is_called_for_each_episode():
    def make_counter(limit):
        steps = itertools.count()
        return lambda observation: float(next(steps) < limit)

    agent = SRPG(TrackerEnv(), seed=0, policy_factory=make_counter, parameter_bounds={"limit": (0, 40)}, **QUICK)
    trial = agent.ask({"error": 9, "effort": 0.25})
    assert trial.frequencies[1] == pytest.approx(trial.parameters["limit"] / 40)
    observation = {"position": 0.0, "clock": 0}
    assert sum(trial.predict(observation)[0] for _ in range(50)) == trial.parameters["limit"]
    assert trial.predict(observation, episode_start=np.array([True]))[0] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"parameter_bounds": None, "initial_parameters": None},
        {"parameter_bounds": {"gain": (1.0, 0.0), "period": (1, 6)}},
        {"parameter_bounds": {f"p{index}": (0, 1) for index in range(21)}},
        {"initial_parameters": {"gain": 2.0, "period": 2}},
        {"initial_parameters": {"gain": 0.5, "period": 2.5}},
        {"initial_parameters": {"gain": 0.5}},
    ],
)
def test_invalid_parameters_are_refused(arguments):
    defaults = {"policy_factory": make_rule, "parameter_bounds": BOUNDS, "initial_parameters": INITIAL}
    with pytest.raises(ValueError, match="parameter"):
        SRPG(TrackerEnv(), **defaults | arguments)


@pytest.mark.parametrize("has_factory", [False, True])
def test_policy_on_continuous_spaces_survives_export(has_factory, tmp_path):
    policy = (make_agent() if has_factory else SRPG(TrackerEnv(), seed=0, **QUICK)).ask([0.8, 0.6]).policy
    rlenvs.export_policy(policy, tmp_path / "policy.json")
    loaded = rlenvs.load_policy(tmp_path / "policy.json", policy_factory=make_rule if has_factory else None)
    for position, clock in itertools.product(np.linspace(-9, 9, 25), (0, 7, 30)):
        observation = {"position": position, "clock": clock}
        assert loaded.predict(observation, deterministic=True)[0] == policy.predict(observation, deterministic=True)[0]


def make_machine(danger_level):
    """Running wears a machine, and a repair restores it. Running at `danger_level` or above is unsafe."""

    def step(wear, repair):
        if repair:
            return rlenvs.Outcome(0, stimuli=(0, 0))
        stimuli = 1, wear >= danger_level
        return [(0.4, rlenvs.Outcome(min(wear + 1, 7), stimuli=stimuli)), (0.6, rlenvs.Outcome(wear, stimuli=stimuli))]

    names = ["output", "unsafe"]
    model = rlenvs.model_from_rules(0, step, actions=2, observations=range(8), horizon=300, reinforcer_names=names)
    return rlenvs.FiniteEnv(model)


@pytest.mark.parametrize("step1", ["auto", "natural"])
def test_initial_policy_is_played_exactly_and_survives_loading(step1, tmp_path):
    agent = SRPG(make_machine(6), seed=0, step1=step1, initial_policy=lambda wear: int(wear >= 2))
    agent.ask()
    agent.save(tmp_path / "search.npz")
    for trial in (agent.ask(), SRPG.load(tmp_path / "search.npz", make_machine(6)).ask()):
        np.testing.assert_array_equal(trial.policy.action_probs[:, 1], np.arange(8) >= 2)
        assert [trial.policy.predict(wear)[0] for wear in range(8)] == [wear >= 2 for wear in range(8)]


def test_unsaved_initial_policy_is_never_replaced_by_an_imitation(tmp_path):
    rule = make_rule(**INITIAL)
    agent = SRPG(TrackerEnv(), seed=0, initial_policy=rule, **QUICK)
    agent.ask()
    agent.save(tmp_path / "search.npz")
    observation = {"position": 0.123, "clock": 0}
    with pytest.raises(ValueError, match="initial_policy"):
        SRPG.load(tmp_path / "search.npz", TrackerEnv()).ask().predict(observation)
    loaded = SRPG.load(tmp_path / "search.npz", TrackerEnv(), initial_policy=rule)
    assert loaded.ask().predict(observation)[0] == rule(observation)


@pytest.mark.parametrize("seed", range(2))
def test_danger_that_the_simulator_lacks_is_not_recommended(seed):
    simulator = make_machine(6)
    real_env = make_machine(4)
    baseline = np.eye(2)[(np.arange(8) >= 2).astype(int)]
    agent = SRPG(simulator, seed=seed, initial_policy=baseline, constraints={"unsafe": (None, 0.03)})
    sampler = make_sampler(real_env, seed)
    for _ in range(15):
        trial = agent.ask()
        assert exact.frequencies(simulator, trial.policy)[1] <= 0.03
        (frequencies,) = sampler.sample(trial.policy, 1, practice=True).frequencies
        agent.tell(trial, frequencies[0], frequencies)
    output, unsafe = exact.frequencies(real_env, agent.policy)
    assert unsafe <= 0.03
    assert output >= exact.frequencies(real_env, baseline)[0]


def test_formula_may_be_undefined_for_some_settings():
    def compute_log_utility(frequencies):
        return np.log(frequencies[1] - 0.05) - 5 * frequencies[0]

    agent = make_agent(utility=compute_log_utility)
    run_trials(agent, 3, lambda frequencies: compute_log_utility(np.maximum(frequencies, 0.06)))
    assert agent.recommendation.frequencies["effort"] > 0.05


def test_constraints_can_move_to_another_stimulus():
    agent = run_trials(make_agent(constraints={"error": (None, 0.9)}), 4)
    agent.set_constraints({"effort": (None, 0.001)})
    assert not agent.recommendation.feasible
    agent.set_constraints(None)
    assert agent.recommendation.feasible


class MaskedEnv(gym.Env):
    """Action 2 is masked in state 1, and raises there."""

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(3)
    reinforcer_names = ("action",)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {"action_mask": np.ones(3, np.int8)}

    def step(self, action):
        assert (self.time % 2, action) != (1, 2)
        self.time += 1
        info = {"secondary_reinforcers": [action], "action_mask": np.int8([1, 1, self.time % 2 == 0])}
        return self.time % 2, 0.0, False, self.time == 10, info


@pytest.mark.parametrize("step1", ["auto", "natural"])
def test_plays_no_masked_action(step1):
    trial = SRPG(MaskedEnv(), seed=0, step1=step1, exploration_steps=1000, practice_steps=100).ask([2.0])
    assert 1.0 < trial.frequencies[0] <= 2
    assert make_sampler(MaskedEnv(), 0).sample(trial.policy, 5).frequencies.max() <= 1.5
    assert all(trial.predict(1, action_masks=np.int8([1, 1, 0]))[0] != 2 for _ in range(20))


def test_baseline_keeps_its_action_masks():
    settings = {"exploration_steps": 1000, "practice_steps": 100}
    masked_policy = SRPG(MaskedEnv(), seed=0, **settings).ask([2.0]).policy
    baseline = SRPG(MaskedEnv(), seed=0, initial_policy=masked_policy, **settings).ask().policy
    assert baseline.action_probs[1, 2] > 0
    assert make_sampler(MaskedEnv(), 0).sample(baseline, 20).frequencies.max() <= 1.5


def test_grid_policy_plays_no_masked_action():
    env = gym.wrappers.TransformObservation(MaskedEnv(), lambda state: np.float32([state]), gym.spaces.Box(0, 1, (1,)))
    trial = SRPG(env, seed=0).ask([2.0])
    assert 1.0 < make_sampler(env, 0).sample(trial.policy, 5).frequencies.mean() <= 1.5
