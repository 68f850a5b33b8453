"""A chat format: each entry of a glossary is asked both ways."""

from raytune_vlm.lm.conversation import Conversation, Fields, Text, Turn


def read(fields: Fields) -> list[Conversation]:
    term, meaning = fields.text("term"), fields.text("meaning")
    asked = {f"What is a {term}?": meaning, f"What is the word for this? {meaning}": term}
    return [
        Conversation([Turn("user", [Text(question)]), Turn("assistant", [Text(answer)])])
        for question, answer in asked.items()
    ]
