"""Hyperparameter searches. Each maximizes a fitness function over pairs of C and gamma."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..utils.checks import check_int_range, check_range

# Maps (P, 2) pairs of C and gamma to (P,) values.
type FitnessFunction = Callable[[Tensor], Tensor]

# The paper's ranges.
C_RANGE = (0.01, 35000.0)
GAMMA_RANGE = (0.0001, 32.0)

# The standard constriction coefficients, with which a swarm converges without velocity clamping.
_INERTIA = 0.7298
_ACCELERATION = 1.49618


class SearchResult(NamedTuple):
    parameters: Tensor  # (P, 2) pairs of C and gamma, sorted by descending fitness
    fitness: Tensor  # (P,)


class Search(Protocol):
    @property
    def size(self) -> int:
        """The number of pairs in a `SearchResult`."""

    def __call__(
        self,
        compute_fitness: FitnessFunction,
        generator: torch.Generator,
        initial_parameters: Tensor | None,
        iteration_fraction: float,
    ) -> SearchResult:
        """Maximize `compute_fitness`. A non-iterative search ignores the last two arguments.

        Args:
            generator: the source of random numbers. The search runs on its device.
            initial_parameters: (size, 2) pairs of an earlier result to resume from, or None.
            iteration_fraction: the fraction of the search's iterations to run.
        """


def _sort_by_fitness(parameters: Tensor, fitness: Tensor) -> SearchResult:
    fitness, order = fitness.sort(descending=True, stable=True)
    return SearchResult(parameters[order], fitness)


@dataclass(frozen=True, kw_only=True)
class _LogScaleSearch:
    c_range: Sequence[float] = C_RANGE
    gamma_range: Sequence[float] = GAMMA_RANGE

    def __post_init__(self) -> None:
        for name, bounds in ("c_range", self.c_range), ("gamma_range", self.gamma_range):
            if len(bounds) != 2:
                raise ValueError(f"{name} must be (min, max), got {bounds}")
            check_range(f"{name}[0]", bounds[0], 0, above=True)
            check_range(f"{name}[1]", bounds[1], bounds[0])

    def _get_log_bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        bounds = torch.tensor([list(self.c_range), list(self.gamma_range)], device=device).log()
        return bounds[:, 0], bounds[:, 1]


@dataclass(frozen=True, kw_only=True)
class ParticleSwarm(_LogScaleSearch):
    """Particle swarm optimization of log C and log gamma.

    Args:
        c_range, gamma_range: the (min, max) of each hyperparameter.
        particles: the swarm size.
        steps: the number of iterations. The search evaluates `particles * (steps + 1)` pairs.
    """

    particles: int = 12
    steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int_range("particles", self.particles, 2, 1000)
        check_int_range("steps", self.steps, 0, 1000)

    @property
    def size(self) -> int:
        return self.particles

    def __call__(
        self,
        compute_fitness: FitnessFunction,
        generator: torch.Generator,
        initial_parameters: Tensor | None,
        iteration_fraction: float,
    ) -> SearchResult:
        def sample_uniform() -> Tensor:
            return torch.rand(self.particles, 2, generator=generator, device=generator.device)

        low, high = self._get_log_bounds(generator.device)
        if initial_parameters is None:
            # Latin hypercube sampling, so that a small swarm still spans both ranges.
            strata = sample_uniform().argsort(dim=0)
            position = low.lerp(high, (strata + sample_uniform()) / self.particles)
        else:
            position = initial_parameters.log()
        velocity = (sample_uniform() - 0.5) * (high - low) / 4
        personal_best, best_fitness = position, compute_fitness(position.exp())
        for _ in range(round(self.steps * iteration_fraction)):
            global_best = personal_best[best_fitness.argmax(keepdim=True, dim=0)]
            cognitive_term = sample_uniform() * (personal_best - position)
            social_term = sample_uniform() * (global_best - position)
            acceleration = _ACCELERATION * (cognitive_term + social_term)
            next_position = (position + _INERTIA * velocity + acceleration).clamp(low, high)
            position, velocity = next_position, next_position - position
            fitness = compute_fitness(position.exp())
            personal_best = torch.where((fitness > best_fitness)[:, None], position, personal_best)
            best_fitness = best_fitness.maximum(fitness)
        return _sort_by_fitness(personal_best.exp(), best_fitness)


@dataclass(frozen=True, kw_only=True)
class GridSearch(_LogScaleSearch):
    """Exhaustive search on a log-spaced grid.

    Args:
        c_range, gamma_range: the (min, max) of each hyperparameter.
        points: the number of values of each hyperparameter.
    """

    points: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int_range("points", self.points, 2, 100)

    @property
    def size(self) -> int:
        return self.points**2

    def __call__(
        self,
        compute_fitness: FitnessFunction,
        generator: torch.Generator,
        initial_parameters: Tensor | None,
        iteration_fraction: float,
    ) -> SearchResult:
        low, high = self._get_log_bounds(generator.device)
        axis = torch.linspace(0, 1, self.points, device=generator.device)
        grid = low.lerp(high, torch.cartesian_prod(axis, axis)).exp()
        return _sort_by_fitness(grid, compute_fitness(grid))


@dataclass(frozen=True)
class FixedParameters:
    """Evaluates only the given `C` and `gamma`."""

    C: float = 1.0
    gamma: float = 1.0
    size = 1

    def __post_init__(self) -> None:
        check_range("C", self.C, 0, above=True)
        check_range("gamma", self.gamma, 0, above=True)

    def __call__(
        self,
        compute_fitness: FitnessFunction,
        generator: torch.Generator,
        initial_parameters: Tensor | None,
        iteration_fraction: float,
    ) -> SearchResult:
        pair = torch.tensor([[self.C, self.gamma]], dtype=torch.float64, device=generator.device)
        return SearchResult(pair, compute_fitness(pair))
