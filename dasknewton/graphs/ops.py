"""The operations that every pass and step is written in.

`Ops` runs them at once, on arrays that are one block each. `graphs.blockwise.BlockwiseOps` builds a blockwise layer
of dask arrays for each, with a tree for every sum. Index strings name block axes: i for the input groups of a weight
matrix, o for its output groups, and r, always last, for tiles of rows. A block may be any object.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dasknewton.graphs.grid import Network
from dasknewton.graphs.placement import Granularity
from dasknewton.graphs.sampling import BatchSpec, take_tile
from dasknewton.kernels import sums

type Array = Any  # a dask array while a graph is built, and its only block under `Ops`
type Vector = Sequence[Array]  # an array for each weight matrix, chunked like it
type Tiled = Any  # a pytree of arrays with a row axis; under `Ops`, a list with the pytree of each tile
type Operand = tuple[Array, str]  # an array and its index string
type Kernel = Callable[..., Any]


class Ops:
    def __init__(self, network: Network) -> None:
        self.network, self.grid = network, network.grid

    def get_group_slices(self, layer_index: int) -> Array:
        """Return the neurons of each group of a layer, as slices."""
        return slice(0, self.grid.widths[layer_index])

    def apply_kernel(self, name: str, kernel: Kernel, out: str, *operands: Operand, m: int | None = None) -> Array:
        """Call `kernel` on matching blocks, and sum over the indices that `out` lacks.

        `m` assigns the work to the partitions of that weight matrix.
        """
        return kernel(*[array for array, _ in operands])

    def collect_blocks(self, name: str, kernel: Kernel, out: str, *operands: Operand, m: int | None = None) -> Array:
        """Like `apply_kernel`, but pass `kernel` a list of the blocks along each index that `out` lacks."""
        return kernel(*[array if set(index) <= set(out) else [array] for array, index in operands])

    def map_groups(self, name: str, kernel: Kernel | None, out: str, *operands: Operand, m: int) -> Array:
        """Like `apply_kernel`, for a result of a pass that is kept by group of the first operand. None is identity."""
        return self.apply_kernel(name, kernel, out, *operands, m=m) if kernel else operands[0][0]

    def unpack_tuples(self, array: Array, length: int) -> Sequence[Array]:
        """Turn an array of tuples into a tuple of arrays."""
        return array

    def apply_scalar(self, name: str, kernel: Kernel, *scalars: Array) -> Array:
        return kernel(*scalars)

    def map_partitions(self, name: str, kernel: Kernel, *vectors: Vector, scalars: Sequence[Array] = ()) -> list[Array]:
        """Call `kernel` on each partition's blocks of `vectors`, followed by `scalars`."""
        return [kernel(*blocks, *scalars) for blocks in zip(*vectors)]

    def sum_partitions(self, name: str, kernel: Kernel, *vectors: Vector) -> Array:
        """Return the sum of `kernel` over the partitions of `vectors`."""
        return sums.reduce_pairwise(map(kernel, *vectors))

    def load_tiles(self, batch: BatchSpec) -> Tiled:
        return [take_tile(self.grid.widths[-1], batch.cursor, *arguments) for arguments in batch.list_tile_arguments()]

    def map_tiles(self, name: str, run_pass: Kernel, rows: Tiled, *vectors: Vector) -> Tiled:
        """Return `run_pass(ops, rows, *vectors)`, whose results all have a row axis."""
        return [run_pass(self, tile, *vectors) for tile in rows]

    def sum_tiles(self, name: str, run_pass: Kernel, rows: Tiled, *vectors: Vector) -> Any:
        """Return `run_pass(ops, rows, *vectors)`, whose results are all sums over rows."""
        return sums.reduce_pairwise(run_pass(self, tile, *vectors) for tile in rows)

    def collect_tiles(self, name: str, kernel: Kernel, rows: Tiled, *scalars: Array) -> Array:
        """Call `kernel` on the list of the tiles of one array, followed by `scalars`."""
        return kernel(rows, *scalars)

    def fuse_tasks(self, name: str, granularity: Granularity) -> AbstractContextManager[None]:
        """Return a context whose operations are fused into the tasks that the placement chooses for `granularity`."""
        return nullcontext()

    def publish_weights(self, weights: Vector) -> Vector:
        """Return `weights` in the form in which other workers should fetch them."""
        return weights
