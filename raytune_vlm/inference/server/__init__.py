"""OpenAI's API over `Predictor`s, as an ASGI application that needs no Ray."""
