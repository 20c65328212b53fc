"""Which web pages may call the server. Any page that the machine's user visits can make the browser send requests."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kt_service.common.errors import StartError
from kt_service.common.settings import ServerSettings
from kt_service.server.http.access import LOADING, STEERING, bears, is_page_file
from kt_service.server.http.responses import error_response
from kt_service.server.supervision.metrics import Metrics

LOCAL_PAGES = r"https?://(([\w-]+\.)*localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?"
# Such as app://, tauri:// and vscode-webview://: any scheme but those under which browsers run strangers' code.
DESKTOP_APPS = r"(?!(https?|ftp|ip[fn]s|[\w-]+-extension):)[a-z][a-z\d+.-]*://.*"
LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
ACTING = {*LOADING, *STEERING, "/health_generate"}  # some of them act on a GET
# The status page sends it. A foreign page cannot, without a preflight that is refused.
OWN_PAGE_HEADER = "x-kt-page"
LONGEST_QUOTE = 200


class Origins:
    """Refuses foreign pages and names, and gives CORS to the pages that are allowed. `host` is the address served."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, host: str, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        named = map(_origin_pattern, settings.allowed_origins or ())
        self._cors = CORSMiddleware(
            app,
            allow_origin_regex="|".join([LOCAL_PAGES, DESKTOP_APPS, *named]),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
        # A site can point its own name at our address, and is then no foreign origin. Only `Host` shows that.
        # Starlette's TrustedHostMiddleware knows nothing of keys, and its refusal could not name the flag.
        self._checks_host = not settings.api_key and (ip_address(host).is_loopback or bool(settings.allowed_hosts))
        names = [*LOCAL_NAMES, socket.gethostname(), settings.host, *map(_checked_host, settings.allowed_hosts or ())]
        self._names = re.compile("|".join(_with_wildcards(_name_in(name)) for name in names))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            self._metrics.count_error(refusal.status_code)
        await (error_response(refusal) if refusal else self._cors)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        if bears(headers, self._settings.api_key) or bears(headers, self._settings.admin_api_key):
            return None
        if self._checks_host and not self._is_ours(name := _name_in(headers.get("host", "localhost"))):
            problem = f"the Host {name[:LONGEST_QUOTE]!r} is not local"
            return HTTPException(403, f"{problem}; name it in the server's --allowed-hosts, or set an --api-key")
        # Browsers send an Origin for the status page's own modules too.
        if is_page_file(path) or (origin := _origin_of(path, headers)) is None:
            return None
        if self._cors.is_allowed_origin(origin) or _is_same_origin(origin, headers):
            return None
        problem = f"web pages of the origin {origin[:LONGEST_QUOTE]!r} may not call this server"
        return HTTPException(403, f"{problem}; name that in its --allowed-origins")

    def _is_ours(self, name: str) -> bool:
        with suppress(ValueError):
            if (address := ip_address(name)).is_loopback or address.is_unspecified:
                return True
        return bool(self._names.fullmatch(name))


def _origin_of(path: str, headers: Headers) -> str | None:
    """None if no page is behind the request. A link or an image brings no Origin, and counts as an unknown one."""
    is_linked = headers.get("sec-fetch-site") in ("cross-site", "same-site") or "referer" in headers
    return headers.get("origin", "null" if is_linked and path in ACTING else None)


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """A proxy may rewrite `Host`, and browsers send Sec-Fetch-Site only over HTTPS and to loopback."""
    hosts = [host.strip().lower() for name in ("host", "x-forwarded-host") for host in headers.get(name, "").split(",")]
    is_our_address = origin.partition("://")[2] in filter(None, hosts)
    return is_our_address or headers.get("sec-fetch-site") == "same-origin" or OWN_PAGE_HEADER in headers


def _name_in(host: str) -> str:
    """Without the port, an IPv6 address's brackets or a final dot."""
    parts = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*?)\.?(?::\d*)?", host := host.lower())
    return (parts[1] or parts[2] or "") if parts else host


def _checked_host(name: str) -> str:
    if not re.fullmatch(r"[\w.*-]+(:\d+)?|[\[\]\da-fA-F:]+", name, re.ASCII):
        raise StartError(f"--allowed-hosts takes names such as llm.example.com, with spaces between, not {name!r}")
    return name


def _origin_pattern(given: str) -> str:
    """Matches the origin as a browser spells it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z*][\w+.-]*://[\w.*:\[\]-]+", origin, re.ASCII):
        example = "https://chat.example.com, without a path and with spaces between"
        raise StartError(f"--allowed-origins takes origins such as {example}, not {given!r}")
    return _with_wildcards(origin.removesuffix(":443" if origin.startswith("https:") else ":80"))


def _with_wildcards(text: str) -> str:
    return ".*".join(map(re.escape, text.split("*")))
