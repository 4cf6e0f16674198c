"""Speed and memory, measured through the same `Engine` that users run. docs/performance.md has the method."""
