"""One contract for every way of searching."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from acclimate.bank.search import choose_search
from acclimate.options import SEARCHES
from tests.helpers import DEVICES

# faiss's SWIG module warns about its own types as it loads.
pytestmark = pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SEARCHES)
@given(
    queries=st.integers(1, 40),
    rows=st.integers(1, 150),
    k=st.integers(1, 120),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_finds_the_nearest_rows_in_order(name, device, queries, rows, k, dtype):
    points = torch.randn(queries + rows, 16, generator=torch.Generator().manual_seed(k))
    asked, stored = points.to(device, dtype).split([queries, rows])
    similarities, found = choose_search(name, torch.device(device))(asked, stored, k)

    every = asked.double() @ stored.double().T
    expected = every.sort(descending=True).values[:, :k].float()
    torch.testing.assert_close(similarities, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(every.gather(1, found).float(), expected, atol=1e-4, rtol=0)
    assert all(len(set(row)) == min(k, rows) for row in found.tolist())
