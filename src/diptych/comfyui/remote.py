"""A running `diptych serve` that a loader names."""

import os
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

from diptych.client import API_KEY_VARIABLE, Client
from diptych.errors import DiptychError
from diptych.family import Family

Value = TypeVar("Value")

_URL_VARIABLE = "DIPTYCH_URL"


class RemoteEngine:
    """Has the members of `LocalEngine` that run requests."""

    def __init__(self, url: str) -> None:
        # The address may come from a stranger's workflow, so the key leaves this machine only for the user's server.
        self._url, key = Client(url).url, os.environ.get(API_KEY_VARIABLE)
        is_local = urllib.parse.urlsplit(self._url).hostname in ("localhost", "127.0.0.1", "::1")
        own_url = os.environ.get(_URL_VARIABLE)
        is_trusted = is_local or (own_url and Client(own_url).url == self._url)
        self._key = key if is_trusted else None
        try:
            _ = self.family  # so that the loader's node reports a stopped server
        except DiptychError as error:
            if key and not is_trusted:
                raise type(error)(f"{error} The key was not sent, since {_URL_VARIABLE} is not this address.") from None
            raise

    @property
    def family(self) -> Family:
        """The family of the server's model. It is asked anew, since the server may have restarted with another."""
        return self._client().family

    def run(self, work: Callable[[Client], Value], controlnet: str | None, has_mask: bool) -> Value:
        return work(self._client())

    def _client(self) -> Client:
        return Client(self._url, self._key)
