import pytest
import torch

from raytune_vlm.models.tensors import is_thin, thin_linear


@pytest.mark.parametrize("shape", [(2,), (1, 48), (3, 5)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_thin_linear_equals_the_usual_one(shape, biased):
    torch.manual_seed(0)
    x, layer = torch.randn(*shape, 16), torch.nn.Linear(16, 24, biased)
    found = thin_linear(x, layer.weight, layer.bias)
    assert is_thin(x) and found.is_contiguous()
    torch.testing.assert_close(found, layer(x))
