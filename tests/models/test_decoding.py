from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytune_vlm.models.decoding import AnswerCache, Decoding


@pytest.mark.parametrize("window", [None, 5, 70])
def test_rows_that_fork_move_and_leave_each_see_their_own_path(window):
    torch.manual_seed(0)
    rng, pack = np.random.RandomState(0), torch.randn(2, 2, 12, 8)  # key or value, heads, places, dim
    visible = torch.tensor([[place < 6 for place in range(12)], [not 3 <= place < 6 for place in range(12)]])
    answers = AnswerCache(SimpleNamespace(layers=[SimpleNamespace(keys=pack[:1], values=pack[1:])]), most_tokens=100)
    paths = [pack[:, :, seen] for seen in visible]
    for step in range(110):  # past the limit too, as on a rank that only keeps step
        most = 6 - step // 25
        before = rng.randint(len(paths), size=rng.randint(1, most + 1))
        q, new = torch.randn(1, 4, len(before), 8), torch.randn(2, 2, len(before), 8)
        paths = [torch.cat([paths[at], new[:, :, [row]]], 2) for row, at in enumerate(before)]
        answers.advance(before, most)
        found = Decoding(visible := visible[before], answers)(0, q, new[:1], new[1:], 0.3, window)
        for row, path in enumerate(paths):
            keys, values = path[:, None, :, -(window or 1000) :]
            wanted = F.scaled_dot_product_attention(q[:, :, [row]], keys, values, scale=0.3, enable_gqa=True)
            torch.testing.assert_close(found[0, row], wanted[0, :, 0])
