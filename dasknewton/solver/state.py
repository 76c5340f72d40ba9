"""The training state, and the protocols through which any direction solver pairs with any step rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dasknewton.graphs import passes
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.ops import Array, Ops, Tiled, Vector
from dasknewton.graphs.sampling import BatchSpec, Tiling
from dasknewton.kernels.kronecker import Preconditioner
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver.loader import DataLoader

type Record = dict[str, Any]  # an entry of `history_`


class KroneckerState(NamedTuple):
    """For each weight matrix, arrays whose blocks are None until the first update."""

    input_factors: Vector  # A of each input group
    output_factors: Vector  # Γ of each output group
    inverses: Vector  # for each partition


class TrainingState[R](NamedTuple):
    weights: Vector  # θ
    l2_penalty: Array  # 1 / C
    rule_state: R
    curvature: KroneckerState | None  # None for a solver without a preconditioner
    cg_step_count: Array = 0  # of the last solve


@dataclass(frozen=True)
class Damping:
    shift: float  # λ, for the solvers that use G^S or its blocks
    relative: float  # added to each Kronecker factor, in units of its mean eigenvalue
    ema_decay: float  # the weight of the old factors in their moving average


@dataclass(frozen=True)
class Baseline:
    """The loss of the best constant model: the unit in which step sizes and noise are measured.

    `loss` and the rules of a step refer to the normalised loss (ξ - minimum) / scale.
    """

    loss: float  # infinite where it is unknown, as for targets that are not scaled
    is_regression: bool
    minimum: float = 0.0
    scale: float = 1.0
    dispersion: float = 1.0  # the row count divided by the effective row count under the weights

    def normalize_loss(self, loss: Any) -> Any:
        return (loss - self.minimum) / self.scale


@dataclass(frozen=True)
class Schedule:
    """The sizes of a fit. They depend on the data and the settings, never on the cores or the clock."""

    step_count: int
    batch: Tiling
    sample: Tiling
    buffer_count: int  # shuffle buffers in a window; at most the tile count of a batch
    round_length: int = 1  # iterations in one graph
    refresh_interval: int = 1  # iterations between updates of the Kronecker factors
    is_small_step: bool = False  # A step is too small to divide among threads.


class PartitionSizes(NamedTuple):
    """What a solver needs to estimate its cost for one partition."""

    input_count: int  # with the bias
    output_count: int
    is_sparse: bool
    is_first_layer: bool
    network_output_count: int
    product_flops: int  # multiplications of one row's product with the block
    neuron_count: int  # dense values of one row on both sides
    replica_count: int  # workers that hold the block
    remote_probability: float  # that another partition is on another worker
    is_fused: bool
    replicates_update: bool


class SolverCost(NamedTuple):
    """Memory and traffic count values, not bytes. Flops and traffic are for one iteration, or for one CG step."""

    memory: float = 0
    flops: int = 0
    traffic: float = 0
    cg_flops: int = 0
    cg_traffic: float = 0


class DirectionSolver(Protocol):
    @property
    def is_iterative(self) -> bool:
        """Whether `solve_direction` is a host loop that needs an `Executor` and a forward cache."""

    @property
    def spreads_partitions(self) -> bool:
        """Whether each partition's solve is worth its own worker, even in a fused network."""

    def get_preconditioner(self) -> Preconditioner | None: ...

    def solve_direction(
        self, ops: Any, state: TrainingState[Any], right_hand_side: Vector, forward_cache: Tiled, damping: Array
    ) -> tuple[Vector, Array]:
        """Return an approximation of (G^S + λI)⁻¹ `right_hand_side`, and the number of CG steps."""

    def estimate_cost(self, sizes: PartitionSizes, schedule: Schedule) -> SolverCost: ...


@dataclass(frozen=True)
class TrainingContext:
    """What stays constant while a step rule trains on one runtime."""

    executor: Executor
    loader: DataLoader
    solver: DirectionSolver
    schedule: Schedule
    C: float | None
    baseline: Baseline


class Restart(NamedTuple):
    """The last time that the optimiser's state was initialised: at the start of the fit, or by a rollback."""

    iteration: int = 0
    rollback_count: int = 0


class StepRule[R](Protocol):
    def plan_schedule(self, grid: Grid, row_count: int, max_iter: int | None, max_epochs: float | None) -> Schedule: ...

    def init_state(self, context: TrainingContext, weights: Vector) -> TrainingState[R]: ...

    def run_iterations(
        self, context: TrainingContext, state: TrainingState[R], iterations: range, restart: Restart
    ) -> tuple[TrainingState[R], Callable[[], list[Record]]]:
        """Submit `iterations`. Return the new state, and a function that waits for them and returns their records."""

    def get_stop_reason(self, state: TrainingState[R]) -> str | None: ...


@compile_function
def run_forward_pass(ops: Ops, weights: Vector, rows: BatchSpec) -> Tiled:
    return ops.map_tiles("forward", passes.run_forward_pass, ops.load_tiles(rows), weights)
