"""Decides whether a request may use the server: by its Host, by the page that sent it, and by its API key."""

import ipaddress
import os
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from diptych.server.replies.errors import HttpError
from diptych.server.settings import Settings

# No site can own these names. The last two are how a container of Docker or Podman reaches its host.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def check_host(headers: Headers, settings: Settings) -> None:
    """Refuse a request for a name that is not this server's.

    Any site can point a name of its own at 127.0.0.1 (DNS rebinding), and a browser then lets its pages read the
    replies. An IP address cannot be used in that way, so each is accepted.
    """
    if "host" not in headers or "*" in settings.allowed_hosts:
        return
    name = _name_of(headers["host"])
    known = {*_LOCAL_NAMES, *map(_name_of, (settings.host, *_proxy_hosts(settings)))}
    if not (name and (name in known or name.endswith(".localhost") or _is_address(name))):
        message = "The Host header does not name this server. Add a proxy's name to --allowed-hosts or --public-url."
        raise HttpError(403, "unknown_host", message)


def check_origin(method: str, headers: Headers, settings: Settings) -> None:
    """Refuse a request from another site's page, unless that site is allowed."""
    origin, site = headers.get("origin", "").lower(), headers.get("sec-fetch-site")
    if {"*", origin} & {*settings.allowed_origins}:
        return
    if site in ("cross-site", "same-site"):
        is_foreign = bool(origin) or method == "POST"  # a link to the page, or an <img>, has no Origin
    elif site == "same-origin":  # the browser's word, which still holds if a proxy has replaced the Host
        is_foreign = False
    else:  # browsers send no Sec-Fetch-Site over plain HTTP, except to their own machine
        own_hosts = {headers.get("host", "").lower(), *_proxy_hosts(settings)} - {""}
        is_foreign = bool(origin) and origin.partition("://")[2] not in own_hosts
    if is_foreign:
        raise HttpError(
            403,
            "cross_site",
            "Pages of other sites cannot use this server without --allowed-origins. If this is its own page behind a "
            "proxy, set --public-url.",
        )


def identify_tenant(headers: Headers, settings: Settings) -> str:
    """Return the name of the API key that a request carries, or refuse the request."""
    names = [name for key, name in settings.tenant_by_key.items() if _carries(headers, key)]
    if not names:
        raise HttpError(401, "invalid_api_key", "Send this server's key as 'Authorization: Bearer KEY'.")
    return names[0]


def check_admin_key(headers: Headers, settings: Settings) -> None:
    if settings.admin_key is None or not _carries(headers, settings.admin_key):
        message = "This route changes the engine. Send the key of --admin-key as 'Authorization: Bearer KEY'."
        raise HttpError(401, "invalid_admin_key", message)


def _carries(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return secrets.compare_digest(token.encode("latin-1"), os.fsencode(key)) and scheme.lower() == "bearer"


def _proxy_hosts(settings: Settings) -> list[str]:
    """Return the hosts that the operator has named, each with its port if it has one."""
    hosts = [host for host in settings.allowed_hosts if host != "*"]
    if settings.public_url:
        hosts.append(settings.public_url.split("/")[2].lower())
    return hosts


def _name_of(host: str) -> str:
    """Return a host without its port, or an empty string if it is malformed."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
