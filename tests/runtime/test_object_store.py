"""Stores, checkpoints and models at S3 URLs, against a server on loopback."""

import socket

import dask
import fsspec
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

from dasknewton import NewtonClassifier, data, load

X = np.random.default_rng(0).normal(size=(2000, 2))
Y = np.hypot(*X.T) > 1


def create_classifier(*callbacks, **parameters):
    return NewtonClassifier((16,), max_iter=32, random_state=0, callbacks=callbacks, **parameters)


def test_cluster_trains_resumes_and_saves_on_s3(s3_client, cluster):
    data.write_store(data.as_source(X, Y, task="classification"), "s3://bucket/rows.zarr")
    iterations, options = [], fsspec.config.conf["s3"]
    with Client(cluster) as client, dask.config.set({"dasknewton.snapshot-seconds": 0}):
        client.run(lambda: fsspec.config.conf.update(s3=options))
        failing = create_classifier(lambda event: 1 / (event.iteration - 8), checkpoint="s3://bucket/c")
        with pytest.raises(ZeroDivisionError):
            failing.fit("s3://bucket/rows.zarr")
        resumed = create_classifier(lambda event: iterations.append(event.iteration), checkpoint="s3://bucket/c")
        resumed.fit("s3://bucket/rows.zarr").save("s3://bucket/model.zarr")
    assert iterations[0] == 8
    assert s3_client.list_objects_v2(Bucket="bucket", Prefix="c/")["KeyCount"] == 0
    assert_array_equal(load("s3://bucket/model.zarr").predict_proba(X), create_classifier().fit(X, Y).predict_proba(X))


def test_fit_continues_during_checkpoint_outage(s3_client, monkeypatch, capsys):
    options = fsspec.config.conf["s3"]
    with socket.socket() as closed_port, dask.config.set({"dasknewton.snapshot-seconds": 0}):
        closed_port.bind(("127.0.0.1", 0))
        outage_options = options | {"endpoint_url": f"http://127.0.0.1:{closed_port.getsockname()[1]}"}
        schedule = iter([outage_options])

        def switch_endpoint(event):
            monkeypatch.setitem(fsspec.config.conf, "s3", next(schedule, options))

        classifier = create_classifier(switch_endpoint, checkpoint="s3://bucket/c").fit(X, Y)
    assert "checkpoint" in capsys.readouterr().err
    assert_array_equal(classifier.predict_proba(X), create_classifier().fit(X, Y).predict_proba(X))
