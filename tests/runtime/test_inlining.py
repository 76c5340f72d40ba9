from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from dasknewton.runtime.inlining import Call, Dependency, inline_replicable


def hash_arguments(name, *values):
    return [hash((name, result_index, values)) for result_index in range(2)]


def run_calls(calls):
    results = {}
    for key, call in calls.items():
        values = [results[a.key][a.result_index] if isinstance(a, Dependency) else a for a in call.arguments]
        results[key] = call.function(*values)
    return results


@st.composite
def call_graphs(draw):
    calls = {}
    for key in range(draw(st.integers(1, 10))):
        earlier_keys = st.integers(max(key - 4, 0), key - 1) if key else st.nothing()
        arguments = draw(st.lists(st.builds(Dependency, earlier_keys, st.integers(0, 1)) | st.none(), max_size=4))
        calls[key] = Call(partial(hash_arguments, key), arguments, draw(st.integers(0, 1)), draw(st.booleans()))
    return calls, {key, *draw(st.lists(st.integers(0, key), max_size=2))}


@given(call_graphs())
@settings(max_examples=300)
def test_inlining_preserves_results(graph):
    calls, requested_keys = graph
    expected, actual = run_calls(calls), run_calls(inline_replicable(calls, requested_keys))
    assert all(actual[key][:2] == expected[key] for key in requested_keys)


def test_replicable_steps_between_shards_are_removed():
    calls, state = {}, []
    for step_index in range(4):
        for worker_index in (0, 1):
            calls["shard", step_index, worker_index] = Call(partial(hash_arguments, worker_index), state, worker_index)
        shards = [Dependency(("shard", step_index, worker_index), 0) for worker_index in (0, 1)]
        calls["step", step_index] = Call(partial(hash_arguments, 2), shards + state, 0, is_replicable=True)
        state = [Dependency(("step", step_index), 1)]
    inlined = inline_replicable(calls, {("step", 3)})
    assert [key for key in inlined if key[0] == "step"] == [("step", 3)]
    assert run_calls(inlined)["step", 3] == run_calls(calls)["step", 3]
