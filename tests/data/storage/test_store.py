import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dasknewton.data import as_source, draw, open_store, stream, write_store


@pytest.fixture(scope="module")
def source():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2100)).astype(np.float32)
    X[64:128] = 0
    return as_source(X, rng.choice(["a", "b"], 150), rng.random(150), task="classification")


@pytest.mark.parametrize("is_remote", [False, True])
def test_rows_round_trip_and_zarr_reads_them(source, tmp_path, is_remote):
    path = f"memory://{tmp_path.name}/s.zarr" if is_remote else tmp_path / "s.zarr"
    stored, group = write_store(source, path), zarr.open_group(path, mode="r")
    assert stored.schema == source.schema
    for name, actual, expected in zip(("features", "labels", "weights"), stored.gather(), source.gather()):
        assert_array_equal(actual, expected)
        assert_array_equal(group[name][:], expected)
    assert len(pickle.dumps(stored.blocks[0])) < 1000


def test_store_can_be_replaced_by_a_subset_of_itself(source, tmp_path):
    subset = draw(write_store(source, tmp_path / "s"), 30, 0)[0]
    expected = subset.gather().x
    assert_array_equal(write_store(subset, tmp_path / "s").gather().x, expected)


def test_damaged_or_missing_chunk_is_an_error(source, tmp_path):
    stored, chunk = write_store(source, tmp_path / "s"), tmp_path / "s" / "features" / "c.1.0"
    content = chunk.read_bytes()
    for damaged in (content[:-9], b"\1" + content[1:], b""):
        chunk.write_bytes(damaged)
        with pytest.raises(OSError, match=r"features/c\.1\.0 is truncated or modified"):
            stored.read(1)
    chunk.unlink()
    for read_store in (stored.gather, lambda: open_store(tmp_path / "s")):
        with pytest.raises(OSError, match=r"features/c\.1\.0 is missing"):
            read_store()
    shutil.rmtree(tmp_path / "s")
    with pytest.raises(FileNotFoundError, match="not visible from"):
        stored.read(0)


def test_open_store_detects_replacement_by_other_rows(tmp_path):
    X, y = np.eye(4), np.array([0, 1, 1, 0])
    stored = write_store(as_source(X, y, task="classification"), tmp_path / "rows.zarr")
    write_store(as_source(X, y, task="classification"), tmp_path / "rows.zarr")
    assert_array_equal(stored.gather().y, y)
    write_store(as_source(X, 1 - y, task="classification"), tmp_path / "rows.zarr")
    with pytest.raises(OSError, match=r"rows\.zarr was overwritten"):
        stored.gather()


def test_store_is_read_from_signed_url(source, tmp_path, file_server):
    write_store(source, tmp_path / "s")
    paths = filter(Path.is_file, tmp_path.rglob("*"))
    file_server.files = {f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in paths}
    stored = open_store(f"{file_server.url}/s?signature=secret")
    assert_array_equal(stored.gather().x, source.gather().x)
    assert "secret" not in stored.name + repr(stored.blocks)


def test_format_version_1_opens(tmp_path):
    """Written by Zarr alone from the documented layout. Never change this test to suit a new format."""
    arrays = {"features": np.float32([[0.5, 1], [np.nan, -2], [2, 0]]), "labels": np.int32([1, 0, 1])}
    columns = [
        {"name": "size", "kind": "numeric", "categories": [], "date_format": None},
        {"name": "city", "kind": "categorical", "categories": ["Lima", "Oslo"], "date_format": None},
    ]
    schema = {
        **{"n_features": 2, "columns": columns, "named": True, "sparse": False, "header": ["size", "city", "y"]},
        **{"task": "classification", "classes": {"dtype": "|O", "values": ["no", "yes"]}, "labels": ["y"]},
        **{"n_targets": 1, "flat_target": True, "weight": None, "missing_values": [], "options": {"label": "y"}},
    }
    attributes = {
        **{"format": "dasknewton-store", "version": 1, "name": "t.csv", "origin": None, "schema": schema},
        **{"counts": [[1, 2]], "class_weights": [1, 2], "offsets": [0], "rare": {"1": ["Rome"]}},
        "arrays": {name: {"dtype": a.dtype.str, "shape": a.shape, "chunk_length": 3} for name, a in arrays.items()},
    }
    group = zarr.create_group(tmp_path / "s", attributes=attributes)
    for name, data in arrays.items():
        keys = {"name": "default", "separator": "."}
        group.create_array(
            name, data=data, chunks=data.shape, compressors=[zarr.codecs.Crc32cCodec()], chunk_key_encoding=keys
        )
    source = open_store(tmp_path / "s")
    assert_array_equal(source.gather().x, arrays["features"])
    (batch,) = stream(tmp_path / "s", source.schema, keep=["city", "y"])
    assert batch.kept.to_pydict() == {"city": ["Oslo", "Rome", "Lima"], "y": ["yes", "no", "yes"]}
