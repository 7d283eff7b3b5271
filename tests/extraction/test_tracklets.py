import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mscan.tools.extraction.tracklets import pool_tracklets


@settings(deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 20), st.sampled_from(["mean", "max"]))
def test_pooling_does_not_depend_on_batch_boundaries(lengths, batch_size, pooling):
    frames = np.random.RandomState(0).randn(sum(lengths), 3)
    batches = [frames[start : start + batch_size] for start in range(0, len(frames), batch_size)]
    expected = [getattr(tracklet, pooling)(0) for tracklet in np.split(frames, np.cumsum(lengths)[:-1])]
    np.testing.assert_allclose(np.concatenate(list(pool_tracklets(batches, np.array(lengths), pooling))), expected)
