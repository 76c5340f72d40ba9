import dask
import pytest

from dasknewton import config


@pytest.mark.parametrize(
    ("key", "get_value", "text", "expected"),
    [
        ("window-bytes", config.get_window_bytes, "3 MiB", 3 << 20),
        ("model-bytes", config.get_model_bytes, "2kB", 2000),
        ("hold-bytes", lambda: config.get_hold_bytes(0), "1GB", 10**9),
        ("snapshot-seconds", config.get_snapshot_seconds, "500ms", 0.5),
        ("worker-timeout", config.get_worker_timeout, "4h", 14_400),
        ("stall-timeout", config.get_stall_timeout, "2m", 120),
    ],
)
def test_setting_accepts_number_or_text_with_unit(key, get_value, text, expected):
    for value in text, expected:
        with dask.config.set({f"dasknewton.{key}": value}):
            assert get_value() == expected
