"""Time every command and public method on a small and a large input, and the usual alternative.

Commands are timed as whole processes, start-up included. Every network is 28-100-100-1, and both libraries train for
two epochs, so the rows compare overheads and not the time to reach a score.
"""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dasknewton
from dasknewton.data.simulate import collisions
from dasknewton.model.export import to_onnx
from workflows.measurement import measure_min_seconds
from workflows.results import EMPTY_CELL, build_parser, describe_machine, format_section

Operation = Callable[[], Any]
Comparison = tuple[
    str, Operation, str, Operation | None
]  # title, dasknewton's operation, the alternative's name and operation
HIDDEN_SIZES, EPOCHS = (100, 100), 2

READ = "import pyarrow as pa, pyarrow.csv as csv; table = csv.read_csv('rows.csv')\n"
SPLIT = READ + "X = table.to_pandas(); y = X.pop('y'); X = X.to_numpy('float32')\n"
LOAD = SPLIT + "import pickle; model = pickle.load(open('peer.pickle', 'rb'))\n"
CONVERT = READ + "import pyarrow.parquet as pq; pq.write_table(table, 'peer.parquet')"
TRAIN = LOAD + "pickle.dump(model.fit(X, y), open('refitted.pickle', 'wb'))"
PREDICT = LOAD + "p = model.predict_proba(X); csv.write_csv(pa.table([p.argmax(1), *p.T], list('abc')), 'peer.csv')"
EVALUATE = LOAD + "from sklearn import metrics as m; p = model.predict_proba(X); m.roc_auc_score(y, p[:, 1])"


def make_process(*arguments: str) -> Operation:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def make_command(line: str) -> Operation:
    return make_process("-m", "dasknewton", *line.split())


def iterate_commands() -> Iterator[Comparison]:
    options = f"--label y --hidden {','.join(map(str, HIDDEN_SIZES))} --feature-encoding standard --max-epochs {EPOCHS}"
    libraries = "pyarrow and scikit-learn"

    def convert_file() -> None:
        os.utime("rows.csv")  # prevents reuse of the store
        make_command("convert rows.csv rows.zarr --label y --force")()

    yield "`dasknewton --help`", make_command("--help"), "an empty script", make_process("-c", "")
    yield "`dasknewton convert`", convert_file, "pyarrow, to Parquet", make_process("-c", CONVERT)
    yield "`dasknewton plan`", make_command(f"plan rows.csv {options}"), EMPTY_CELL, None
    yield (
        "`dasknewton train`",
        make_command(f"train rows.csv -o cli.zarr {options} --force"),
        libraries,
        make_process("-c", TRAIN),
    )
    yield (
        "`dasknewton predict`",
        make_command("predict cli.zarr rows.csv -o p.csv --force"),
        libraries,
        make_process("-c", PREDICT),
    )
    yield "`dasknewton evaluate`", make_command("evaluate cli.zarr rows.csv"), libraries, make_process("-c", EVALUATE)
    yield "`dasknewton export`", make_command("export cli.zarr cli.onnx --force"), EMPTY_CELL, None


def iterate_methods(x: np.ndarray, y: np.ndarray) -> Iterator[Comparison]:
    """Each comparison may depend on the side effects of the preceding ones."""
    estimator = dasknewton.NewtonClassifier(
        hidden_layer_sizes=HIDDEN_SIZES, feature_encoding="standard", max_epochs=EPOCHS, random_state=0, verbose=False
    )
    peer = make_pipeline(StandardScaler(), MLPClassifier(HIDDEN_SIZES, max_iter=EPOCHS, random_state=0))

    def compare_method(name: str, operation: Callable[[Any], Any]) -> Comparison:
        return name, lambda: operation(estimator), "scikit-learn", lambda: operation(peer)

    frame, dask_array, pickle_path = (
        pd.DataFrame(x),
        da.from_array(x, chunks=(50_000, -1), name=False),
        Path("peer.pickle"),
    )
    yield compare_method("`fit`", lambda model: model.fit(x, y))
    yield compare_method("`predict`", lambda model: model.predict(x))
    yield compare_method("`predict_proba`", lambda model: model.predict_proba(x))
    yield compare_method("`predict_proba`, one row", lambda model: model.predict_proba(x[:1]))
    yield compare_method("`predict_proba`, pandas", lambda model: model.predict_proba(frame))
    mapped = dask_array.map_blocks(peer.predict_proba, chunks=(dask_array.chunks[0], 2), dtype=np.float32)
    yield (
        "`predict_proba`, Dask",
        lambda: estimator.predict_proba(dask_array).compute(),
        "scikit-learn, mapped",
        mapped.compute,
    )
    if find_spec("onnxruntime"):
        from onnxruntime import InferenceSession

        session = InferenceSession(to_onnx(estimator.model_).SerializeToString())
        yield "`predict_proba`", lambda: estimator.predict_proba(x), "onnxruntime", lambda: session.run(None, {"X": x})
    yield compare_method("`score`", lambda model: model.score(x, y))
    yield "`save`", lambda: estimator.save("api.zarr"), "pickle", lambda: pickle_path.write_bytes(pickle.dumps(peer))
    yield "`load`", lambda: dasknewton.load("api.zarr"), "pickle", lambda: pickle.loads(pickle_path.read_bytes())
    yield "`plan`", lambda: dasknewton.plan(x, y, hidden_layer_sizes=HIDDEN_SIZES), EMPTY_CELL, None
    yield "`linearize`, gradient", lambda: dasknewton.linearize(estimator, x, y).gradient, EMPTY_CELL, None
    product = dasknewton.linearize(estimator, x, y).gauss_newton
    yield "`linearize`, G v", lambda: product @ np.ones(product.shape[1]), EMPTY_CELL, None


def measure_seconds(operation: Operation) -> float:
    """Return the minimum over about two seconds of calls, at most twenty."""
    first_seconds = measure_min_seconds(operation, repeat_count=1)
    repeat_count = min(int(2 / first_seconds), 20)
    return min(first_seconds, measure_min_seconds(operation, repeat_count)) if repeat_count else first_seconds


def format_seconds(duration: float | None) -> str:
    return EMPTY_CELL if duration is None else f"{duration:.2f} s" if duration >= 0.099 else f"{1e3 * duration:.2g} ms"


def measure_interfaces(row_count: int) -> list[list[str]]:
    """Return the title, the alternative's name and both times of each comparison."""
    x, y = collisions(row_count, seed=17)
    with TemporaryDirectory() as directory, chdir(directory), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        csv.write_csv(pa.table({"y": y} | {f"x{index}": column for index, column in enumerate(x.T)}), "rows.csv")
        return [
            [
                name,
                alternative,
                format_seconds(measure_seconds(operation)),
                format_seconds(peer_operation and measure_seconds(peer_operation)),
            ]
            for rows in (iterate_methods(x, y), iterate_commands())
            for name, operation, alternative, peer_operation in rows
        ]


def main(argv: list[str] | None = None) -> None:
    parser = build_parser("workflows.benchmarks.interfaces", __doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 300_000], help="sizes (default %(default)s)")
    sizes = parser.parse_args(argv).rows
    header = [
        "Operation",
        "Alternative",
        *(f"{side}, {size:,} rows" for size in sizes for side in ("dasknewton", "Alternative")),
    ]
    table = [
        [*rows[0][:2], *(cell for row in rows for cell in row[2:])] for rows in zip(*map(measure_interfaces, sizes))
    ]
    print(format_section("Commands and methods", f"Measured on {describe_machine()}.", header, table))


if __name__ == "__main__":
    main()
