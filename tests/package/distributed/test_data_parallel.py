"""Data-parallel ranks that project different numbers of rows still meet in the same collectives."""

import pickle

import numpy as np
import pytest

from .launch import unsupervised

compiled_or_not = pytest.mark.parametrize("way", ["compiled", "eager"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    outputs = unsupervised(2, folder, "-m", f"{__package__}.data_parallel_worker", folder)
    files = [folder / f"{rank}.pickle" for rank in range(2)]
    assert all(file.exists() for file in files), outputs
    return [pickle.loads(file.read_bytes()) for file in files]


@compiled_or_not
@pytest.mark.parametrize("case", ["trained head", "frozen head", "a sum beside the head"])
def test_ranks_whose_counts_differ_get_the_results_of_stock_mlx(ranks, case, way):
    for rank in ranks:
        stock, ours = rank[case]["stock"], rank[case][way]
        np.testing.assert_allclose(ours["sums"], stock["sums"], rtol=1e-5)
        for name, want in stock["parameters"].items():
            np.testing.assert_allclose(ours["parameters"][name], want, atol=1e-6, err_msg=name)


@compiled_or_not
@pytest.mark.parametrize("case", ["trained head", "frozen head"])
@pytest.mark.usefixtures("hooked_compiled_calls")
def test_each_rank_projects_fewer_rows_in_steps_where_the_other_takes_all(ranks, case, way):
    first, second = (np.array(rank[case][way]["matmuls"]) for rank in ranks)
    all_rows = first.max()
    assert second.max() == all_rows
    assert (first[second == all_rows] < all_rows).any()
    assert (second[first == all_rows] < all_rows).any()
