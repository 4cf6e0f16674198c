"""The warnings of one deployment, each said once."""


class Notes:
    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._idle: dict[str, dict[str, None]] = {}

    def warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)

    def idle(self, key: str, source: str) -> None:
        """A key without meaning here. Those of one file are listed together."""
        origin = "the options" if source == "option" else source.rsplit(", line ", 1)[0]
        self._idle.setdefault(origin, {})[key] = None

    def warnings(self) -> list[str]:
        idle = [
            f"In {origin}, {', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect here."
            for origin, keys in self._idle.items()
        ]
        return self._warnings + idle
