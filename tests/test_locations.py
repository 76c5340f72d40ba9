import os
import traceback

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dasknewton import NewtonClassifier, load, locations
from dasknewton.data import as_source, write_store

X = np.random.default_rng(0).normal(size=(60, 3))
Y = X[:, 0] > 0


@pytest.fixture(scope="module")
def classifier():
    return NewtonClassifier((4,), max_iter=2, random_state=0).fit(X, Y)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:secret@host:8080/a.csv?signature=secret#x", "https://host:8080/a.csv"),
        ("https://secret@host/a.csv", "https://host/a.csv"),
        ("sftp://user:se@cret@host/a", "sftp://host/a"),
        ("s3://key:se/cret@bucket/a", "s3://bucket/a"),
        ("abfs://container@account/a?sig=secret", "abfs://container@account/a"),
        ("simplecache::https://user:secret@host/a", "simplecache::https://host/a"),
        ("403, url='http://host/a?token=secret' failed", "403, url='http://host/a' failed"),
        ("http://host:80/a@2x.csv", "http://host:80/a@2x.csv"),
        ("s3://bucket/why?/a#1", "s3://bucket/why?/a#1"),
        ("user:name@dir/a?b=1", "user:name@dir/a?b=1"),
    ],
)
def test_redact_credentials(text, expected):
    assert locations.redact_credentials(text) == expected


@pytest.mark.parametrize("directory", ["run#2", "why?", "team::ml", "run[1]", "r*"])
@pytest.mark.parametrize("filesystem", ["local", "s3"])
def test_special_characters_are_literal(classifier, request, tmp_path, filesystem, directory):
    root = str(tmp_path)
    if filesystem == "s3":
        request.getfixturevalue("s3_client")
        root = "s3://bucket"
    classifier.save(f"{root}/run1/model.zarr")
    for _ in range(2):
        classifier.save(f"{root}/{directory}/model.zarr")
    assert_array_equal(load(f"{root}/{directory}/model.zarr").predict_proba(X), classifier.predict_proba(X))
    source = write_store(as_source(X, Y, task="classification"), f"{root}/{directory}/rows.zarr")
    assert_array_equal(source.gather().x, X)
    assert locations.list_directory(f"{root}/{directory}") == ["model.zarr", "rows.zarr"]
    locations.remove_tree(f"{root}/{directory}")
    assert locations.list_directory(root) == ["run1"]
    assert_array_equal(load(f"{root}/run1/model.zarr").predict_proba(X), classifier.predict_proba(X))


def test_outputs_ignore_default_zarr_format(classifier, tmp_path):
    with zarr.config.set({"default_zarr_format": 2}):
        classifier.save(tmp_path / "model.zarr")
        source = write_store(as_source(X, Y, task="classification"), tmp_path / "rows.zarr")
    assert_array_equal(load(tmp_path / "model.zarr").predict_proba(X), classifier.predict_proba(X))
    assert_array_equal(source.gather().x, X)


def test_saved_model_omits_checkpoint_password(tmp_path):
    checkpoint = f"memory://user:secret@{tmp_path.name}/checkpoints"
    NewtonClassifier((4,), max_iter=2, checkpoint=checkpoint).fit(X, Y).save(tmp_path / "model.zarr")
    assert b"secret" not in (tmp_path / "model.zarr" / "zarr.json").read_bytes()
    assert load(tmp_path / "model.zarr").checkpoint == f"memory://{tmp_path.name}/checkpoints"


def test_model_is_loaded_over_http(classifier, tmp_path, file_server):
    classifier.save(tmp_path / "model.zarr")
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    file_server.files = {f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in paths}
    assert_array_equal(load(f"{file_server.url}/model.zarr").predict_proba(X), classifier.predict_proba(X))


def test_remote_error_omits_credentials(file_server):
    url = file_server.url.replace("//", "//user:" + os.urandom(4).hex() + "@") + "/a.csv?signature=" + "s" * 9
    with pytest.raises(PermissionError, match=f"{file_server.url}/a.csv: HTTP status 403") as caught:
        locations.read_bytes(url)
    text = "".join(traceback.format_exception(caught.value))
    assert "user:" not in text and "s" * 9 not in text


def test_join_location_keeps_http_query_last():
    assert locations.join_location("https://host/s.zarr/?a=b/c", "zarr.json") == "https://host/s.zarr/zarr.json?a=b/c"
