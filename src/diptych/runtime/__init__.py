"""The kinds of work that a request is made of, and what executes each."""
