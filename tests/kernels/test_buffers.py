import weakref

import numpy as np

from dasknewton.kernels.buffers import allocate_array, release_buffers


def test_buffer_is_reused_only_when_unreferenced():
    release_buffers()
    view = allocate_array((301, 77), np.dtype(np.float32))[1:].T
    first_buffer, second_buffer = weakref.ref(view.base), allocate_array((301, 77), np.dtype(np.float32))
    assert not np.shares_memory(view, second_buffer)
    del view
    assert allocate_array((301, 77), np.dtype(np.float32)) is first_buffer()
    release_buffers()
    assert first_buffer() is None
