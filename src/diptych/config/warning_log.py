"""The warnings that arise while a deployment is resolved."""


class WarningLog:
    """Collects warnings and drops repeats."""

    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._ignored_keys: dict[str, dict[str, None]] = {}  # by origin; the inner dict is an ordered set

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)

    def no_effect(self, key: str, source: str) -> None:
        """Record a key that is accepted but ignored. The keys of one file share one warning."""
        origin = "the options" if source == "option" else source.rsplit(", line ", 1)[0]
        self._ignored_keys.setdefault(origin, {})[key] = None

    def warnings(self) -> list[str]:
        """Return the warnings in the order in which they arose, with those of ignored keys last."""
        no_effect = [
            f"In {origin}, {', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect here."
            for origin, keys in self._ignored_keys.items()
        ]
        return self._warnings + no_effect
