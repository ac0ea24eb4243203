"""The keyword arguments of `policy_factory` as vectors, and the settings that are sampled among them."""

import numpy as np

from rlenvs._support.types import Array
from rlenvs.agents.srpg.policy_solvers.constants import PARAMETERS


class ParameterSpace:
    """A box of real and integer parameters. A *setting* is a vector of them, and its *features* lie in [-1, 1]."""

    def __init__(self, bounds: dict[str, tuple[float, float]]) -> None:
        self.names = list(bounds)
        self.size = len(bounds)
        self._is_integer = np.array([isinstance(low, int) and isinstance(high, int) for low, high in bounds.values()])
        self._low, self._high = np.array(list(bounds.values()), float).T
        min_widths = np.where(self._is_integer, 2 / PARAMETERS.max_integer_step, 1e-300)
        self._widths = np.maximum(self._high - self._low + self._is_integer, min_widths)
        self._max_features = self.encode_settings(self._high)

    def convert_to_keywords(self, setting: Array) -> dict[str, float]:
        """Return the keyword arguments of `setting` [parameter], with each integer as an int."""
        values = zip(self.names, setting.tolist(), self._is_integer, strict=True)
        return {name: int(value) if is_integer else value for name, value, is_integer in values}

    def convert_to_setting(self, keywords: dict[str, float]) -> Array:
        """Invert `convert_to_keywords`."""
        return np.array([keywords[name] for name in self.names], float) + 0.0

    def encode_settings(self, settings: Array) -> Array:
        """Return the features [..., parameter], in which each integer has an interval of equal width."""
        return (2 * settings - self._low - self._high) / self._widths

    def decode_features(self, features: Array) -> Array:
        """Return the nearest valid settings [..., parameter]."""
        settings = (features * self._widths + self._low + self._high) / 2
        return np.where(self._is_integer, settings.round(), settings).clip(self._low, self._high) + 0.0

    def shift_features(self, features: Array) -> Array:
        """Return [row, 1 + 2 · parameter, parameter]: `features`, and then each parameter shifted up and down."""
        shifts = PARAMETERS.shift * np.vstack([np.zeros(self.size), np.eye(self.size), -np.eye(self.size)])
        return (features[:, None] + shifts).clip(-self._max_features, self._max_features)

    def sample_design(self, rng: np.random.Generator, n_settings: int, baseline: Array | None) -> Array:
        """Return a Latin hypercube. With a `baseline`, every second setting is moved part of the way toward that."""
        features = rng.permuted(np.tile(np.linspace(-1, 1, n_settings), (self.size, 1)), axis=1).T
        if baseline is not None:
            centre = self.encode_settings(baseline)
            features[1::2] = centre + rng.random((n_settings // 2, 1)) * (features[1::2] - centre)
        return self.decode_features(features)

    def sample_perturbations(self, rng: np.random.Generator, n_settings: int, centres: Array) -> Array:
        """Return settings that each differ from one of `centres` in a random subset of the parameters."""
        shape = n_settings, self.size
        is_perturbed = rng.random(shape) < rng.random((n_settings, 1))
        is_perturbed[np.arange(n_settings), rng.integers(self.size, size=n_settings)] = True
        std = 2 * PARAMETERS.perturbation_std * 10 ** -rng.random((n_settings, 1))
        std = np.maximum(std, 2 * self._is_integer / self._widths)
        features = self.encode_settings(centres)[rng.integers(len(centres), size=n_settings)]
        return self.decode_features(features + is_perturbed * std * rng.normal(size=shape))
