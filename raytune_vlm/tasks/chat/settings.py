"""What a chat source may say."""

from raytune_vlm.data.settings import Source
from raytune_vlm.lm.settings import ChatOptions

__all__ = ["ChatOptions", "ChatSource"]


class ChatSource(Source):
    fields: dict[str, str] = {}
    """Your name for a field of the format, such as `{image: image_name, answer: label}`."""
    system: str | None = None
    """The system message of records that have none."""
