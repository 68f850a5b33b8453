import pytest
import torch

from raytune_vlm.models.families.idefics import IDEFICS
from tests import tiny


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padded", [False, True])
def test_tiles_are_encoded_as_transformers_encodes_them(padded, attention):
    torch.manual_seed(0)
    model, mask = tiny.smolvlm()[0].eval(), torch.ones(1, 3, 32, 32, dtype=torch.long)
    model.set_attn_implementation(attention)
    mask[0, 1, 20:] = mask[0, 2, :, 9:] = not padded
    inputs = {"pixel_values": torch.randn(1, 3, 3, 32, 32), "pixel_attention_mask": mask}
    expected = model.model.get_image_features(**inputs, return_dict=True).pooler_output
    torch.testing.assert_close(torch.cat(IDEFICS.encode(model, inputs)), torch.cat(expected))
