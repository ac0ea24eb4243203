"""Plants that are run by a hand-written controller, each with an inaccurate simulator (`real=False`)."""

import abc
import math
from typing import ClassVar

import gymnasium as gym
import numpy as np

from rlenvs._support.types import Array, Info, SpaceElement, StepResult
from rlenvs.agents.srpg.settings import Constraints
from rlenvs.conventions import STIMULI
from rlenvs.policies.function import ActionFunction


class ControlledPlant(gym.Env, abc.ABC):
    """An env together with its controller, the controller's present parameters, and the utility of an episode."""

    HORIZON: ClassVar[int]
    REWARD_STD: ClassVar[float]
    BOUNDS: ClassVar[dict[str, tuple[float, float]]]
    INITIAL_PARAMETERS: ClassVar[dict[str, float]]
    CONSTRAINTS: ClassVar[Constraints]
    HAS_STATE: ClassVar[bool] = False
    """Whether the controller keeps state within an episode, which an `initial_policy` function cannot reset."""
    reinforcer_names: tuple[str, ...]

    def __init__(self, real: bool = False) -> None:
        self.real = real
        self.time = 0

    @staticmethod
    @abc.abstractmethod
    def make_controller(**parameters: float) -> ActionFunction: ...

    @staticmethod
    @abc.abstractmethod
    def compute_utility(frequencies: Array) -> float: ...

    @abc.abstractmethod
    def _observe(self) -> SpaceElement: ...

    def _finish_step(self, *stimuli: float) -> StepResult:
        self.time += 1
        return self._observe(), 0.0, False, self.time >= self.HORIZON, {STIMULI: stimuli}


class Battery(ControlledPlant):
    """Four days of hourly price arbitrage. The real cell is less efficient, and heats up faster."""

    HORIZON = 96
    REWARD_STD = 1.0
    BOUNDS: ClassVar = {"buy_below": (0.5, 1.0), "sell_above": (1.0, 1.5), "rate": (0.1, 1.0), "reserve": (0, 4)}
    INITIAL_PARAMETERS: ClassVar = {"buy_below": 0.6, "sell_above": 1.05, "rate": 0.3, "reserve": 3}
    CONSTRAINTS: ClassVar = {"overheated": (None, 0.03)}
    reinforcer_names = ("revenue", "throughput", "low_charge", "overheated")
    observation_space = gym.spaces.Dict(price=gym.spaces.Box(0, 3, ()), charge=gym.spaces.Box(0, 1, ()))
    action_space = gym.spaces.Box(-1, 1, ())

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._charge = 0.5
        self._heat = 0.0
        noise = self.np_random.normal(0, 0.14 if self.real else 0.1, self.HORIZON + 1)
        self._prices = (1 + 0.35 * np.sin(np.arange(self.HORIZON + 1) * math.pi / 12) + noise).clip(0, 3).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return {"price": self._prices[self.time], "charge": self._charge}

    def step(self, action: SpaceElement) -> StepResult:
        flow = min(max(0.25 * float(action), -self._charge), 1 - self._charge)
        self._charge += flow
        self._heat = 0.7 * self._heat + 16 * flow**2 * (1.0 if self.real else 0.4)
        efficiency = 0.9 if self.real else 0.97
        revenue = -self._prices[self.time] * flow * (1 / efficiency if flow > 0 else efficiency)
        return self._finish_step(revenue, abs(flow), self._charge < 0.1, self._heat > 1.3)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        buy_below, sell_above, rate, reserve = map(parameters.__getitem__, Battery.BOUNDS)

        def act(observation: SpaceElement) -> float:
            if observation["price"] > sell_above:
                return -min(rate, 4 * max(observation["charge"] - 0.11 * reserve, 0))
            return rate if observation["price"] < buy_below else 0.0

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        revenue, throughput, low_charge, _ = frequencies
        return 2000 * revenue - 1200 * throughput**2 - 15 * low_charge


class Clinic(ControlledPlant):
    """Ten days of ten hours, with a base staff and a reaction to the queue for each hour. Real demand is 20% higher."""

    HORIZON = 100
    REWARD_STD = 2.0
    BOUNDS: ClassVar = {f"base_{hour}": (0, 6) for hour in range(10)} | {
        f"gain_{hour}": (0.0, 1.0) for hour in range(10)
    }
    INITIAL_PARAMETERS: ClassVar = {name: 4 if name.startswith("base") else 0.1 for name in BOUNDS}
    CONSTRAINTS: ClassVar = {"turned_away": (None, 0.05)}
    ARRIVAL_RATES = 0.8, 2.4, 3.2, 2.6, 1.2, 0.8, 1.8, 2.6, 1.4, 0.4
    reinforcer_names = ("staff", "queue", "turned_away")
    observation_space = gym.spaces.MultiDiscrete([10, 11])
    action_space = gym.spaces.Discrete(7)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._queue = 0
        self._arrivals = self.np_random.poisson(np.tile(self.ARRIVAL_RATES, 10) * (1.2 if self.real else 1)).tolist()
        is_served = self.np_random.random((self.HORIZON, 6)) < (0.75 if self.real else 0.8)
        self._served = np.pad(is_served.cumsum(1), ((0, 0), (1, 0))).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return np.array([self.time % 10, self._queue])

    def step(self, action: SpaceElement) -> StepResult:
        queue = max(self._queue + self._arrivals[self.time] - self._served[self.time][action], 0)
        self._queue = min(queue, 10)
        return self._finish_step(action, self._queue, queue - self._queue)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        hours = [(parameters[f"base_{hour}"], parameters[f"gain_{hour}"]) for hour in range(10)]

        def act(observation: SpaceElement) -> int:
            hour, queue = observation.tolist()
            return min(round(hours[hour][0] + hours[hour][1] * queue), 6)

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        staff, queue, turned_away = frequencies
        return 200 - 30 * staff - 4 * queue**2 - 100 * turned_away


class Oven(ControlledPlant):
    """A PI controller holds an oven's temperature. The real sensor reads high and lags, and the heater is weaker."""

    HORIZON = 120
    HAS_STATE = True
    REWARD_STD = 1.0
    BOUNDS: ClassVar = {"setpoint": (165.0, 200.0), "proportional": (0.005, 0.1), "integral": (0.0, 0.02)}
    INITIAL_PARAMETERS: ClassVar = {"setpoint": 178.0, "proportional": 0.015, "integral": 0.001}
    CONSTRAINTS: ClassVar = {"scorched": (None, 0.04)}
    reinforcer_names = ("undercooked", "power", "switching", "scorched")
    observation_space = gym.spaces.Box(0, 400, ())
    action_space = gym.spaces.Box(0, 1, ())

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._temperature = self._reading = 178.0
        self._power = 0.5
        self._load = 0.0
        self._noise = self.np_random.normal(size=(self.HORIZON + 1, 2)).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return self._reading + 3 * self.real + 0.7 * self._noise[self.time][0]

    def step(self, action: SpaceElement) -> StepResult:
        change = abs(action - self._power)
        self._power = float(action)
        self._load = 0.85 * self._load + 0.8 * self._noise[self.time][1]
        self._temperature += (15 if self.real else 17) * self._power - 0.05 * (self._temperature - 20) + self._load
        self._reading += (0.6 if self.real else 1) * (self._temperature - self._reading)
        return self._finish_step(max(180 - self._temperature, 0), self._power, change, self._temperature > 191)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        setpoint, proportional, integral = map(parameters.__getitem__, Oven.BOUNDS)
        offset = 0.5

        def act(observation: SpaceElement) -> float:
            nonlocal offset
            offset = min(max(offset + integral * (setpoint - observation), 0), 1)
            return min(max(offset + proportional * (setpoint - observation), 0), 1)

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        undercooked, power, switching, _ = frequencies
        return 150 - 8 * undercooked - 100 * power - 60 * switching


class ServerPool(ControlledPlant):
    """An autoscaler starts and stops servers. Real servers are slower and start later, and requests come in bursts."""

    HORIZON = 120
    HAS_STATE = True
    REWARD_STD = 2.0
    BOUNDS: ClassVar = {
        "start_at": (1, 20),
        "stop_at": (0, 8),
        "max_starts": (1, 3),
        "minimum": (1, 8),
        "cooldown": (0, 12),
    }
    INITIAL_PARAMETERS: ClassVar = {"start_at": 4, "stop_at": 0, "max_starts": 3, "minimum": 7, "cooldown": 10}
    CONSTRAINTS: ClassVar = {"overloaded": (None, 0.05)}
    reinforcer_names = ("servers", "queue", "starts", "overloaded")
    observation_space = gym.spaces.MultiDiscrete([41, 13])
    action_space = gym.spaces.Discrete(5)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._queue = 0
        self._counts = [5] * (3 if self.real else 1)
        rates = 9 + 5 * np.sin(np.arange(self.HORIZON) * math.pi / 30)
        is_burst = self.np_random.random(self.HORIZON) < 0.04 * self.real
        self._arrivals = self.np_random.poisson(rates + 8 * is_burst).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return np.array([self._queue, self._counts[-1]])

    def step(self, action: SpaceElement) -> StepResult:
        """Action 0 stops a server, and action k starts k - 1."""
        n_servers = min(max(self._counts[-1] + action - 1, 1), 12)
        n_starts = max(n_servers - self._counts[-1], 0)
        self._counts = [*self._counts[1:], n_servers]
        capacity = round(min(self._counts) * (1.8 if self.real else 2))
        self._queue = min(max(self._queue + self._arrivals[self.time] - capacity, 0), 40)
        return self._finish_step(n_servers, self._queue, n_starts, self._queue > 24)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        start_at, stop_at, max_starts, minimum, cooldown = map(parameters.__getitem__, ServerPool.BOUNDS)
        idle_steps = 0

        def act(observation: SpaceElement) -> int:
            nonlocal idle_steps
            queue, n_servers = observation.tolist()
            idle_steps = idle_steps + 1 if queue <= stop_at else 0
            if queue >= start_at or n_servers < minimum:
                return 1 + int(min(max(queue // start_at, 1), max_starts))
            if idle_steps > cooldown and n_servers > minimum:
                idle_steps = 0
                return 0
            return 1

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        servers, queue, starts, _ = frequencies
        return 200 - 15 * servers - 2 * queue - 30 * starts


TUNING_PLANTS: dict[str, type[ControlledPlant]] = {
    "oven": Oven,
    "servers": ServerPool,
    "battery": Battery,
    "clinic": Clinic,
}
