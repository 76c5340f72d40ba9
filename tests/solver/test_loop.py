import os
import signal
import tracemalloc

import dask
import pytest
from problems import create_classifier, make_rings


def test_budgets_and_callbacks_set_stop_reason():
    X, y = make_rings(512)
    assert create_classifier((32, 32), max_iter=7).fit(X, y).n_iter_ == 7
    by_epochs = create_classifier((32, 32), max_epochs=3).fit(X, y)
    assert by_epochs.history_[-1]["rows"] == 3 * 512
    assert by_epochs.stop_reason_.startswith("budget")
    assert create_classifier((32, 32), max_time=1e-9).fit(X, y).stop_reason_.startswith("max_time")
    records = []
    callbacks = [lambda event: records.extend(event.records) or event.iteration >= 10]
    stopped = create_classifier((32, 32), max_iter=40, callbacks=callbacks).fit(X, y)
    assert stopped.stop_reason_.startswith("callback")
    assert records == stopped.history_
    assert len(records) == 10


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_estimator_fitted(signal_number):
    X, y = make_rings()
    callbacks = [lambda event: event.iteration == 30 and os.kill(os.getpid(), signal_number)]
    estimator = create_classifier((32, 32), max_iter=40, callbacks=callbacks)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert estimator.stop_reason_.startswith("interrupted")
    assert estimator.n_iter_ == 30
    assert estimator.score(X, y) > 0.8
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_memory_does_not_grow_with_iterations():
    allocated_bytes = []
    callbacks = [lambda _: allocated_bytes.append(tracemalloc.get_traced_memory()[0])]
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="sync"):  # With several threads, their buffer pools fill at random times.
            create_classifier((200, 200), max_iter=160, callbacks=callbacks).fit(*make_rings(300))
    finally:
        tracemalloc.stop()
    assert allocated_bytes[-1] < 1.15 * allocated_bytes[2]
