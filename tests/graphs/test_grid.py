import pytest

from dasknewton.graphs.grid import Grid


def test_groups_may_be_uneven_and_first_holds_biases():
    grid = Grid.from_widths((7, 5, 2), (3, (1, 4), 1))
    assert grid.groups == ((3, 2, 2), (1, 4), (2,))
    assert grid.get_chunks(0) == ((4, 2, 2), (1, 4))
    assert Grid.from_widths((3072, 4000, 10), None).split == (2, 2, 1)


@pytest.mark.parametrize("split", [(1, 1), (8, 1, 1), (1, 0, 1), (1, (2, 2), 1), (1, 1.5, 1), "111", 3])
def test_invalid_split_error_names_network(split):
    with pytest.raises(ValueError, match=r"split.*7-5-2"):
        Grid.from_widths((7, 5, 2), split)
