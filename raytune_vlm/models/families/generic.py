"""Any other image-text model. Its own forward pass puts the images in, numbers the positions and masks."""

from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.models.families.base import Family, Towers


class Generic(Family):
    generic = True

    def towers_in(self, model: Any) -> Towers:
        """Where a family does not name them, the projector is whatever stands beside the tower and the decoder."""
        if all(self.towers.values()):
            return self.towers
        names = {module: name for name, module in model.named_modules()}
        vision, decoder = names[model.get_encoder("image")], names[model.get_decoder()]
        if not vision or not decoder or f"{vision}.".startswith(f"{decoder}."):
            raise UserError("model.name: transformers cannot tell this model's vision tower from its language model")
        beside = [names[child] for child in model.base_model.children() if child is not model.get_output_embeddings()]
        taken = tuple(f"{root}." for root in (vision, decoder))
        others = tuple(name for name in beside if not any(root.startswith(f"{name}.") for root in taken))
        return {"vision": vision, **({"projector": others} if others else {})}


GENERIC = Generic(towers={"projector": (), "vision": ()}, bare_template=True)
