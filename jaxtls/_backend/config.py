"""The sizes, limits and kernel choices of each platform.

A configuration changes how the work is partitioned and compiled, and not the mathematics. Each one
gives correct results on every platform.
"""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxtls._backend.fuse import fuse, fuse_pullback
from jaxtls._core.integers import ceil_divide, round_up
from jaxtls._core.validation import MAX_COLUMNS

_CORE_COUNT = os.process_cpu_count() or 1
# LLVM does not vectorize a loop over a shorter batch axis.
_MIN_VECTORIZED_TILE_SIZE = 64
# Up to this length, a subsample and its factorization would cost more than the rows themselves.
_MAX_FOLDED_ROWS = 64
# With more columns, each fused Newton step would add about 5 seconds of compilation.
_MAX_MULTISTEP_COLUMNS = 7


@dataclass(frozen=True, repr=False)
class KernelConfig:
    """The thresholds that select kernels, tile sizes and chunk sizes."""

    name: str
    # Every launch has a high fixed cost, and data-dependent control flow waits for the host.
    is_accelerator: bool

    # Memory for one tile.
    matrix_bytes: int  # one (m, m, batch) array
    row_bytes: int  # its rows, if they are copied or should stay in a core's cache
    pass_bytes: int  # the rows that one kernel reads

    # Kernels, by the number of columns `m`.
    max_fused_row_columns: int  # a pass over the rows makes no copy of them
    max_fused_columns: int  # dense functions are scalarized
    max_fully_fused_columns: int  # every dense function fits in one kernel
    fully_fused_tile_sizes: tuple[int, int]  # the minimum and maximum tile size in that case
    max_jacobi_columns: int  # the Jacobi SVD is faster than the library's
    max_library_svd_columns: int  # the library's SVD processes a batch in one call

    # Host arrays.
    chunk_bytes: int  # the input of one call
    thread_count: int  # the threads that submit chunks
    max_single_fit_values: int = 1 << 16  # a compiled program is faster for a larger record
    max_single_fit_columns: int = 13  # or for a wider one
    progress_delay_seconds: float = 2

    # The batched routines of cuSOLVER overflow their workspace near two million matrices.
    max_tile_size: int = 1 << 20

    # Factoring a shared design once repays its compilation if it saves this many products.
    min_shared_design_products: int = 1 << 20

    # Without a subsample, there is one more pass over the rows and one kernel less to compile.
    uses_subsample: bool = True
    # A fallback solves `1 / fallback_group_count` of a tile at a time.
    fallback_group_count: int = 64
    max_wtls_steps: int = 50  # from one starting point. Most fits take 3 or 4.
    max_robust_iterations: int = 60  # most fits take 2 or 3

    # If set, the program has no data-dependent control flow: it makes one pass over the rows and
    # this many Newton steps, and sets `needs_fallback` where they do not suffice.
    fixed_step_count: int | None = None
    # Multiplies the number of fixed-point steps that precede each Newton step.
    fixed_point_ratio: float = 1
    # A summary is computed by adding one row at a time to a QR factor, instead of by two passes.
    folds_rows: bool = False
    # The only derivative is one reverse pass, so kernels may define their own transposes.
    is_reverse_only: bool = False

    def __repr__(self) -> str:
        return f"KernelConfig({self.name!r})"

    def make_fixed_step_config(self, row_count: int, column_count: int) -> KernelConfig:
        """Return the configuration of an accelerator's fast path for records of this shape.

        Three Newton steps suffice down to a signal-to-noise ratio of about 1, and one step down to
        about 4, or 2 with more fixed-point steps. Unfused steps would add much memory traffic.
        """
        is_fused = self.can_fuse(column_count)
        is_multistep = is_fused and column_count <= _MAX_MULTISTEP_COLUMNS
        return dataclasses.replace(
            self,
            fixed_step_count=3 if is_multistep else 1,
            fixed_point_ratio=1.5 if is_fused and not is_multistep else 1,
            folds_rows=self.can_fold_rows(column_count, row_count),
        )

    def make_fallback_config(self) -> KernelConfig:
        """Return the configuration for the fits that fail the fast path. It compiles faster."""
        return dataclasses.replace(self, max_fused_columns=0, uses_subsample=False)

    def can_fuse(self, column_count: int, differentiable: bool = False) -> bool:
        """Return whether dense functions of `column_count` columns are scalarized."""
        return column_count <= self.max_fused_columns and not differentiable

    def can_fold_rows(self, column_count: int, row_count: int = 1) -> bool:
        """Return whether `row_count` rows are best summarized by adding one at a time."""
        return self.is_accelerator and self.can_fuse(column_count) and row_count <= _MAX_FOLDED_ROWS

    def compile_dense[T](
        self, function: Callable[..., T], column_count: int, differentiable: bool = False
    ) -> Callable[..., T]:
        """Compile a `function` of small matrices, which must meet the conditions of `fuse`."""
        if not self.can_fuse(column_count):
            return jax.jit(function)
        if not differentiable:
            return fuse(function, split=self.is_accelerator)
        if self.is_reverse_only and self.fixed_step_count:
            return fuse_pullback(function, split=self.is_accelerator)
        return jax.jit(function)

    def uses_jacobi_svd(self, column_count: int, is_fallback: bool) -> bool:
        """Return whether to use the Jacobi SVD. A fallback prefers the smaller library call."""
        if column_count > self.max_library_svd_columns:
            return True
        return column_count <= self.max_jacobi_columns and not is_fallback

    def get_subsample_size(self, row_count: int, column_count: int) -> int:
        """Return the number of rows from which the preconditioner is computed.

        Gaussian data then needs a second pass in about 1 fit of 1e5 on a CPU. On an accelerator,
        where one such fit starts the fallback for a whole tile, it is about 1 of 1e8.
        """
        if self.is_accelerator:
            # The sampling error of a correlation falls with the width.
            margin = 14 if column_count < 32 else 6
            size = min(round_up(2 * column_count + margin, 8), 3 * row_count // 4)
            return size if size >= 2 * column_count + 6 else row_count
        size = 8 * ceil_divide(3 * column_count + 20, 16)
        return size if row_count >= 2 * size else row_count

    def _count_fits_in_matrix_bytes(self, bytes_per_fit: int) -> int:
        minimum = min(max(self.pass_bytes // bytes_per_fit, 1), _MIN_VECTORIZED_TILE_SIZE)
        return min(max(self.matrix_bytes // bytes_per_fit, minimum), self.max_tile_size)

    def get_dense_tile_size(self, column_count: int, itemsize: int) -> int:
        """Return the tile size for work on `(m, m, batch)` matrices."""
        if column_count <= self.max_fully_fused_columns:
            return self.fully_fused_tile_sizes[0]
        return self._count_fits_in_matrix_bytes(column_count**2 * itemsize)

    def get_record_tile_size(
        self,
        row_count: int,
        column_count: int,
        itemsize: int,
        copies_rows: bool,
        fit_count: int = 0,
    ) -> int:
        """Return the tile size for whole records, of which there are `fit_count` if it is known."""
        record_bytes = row_count * column_count * itemsize
        limit = self.get_dense_tile_size(column_count, itemsize)
        if copies_rows and (self.is_accelerator or column_count <= self.max_fused_row_columns):
            return max(min(limit, self.row_bytes // record_bytes), 1)
        if column_count > self.max_fused_row_columns:
            return max(min(limit, self.pass_bytes // 2 // record_bytes), 1)
        if column_count <= self.max_fully_fused_columns:
            limit = min(max(self.row_bytes // record_bytes, limit), self.fully_fused_tile_sizes[1])
        if fit_count * row_count > 4096 and not self.is_accelerator:
            # Without a loop over tiles, XLA would store what the passes have in common.
            limit = min(limit, ceil_divide(fit_count, 2))
        return min(limit, max(self.pass_bytes // record_bytes, _MIN_VECTORIZED_TILE_SIZE))

    def get_scan_tile_size(self, column_count: int, itemsize: int) -> int:
        """Return how many blocks of rows to scan together, if the kernels are not fused."""
        return self._count_fits_in_matrix_bytes(column_count * (column_count + 5) * itemsize)

    def round_tile_size(self, tile_size: int) -> int:
        """Round `tile_size` up to whole SIMD vectors, if that adds little.

        A fused kernel that XLA divides unevenly among CPU cores is not vectorized.
        """
        if self.is_accelerator:
            return tile_size
        return round_up(tile_size, 16 if tile_size > 256 else 4 if tile_size > 16 else 1)

    def divide_batch(self, count: int, max_tile_size: int) -> int:
        """Return the size, at most `count`, of equal tiles of about `max_tile_size` or less."""
        tile_count = ceil_divide(count, max(max_tile_size, 1))
        if tile_count == 1 and count > 1024 and count % 4 and not self.is_accelerator:
            tile_count = 2
        return min(self.round_tile_size(ceil_divide(count, tile_count)), count)

    def get_window_tile_size(self, column_count: int, itemsize: int) -> int:
        """Return how many windows to merge and solve together."""
        if not self.can_fuse(column_count):
            return self.get_dense_tile_size(column_count, itemsize)
        if self.is_accelerator:
            # The limit keeps the indices of the gathered rows within int32.
            return min(self.pass_bytes // (column_count**2 * itemsize), 1 << 25)
        return self.row_bytes // 2 // (column_count * (column_count + 5) * itemsize)

    def get_channel_tile_size(self, row_count: int, column_count: int, itemsize: int) -> int:
        """Return the tile size for the channels of a shared design."""
        return max(2 * self.row_bytes // ((row_count + 8 * column_count) * itemsize), 16)

    def get_refit_group_size(self, tile_size: int, column_count: int) -> int:
        """Return how many channels to refit together, if their gaps differ from the design's."""
        group_size = min(max(self.matrix_bytes // (48 * column_count**2), 1), tile_size)
        return self.get_fallback_group_size(group_size) if self.is_accelerator else group_size

    def get_fallback_group_size(self, tile_size: int) -> int:
        """Return how many fits of a tile a fallback solves together."""
        return ceil_divide(tile_size, self.fallback_group_count)

    def get_active_set_size(self, tile_size: int) -> int:
        """Return how many unconverged fits of a tile take an iteration together."""
        return min(max(tile_size // 4, _MIN_VECTORIZED_TILE_SIZE), tile_size)

    def get_newton_active_set_size(self, tile_size: int) -> int:
        """Return the same for the last fits of Newton's method, or 0 to step the whole tile."""
        if self.is_accelerator or tile_size < _MIN_VECTORIZED_TILE_SIZE:
            return 0
        return max(tile_size // 256 * 16, 16)


# A tile's dense work stays in a core's cache or, if it is fused, is large enough for several cores.
CPU = KernelConfig(
    name="cpu",
    is_accelerator=False,
    matrix_bytes=128 << 10,
    row_bytes=2 << 20,
    pass_bytes=16 << 20,
    max_fused_row_columns=17,
    max_fused_columns=10,
    max_fully_fused_columns=6,
    fully_fused_tile_sizes=(4096, 8192),
    max_jacobi_columns=24,
    max_library_svd_columns=MAX_COLUMNS,
    chunk_bytes=8 << 20,
    thread_count=min(_CORE_COUNT, 16),
)
# Tiles multiply the launches, so a tile is as large as memory allows.
GPU = KernelConfig(
    name="gpu",
    is_accelerator=True,
    matrix_bytes=512 << 20,
    row_bytes=512 << 20,
    pass_bytes=4 << 30,
    max_fused_row_columns=10,
    max_fused_columns=10,
    max_fully_fused_columns=0,
    fully_fused_tile_sizes=(0, 0),
    max_jacobi_columns=32,
    max_library_svd_columns=32,
    chunk_bytes=128 << 20,
    thread_count=min(_CORE_COUNT, 4),
    fallback_group_count=8,
)


def get_default_device() -> Any:
    """Return the device that receives host arrays, following `jax.default_device`."""
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def get_default_config() -> KernelConfig:
    """Return the configuration of the platform of `get_default_device`."""
    return CPU if get_default_device().platform == "cpu" else GPU
