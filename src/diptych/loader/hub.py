"""Downloads from the Hugging Face hub, into its usual cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diptych.errors import CheckpointError


def download_snapshot(repository: str, patterns: list[str], revision: str | None) -> Path:
    """Fetch a repository's files that match `patterns`, and return their folder, which is named after its commit."""
    import huggingface_hub

    with _explained(f"{repository} is no folder"):
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))


def download_file(repository: str, name: str, revision: str | None) -> Path:
    """Fetch one file of a repository, and return its path."""
    import huggingface_hub

    with _explained(f"{repository}/{name} is no local file"):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))


@contextmanager
def _explained(opening: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises those of its HTTP library too
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{opening}, and could not be fetched from the hub. Check the name, the network, and `hf auth login` if "
            f"it is gated. ({type(error).__name__}: {reason})"
        ) from error
