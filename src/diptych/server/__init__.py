"""OpenAI's routes, metrics and a web page, over the engine. It knows no model by name."""
