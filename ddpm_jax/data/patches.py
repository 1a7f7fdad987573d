"""The geometry of random crops. Each row of a cropped data set is one cell of a source's grid."""

import math
from dataclasses import dataclass, replace

import numpy as np

MAX_PATCH_COUNT = 2**20
"""Bounds the memory of the row index. Beyond it, the cells are larger than a patch."""


@dataclass(frozen=True)
class PatchGrid:
    """Divides the possible offsets of a patch in each source into equal cells.

    A source has as many cells as it holds disjoint patches. So an epoch covers each source once, in
    proportion to its area, and the offset of a random row's patch is uniform.
    """

    patch_size: np.ndarray
    """Shape `[axes]`."""
    stride: int
    """Every offset is a multiple of it, so that a low-resolution condition stays aligned."""
    offset_counts: np.ndarray
    """The number of possible offsets, of shape `[sources, axes]`."""
    cell_counts: np.ndarray
    """Shape `[sources, axes]`."""
    sources: np.ndarray
    """The source of each row, of shape `[rows]`."""
    cells: np.ndarray
    """The coordinates of each row's cell, of shape `[rows, axes]`."""

    @classmethod
    def from_sizes(cls, sizes: np.ndarray, patch_size: np.ndarray, stride: int) -> "PatchGrid":
        """Returns the grid of sources whose spatial `sizes` have shape `[sources, axes]`."""
        excess = (sizes // patch_size).prod(1).sum() / MAX_PATCH_COUNT
        cell_size = patch_size * math.ceil(excess ** (1 / len(patch_size)))
        cell_counts = np.maximum(sizes // cell_size, 1)
        cells = [np.indices(counts, np.int32).reshape(len(counts), -1).T for counts in cell_counts]
        sources = np.repeat(np.arange(len(sizes), dtype=np.int32), cell_counts.prod(1))
        offset_counts = (sizes - patch_size) // stride + 1
        return cls(patch_size, stride, offset_counts, cell_counts, sources, np.concatenate(cells))

    def subset(self, rows: np.ndarray) -> "PatchGrid":
        return replace(self, sources=self.sources[rows], cells=self.cells[rows])

    def get_offsets(self, rows: np.ndarray, variates: np.ndarray | float | None) -> np.ndarray:
        """Returns the patches' offsets `[n, axes]`, at the fractions `variates` of their cells.

        With None, it returns fixed patches that are disjoint and evenly spaced from edge to edge.
        """
        sources, cells = self.sources[rows], self.cells[rows]
        cell_counts, offset_counts = self.cell_counts[sources], self.offset_counts[sources]
        if variates is None:
            last = offset_counts - 1
            indices = np.where(
                cell_counts > 1, cells * last // np.maximum(cell_counts - 1, 1), last // 2
            )
        else:
            indices = ((cells + variates) / cell_counts * offset_counts).astype(int)
        return np.asarray(self.stride * np.minimum(indices, offset_counts - 1))

    def find_overlapping_rows(self, fixed_rows: np.ndarray) -> np.ndarray:
        """Returns the rows whose random patches may overlap the fixed patches of `fixed_rows`."""
        overlapping = [np.empty(0, int)]
        for source in np.unique(self.sources[fixed_rows]):
            rows = np.flatnonzero(self.sources == source)
            start, stop = self.get_offsets(rows, 0.0), self.get_offsets(rows, 1.0) + self.patch_size
            for offset in self.get_offsets(fixed_rows[self.sources[fixed_rows] == source], None):
                overlapping += [rows[((start < offset + self.patch_size) & (offset < stop)).all(1)]]
        return np.unique(np.concatenate(overlapping))
