"""Two plants that are kept out of SRPG's tuning, so that their results are held out."""

import math
from typing import ClassVar

import gymnasium as gym
import numpy as np

from rlenvs._support.types import Array, Info, SpaceElement, StepResult
from rlenvs.benchmarks.studies.controlled_plants import ControlledPlant
from rlenvs.policies.function import ActionFunction


class Greenhouse(ControlledPlant):
    """Five days of hourly irrigation. Real soil dries faster, its sensor reads low, and water takes time to soak in."""

    HORIZON = 120
    REWARD_STD = 1.5
    BOUNDS: ClassVar = {"setpoint": (0.3, 0.8), "gain": (0.5, 8.0), "sun_gain": (0.0, 1.0), "tariff_cut": (0.0, 0.3)}
    INITIAL_PARAMETERS: ClassVar = {"setpoint": 0.62, "gain": 4.0, "sun_gain": 0.2, "tariff_cut": 0.0}
    CONSTRAINTS: ClassVar = {"wilting": (None, 0.03)}
    reinforcer_names = ("water_cost", "stress", "runoff", "wilting")
    observation_space = gym.spaces.Box(-1, 1, (5,))
    """The moisture reading, the sun, whether the tariff is high, and the sine and cosine of the hour."""
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._moisture = 0.55
        self._inflow = 0.0
        angles = np.arange(self.HORIZON + 1) * math.pi / 12
        clearness = self.np_random.uniform(0.5, 1, 6).repeat(24)[: self.HORIZON + 1]
        sun = (-np.cos(angles)).clip(0) * clearness
        self._weather = np.column_stack([sun, np.cos(angles - 0.5) < -0.2, np.sin(angles), np.cos(angles)]).tolist()
        self._errors = self.np_random.normal(-0.05 * self.real, 0.015, self.HORIZON + 1).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return np.array([self._moisture + self._errors[self.time], *self._weather[self.time]], np.float32)

    def step(self, action: SpaceElement) -> StepResult:
        water = min(max(float(action[0]), 0), 1)
        sun, is_expensive = self._weather[self.time][:2]
        self._inflow += (0.5 if self.real else 1) * (water - self._inflow)
        runoff = 0.3 * max(self._moisture - 0.55, 0)
        evaporation = (0.085 if self.real else 0.07) * (0.1 + sun)
        self._moisture = min(max(self._moisture + 0.09 * self._inflow - evaporation - runoff, 0), 0.9)
        stress = max(0.5 - self._moisture, 0)
        return self._finish_step(water * (1 + is_expensive), stress, runoff, self._moisture < 0.35)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        setpoint, gain, sun_gain, tariff_cut = map(parameters.__getitem__, Greenhouse.BOUNDS)

        def act(observation: SpaceElement) -> Array:
            moisture, sun, is_expensive = observation[:3].tolist()
            water = gain * (setpoint - tariff_cut * is_expensive - moisture) + sun_gain * sun
            return np.array([min(max(water, 0), 1)], np.float32)

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        water_cost, stress, runoff, _ = frequencies
        return 150 - 100 * water_cost - 400 * stress - 4000 * stress**2 - 300 * runoff


class Junction(ControlledPlant):
    """A traffic light serves a main road and a side road. The real side road is busier, and switching takes longer."""

    HORIZON = 200
    REWARD_STD = 2.0
    CAPACITY = 9
    BOUNDS: ClassVar = {"side_wait": (1, 9), "main_clear": (0, 8), "main_wait": (1, 9), "side_clear": (0, 8)}
    INITIAL_PARAMETERS: ClassVar = {"side_wait": 2, "main_clear": 4, "main_wait": 3, "side_clear": 1}
    CONSTRAINTS: ClassVar = {"side_blocked": (None, 0.05)}
    reinforcer_names = ("main_queue", "side_queue", "switches", "side_blocked")
    observation_space = gym.spaces.MultiDiscrete([CAPACITY + 1, CAPACITY + 1, 2])
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceElement, Info]:
        super().reset(seed=seed)
        self.time = 0
        self._queues = [0, 0]
        self._green_road = 0
        self._is_clearing = False
        probabilities = 0.4, 0.25 if self.real else 0.2, 0.4 * self.real
        self._events = (self.np_random.random((self.HORIZON, 3)) < probabilities).tolist()
        return self._observe(), {}

    def _observe(self) -> SpaceElement:
        return np.array([*self._queues, self._green_road])

    def step(self, action: SpaceElement) -> StepResult:
        """The action is the road to serve. A switch loses this step, and in reality sometimes the next too."""
        *arrivals, is_slow_switch = self._events[self.time]
        is_switch = action != self._green_road
        self._green_road = int(action)
        if not (is_switch or self._is_clearing):
            self._queues[action] = max(self._queues[action] - 1, 0)
        self._is_clearing = is_switch and is_slow_switch
        self._queues = [min(queue + new, self.CAPACITY) for queue, new in zip(self._queues, arrivals, strict=True)]
        return self._finish_step(*self._queues, is_switch, self._queues[1] >= 7)

    @staticmethod
    def make_controller(**parameters: float) -> ActionFunction:
        side_wait, main_clear, main_wait, side_clear = map(parameters.__getitem__, Junction.BOUNDS)

        def act(observation: SpaceElement) -> int:
            main_queue, side_queue, green_road = observation.tolist()
            if green_road == 0:
                return int(side_queue >= side_wait and main_queue <= main_clear)
            return int(not (main_queue >= main_wait and side_queue <= side_clear))

        return act

    @staticmethod
    def compute_utility(frequencies: Array) -> float:
        main_queue, side_queue, switches, _ = frequencies
        return 100 - 10 * main_queue - 5 * side_queue - 60 * switches


HELD_OUT_PLANTS: dict[str, type[ControlledPlant]] = {"greenhouse": Greenhouse, "junction": Junction}
