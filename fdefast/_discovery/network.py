"""A small network that reconstructs a smooth function from scattered, noisy samples."""

import itertools

import numpy as np
import torch
from torch import Tensor

from .._learning.arguments import Array
from .._learning.noise import noise_profile
from .._learning.progress import Tick

ACTIVATIONS = ("tanh", "gaussian")
_STEPS, _PATIENCE, _MOST_SAMPLES = 160, 40, 6000


class Network:
    """Two hidden layers. A Gaussian unit's mean and width are its bias and its weights' length."""

    def __init__(self, inputs: int, width: int, activation: str, seed: int) -> None:
        self._random, self._is_tanh = np.random.default_rng(seed), activation == "tanh"
        self._shapes = [(a + 1, b) for a, b in itertools.pairwise([inputs, width, width, 1])]
        drawn = [self._random.standard_normal(shape) / shape[0] ** 0.5 for shape in self._shapes]
        self._weights = torch.from_numpy(np.concatenate([each.ravel() for each in drawn]))

    def __call__(self, features: Tensor) -> Tensor:
        return self._layers(self._weights, features)[-1][:, 0]

    def fit(self, features: Tensor, values: Array, tick: Tick) -> None:
        """Levenberg-Marquardt, with the weight decay that has the most evidence (MacKay, 1992).

        On larger records a fifth is held out, and the weights that do best on it are kept.
        """
        order = self._random.permutation(len(values))[:_MOST_SAMPLES]
        held = len(order) // 5 if len(order) >= 200 else 0
        x, y = features[order], torch.from_numpy(values[order])
        weights, scale = self._weights, torch.ones_like(y)
        eye, decay, damping = torch.eye(len(weights), dtype=y.dtype), 1e-3, 1.0

        def residual(at: Tensor) -> Tensor:
            return (self._layers(at, x)[-1][:, 0] - y) * scale

        best, best_step = np.inf, 0
        for step in range(_STEPS):
            tick()
            if step == _STEPS // 4:
                miss = residual(weights).numpy()
                scale = torch.from_numpy(
                    1 / np.maximum(noise_profile(miss, y.numpy() + miss), 0.05)
                )
                best = np.inf
            r, jacobian = residual(weights)[held:], self._jacobian(weights, x[held:])
            jacobian *= scale[held:, None]
            gram, slope = jacobian.T @ jacobian, jacobian.T @ r
            if step >= 20 and step % 5 == 0:
                spectrum = torch.linalg.eigvalsh(gram).clamp(min=0)
                used = float((spectrum / (spectrum + decay)).sum())
                decay = max(
                    used * float(r @ r / (weights @ weights)) / max(len(r) - used, 1), 1e-10
                )
            cost = r @ r + decay * weights @ weights
            for _ in range(12):
                system = gram + (decay + damping) * eye
                trial = weights - torch.linalg.solve(system, slope + decay * weights)
                if residual(trial)[held:].square().sum() + decay * trial @ trial < cost:
                    weights, damping = trial, damping / 3
                    break
                damping = max(4 * damping, 1e-12)
            loss = float(residual(weights)[:held].square().sum()) if held else -step
            if loss < best:
                best, best_step, self._weights = loss, step, weights
            elif step > max(best_step, _STEPS // 4) + _PATIENCE:
                break

    def _matrices(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([rows * columns for rows, columns in self._shapes])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _activate(self, z: Tensor) -> Tensor:
        return torch.tanh(z) if self._is_tanh else torch.exp(-0.5 * z * z)

    def _layers(self, weights: Tensor, features: Tensor) -> list[Tensor]:
        """Each layer's values before its activation. A matrix's last row is the bias."""
        sums: list[Tensor] = []
        for matrix in self._matrices(weights):
            incoming = self._activate(sums[-1]) if sums else features
            sums.append(incoming @ matrix[:-1] + matrix[-1])
        return sums

    def _jacobian(self, weights: Tensor, features: Tensor) -> Tensor:
        with torch.enable_grad():
            sums = self._layers(weights.detach().requires_grad_(), features)
            effects = torch.autograd.grad(sums[-1].sum(), sums)
        incoming = [features, *(self._activate(z.detach()) for z in sums[:-1])]
        padded = [torch.nn.functional.pad(values, (0, 1), value=1.0) for values in incoming]
        pairs = zip(padded, effects, strict=True)
        return torch.cat([(a[:, :, None] * b[:, None]).flatten(1) for a, b in pairs], 1)
