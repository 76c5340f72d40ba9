from hypothesis import given
from hypothesis import strategies as st

from dasknewton.kernels.sums import reduce_pairwise


@given(st.integers(1, 70), st.integers(0, 5))
def test_reducing_aligned_runs_first_preserves_summation_order(term_count, power):
    format_sum = "({}+{})".format
    terms, run_length = list(map(str, range(term_count))), 1 << power
    runs = [terms[start : start + run_length] for start in range(0, term_count, run_length)]
    partial_sums = [reduce_pairwise(run, format_sum) for run in runs]
    assert reduce_pairwise(partial_sums, format_sum) == reduce_pairwise(terms, format_sum)
