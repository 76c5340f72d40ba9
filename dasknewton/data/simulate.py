"""Simulated collisions in the column layout of UCI HIGGS, at any size.

A toy Monte Carlo. Signal is the cascade H0 -> W H+ -> W W h, background is a pair of top quarks, and both end as a
lepton, a neutrino, two light jets and two b jets. Scores on it are not comparable with scores on the UCI data.
Energies are in GeV. A row depends on the seed and on its index alone, so any process can generate any block.
"""

import gzip
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dask
import numpy as np

from dasknewton import outputs
from dasknewton.data.schema import Schema
from dasknewton.data.source import Rows, Source, compute_block_length

N_FEATURES = 28
BLOCK_ROWS = compute_block_length(N_FEATURES)
SIGNAL_FRACTION = 0.53
HEAVY_HIGGS, CHARGED_HIGGS, LIGHT_HIGGS, TOP, W, BOTTOM = 425.0, 325.0, 125.0, 173.0, 80.4, 4.7
TAG_RATES = (0.75, 0.75, 0.1, 0.1, 0.05)  # two b jets, two light jets, one radiated jet
JET_PT_UNITS = (110, 75, 55, 40)
PHI_UNIT = 1.8


@dataclass(frozen=True)
class _Momentum:
    """Four-momenta of one particle in every event: `p` has the rows E, px, py, pz."""

    p: np.ndarray

    @classmethod
    def from_beam_coordinates(
        cls, pt: np.ndarray, rapidity: np.ndarray, phi: np.ndarray, mass: np.ndarray | float
    ) -> _Momentum:
        transverse = np.sqrt(pt * pt + mass * mass)
        energy, pz = transverse * np.cosh(rapidity), transverse * np.sinh(rapidity)
        return cls(np.array([energy, pt * np.cos(phi), pt * np.sin(phi), pz]))

    def __add__(self, other: _Momentum) -> _Momentum:
        return _Momentum(self.p + other.p)

    def select(self, condition: np.ndarray, other: _Momentum) -> _Momentum:
        return _Momentum(np.where(condition, self.p, other.p))

    def compute_mass(self) -> np.ndarray:
        squares = self.p * self.p
        return np.sqrt(np.maximum(squares[0] - squares[1:].sum(axis=0), 0))

    def compute_observables(self, pt_unit: float) -> list[np.ndarray]:
        """Transverse momentum, pseudorapidity and azimuth, in the file's units."""
        _, px, py, pz = self.p
        pt = np.maximum(np.sqrt(px * px + py * py), 1e-9)
        return [pt / pt_unit, np.arcsinh(pz / pt), np.arctan2(py, px) / PHI_UNIT]


class _EventGenerator:
    """The random steps of one block of events."""

    def __init__(self, seed: int, block: int) -> None:
        self.rng = np.random.default_rng([seed, block])
        self.signal = self.sample_uniform() < SIGNAL_FRACTION

    def sample_uniform(self, *shape: int) -> np.ndarray:
        return self.rng.random((*shape, BLOCK_ROWS), dtype=np.float32)

    def sample_normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal((*shape, BLOCK_ROWS), dtype=np.float32)

    def sample_gamma(self, shape: float, scale: float) -> np.ndarray:
        return scale * self.rng.standard_gamma(shape, BLOCK_ROWS, dtype=np.float32)

    def sample_azimuth(self) -> np.ndarray:
        return np.pi * (2 * self.sample_uniform() - 1)

    def simulate_decay(
        self, parent: _Momentum, mass: np.ndarray | float, first: np.ndarray | float, second: np.ndarray | float
    ) -> tuple[_Momentum, _Momentum]:
        """Decay isotropically into two bodies of the given masses, and boost them out of the parent's frame."""
        energy = (mass * mass + first * first - second * second) / (2 * mass)
        size = np.maximum(energy * energy - first * first, np.float32(0)) ** 0.5
        cos, phi = 2 * self.sample_uniform() - 1, self.sample_azimuth()
        sin = np.sqrt(1 - cos * cos)
        at_rest = size * np.array([sin * np.cos(phi), sin * np.sin(phi), cos])
        boosted = (parent.p[0] * energy + (at_rest * parent.p[1:]).sum(axis=0)) / mass
        child = np.vstack([boosted, at_rest + parent.p[1:] * ((energy + boosted) / (parent.p[0] + mass))])
        return _Momentum(child), _Momentum(parent.p - child)

    def select_by_class(self, signal: np.ndarray | float, background: np.ndarray | float) -> np.ndarray:
        return np.where(self.signal, signal, background).astype(np.float32)

    def simulate_hard_process(self) -> tuple[_Momentum, _Momentum, _Momentum, _Momentum]:
        """Two W bosons and two b quarks, by way of the Higgs cascade or of two top quarks."""
        mass = self.select_by_class(HEAVY_HIGGS, 2 * TOP + 1 + self.sample_gamma(1.4, 85))
        system = _Momentum.from_beam_coordinates(
            self.sample_gamma(1.5, 30), 0.7 * self.sample_normal(), self.sample_azimuth(), mass
        )
        heavy_mass = self.select_by_class(CHARGED_HIGGS, TOP)
        heavy, other = self.simulate_decay(system, mass, heavy_mass, self.select_by_class(W, TOP))
        w, rest = self.simulate_decay(heavy, heavy_mass, W, self.select_by_class(LIGHT_HIGGS, BOTTOM))
        # What is left to decay is the light Higgs boson (to b b) or the second top quark (to W b).
        last = rest.select(self.signal, other)
        first, b = self.simulate_decay(
            last, self.select_by_class(LIGHT_HIGGS, TOP), self.select_by_class(BOTTOM, W), BOTTOM
        )
        return w, other.select(self.signal, first), first.select(self.signal, rest), b

    def simulate_leading_jets(self, partons: list[_Momentum]) -> tuple[np.ndarray, np.ndarray]:
        """The four jets with the highest measured transverse momentum, (4, 4, rows), and their b tags, (4, rows)."""
        radiated = _Momentum.from_beam_coordinates(
            self.sample_gamma(1.3, 28), 1.4 * self.sample_normal(), self.sample_azimuth(), 0.0
        )
        jets = np.array([parton.p for parton in (*partons, radiated)]) * np.exp(0.16 * self.sample_normal(5, 1))
        tags = self.sample_uniform(5) < np.array(TAG_RATES)[:, None]
        hardest = np.argsort(-(jets[:, 1] ** 2 + jets[:, 2] ** 2), axis=0)[:4]
        return np.take_along_axis(jets, hardest[:, None], axis=0), np.take_along_axis(tags, hardest, axis=0)


def _simulate_block(seed: int, index: int, n_rows: int) -> Rows:
    """Block `index` of a sample of `n_rows`."""
    events = _EventGenerator(seed, index)
    w_one, w_two, *bottoms = events.simulate_hard_process()
    leptonic = events.sample_uniform() < 0.5
    lepton, neutrino = events.simulate_decay(w_one.select(leptonic, w_two), W, 0.0, 0.0)
    jets, tags = events.simulate_leading_jets(
        [*bottoms, *events.simulate_decay(w_two.select(leptonic, w_one), W, 0.0, 0.0)]
    )
    missing_x, missing_y = neutrino.p[1:3] + 18 * events.sample_normal(2)
    missing, missing_phi = np.sqrt(missing_x**2 + missing_y**2), np.arctan2(missing_y, missing_x)

    columns = [*lepton.compute_observables(55), missing / 60, missing_phi / PHI_UNIT]
    for jet, tag, unit in zip(jets, tags, JET_PT_UNITS):
        columns += [*_Momentum(jet).compute_observables(unit), np.float32(2) * tag]

    # Tagged jets stand in for the b quarks, and the neutrino is given the lepton's pseudorapidity.
    tagged_first = np.argsort(~tags, axis=0, kind="stable")
    b1, b2, j1, j2 = map(_Momentum, np.take_along_axis(jets, tagged_first[:, None], axis=0))
    jj, bb, lv = j1 + j2, b1 + b2, lepton + _Momentum.from_beam_coordinates(missing, columns[1], missing_phi, 0.0)
    masses = [(jj, 90), (jj + b1, 200), (lv, 70), (lv + b2, 170), (bb, 150), (jj + bb, 330), (lv + jj + bb, 500)]
    columns += [system.compute_mass() / unit for system, unit in masses]

    rows = slice(n_rows - index * BLOCK_ROWS)
    return Rows(np.stack(columns, axis=1, dtype=np.float32)[rows], events.signal[rows].astype(np.int32))


def _get_block_indices(n_rows: int) -> range:
    if n_rows < 1:
        raise ValueError(f"n_rows must be >= 1, got {n_rows}")
    return range(-(-n_rows // BLOCK_ROWS))


def collisions(n_rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Simulate `n_rows` collisions: float32 features (n_rows, 28) and labels, 1 for signal and 0 for background."""
    indices = _get_block_indices(n_rows)
    x, y = np.empty((n_rows, N_FEATURES), np.float32), np.empty(n_rows, np.int32)
    for index in indices:
        rows = slice(index * BLOCK_ROWS, (index + 1) * BLOCK_ROWS)
        block = _simulate_block(seed, index, n_rows)
        x[rows], y[rows] = block.x, np.asarray(block.y)
    return x, y


def collision_source(n_rows: int, seed: int = 0) -> Source:
    """The same rows as `collisions`, each block simulated when it is read. Pass it to `fit` or `write_store`."""
    indices = _get_block_indices(n_rows)
    counts = [np.bincount(_EventGenerator(seed, i).signal[: n_rows - i * BLOCK_ROWS], minlength=2) for i in indices]
    blocks = tuple(partial(_simulate_block, seed, index, n_rows) for index in indices)
    schema = Schema(N_FEATURES, classes=np.arange(2, dtype=np.int32))
    return Source(schema, "simulated collisions", blocks, np.array(counts))


def _format_scientific(table: np.ndarray) -> bytes:
    """Comma-separated lines laid out as by "%.18e", several times faster. float32 values read back exactly."""
    values = table.ravel()
    size = np.abs(values).astype(np.float64)
    exponent = np.floor(np.log10(np.where(size > 0, size, 1))).astype(np.int64)
    scaled = size * (10.0 ** -np.arange(-46, 40))[exponent + 46] * 1e10
    high = np.floor(scaled)
    low, high = ((scaled - high) * 1e8).astype(np.uint32), high.astype(np.int64)
    digits = (np.indices((10,) * 4).reshape(4, -1).T + ord("0")).astype(np.uint8, order="C").view(np.uint32).ravel()

    text = np.empty((len(values), 28), np.uint8)  # two unused bytes, then -d.dddddddddddddddddde+dd,
    words = text.view(np.uint32)
    top, middle = np.divmod(high, 10**8)
    words[:, 1] = digits[top]
    text[:, 2], text[:, 3], text[:, 5] = ord("-"), text[:, 5], ord(".")
    words[:, 2], words[:, 3] = (digits[part] for part in np.divmod(middle, 10**4))
    words[:, 4], words[:, 5] = (digits[part] for part in np.divmod(low, 10**4))
    words[:, 6] = digits[np.abs(exponent)]
    text[:, 24], text[:, 25] = ord("e"), np.where(exponent < 0, ord("-"), ord("+"))
    text[:, 4] = text[:, 0] = text[:, 1] = 0
    text[values >= 0, 2] = 0
    ends = np.full((*table.shape, 1), ord(","), np.uint8)
    ends[:, -1] = ord("\n")
    return np.hstack([text, ends.reshape(-1, 1)]).tobytes().replace(b"\0", b"")


def _compress_lines(seed: int, index: int, n_rows: int, label: int | None) -> bytes:
    x, y, _ = _simulate_block(seed, index, n_rows)
    table = np.insert(x, 0, np.asarray(y), axis=1)
    return gzip.compress(_format_scientific(table if label is None else table[y == label]), compresslevel=1, mtime=0)


def write_csv(path: str | Path, n_rows: int, seed: int = 0, *, sort_by_label: bool = False) -> None:
    """Write the rows of `collisions(n_rows, seed)` as UCI writes HIGGS.csv.gz: no header, label first, 19 digits."""
    labels = (0, 1) if sort_by_label else (None,)
    lines = dask.delayed(_compress_lines)
    parts = [lines(seed, index, n_rows, label) for label in labels for index in _get_block_indices(n_rows)]
    with outputs.write_atomically(path, "file") as temporary_path, open(temporary_path, "wb") as file:
        for start in range(0, len(parts), 16):
            file.writelines(dask.compute(*parts[start : start + 16], scheduler="threads"))
