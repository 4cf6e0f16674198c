"""The HTTP server: OpenAI's routes, Prometheus metrics and a web page. It knows no model by name."""
