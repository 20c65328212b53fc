"""Who may call which route."""

from collections.abc import Mapping
from hmac import compare_digest
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from kt_service.common.settings import ServerSettings
from kt_service.server.http.responses import error_response
from kt_service.server.supervision.metrics import Metrics

OPEN = {"/health", "/health_generate"}
LOADING = {  # they read files or change the model
    *(f"{prefix}/{verb}_lora_adapter" for prefix in ("", "/v1") for verb in ("load", "unload")),
    *("/update_weights_from_disk", "/update_weights_from_distributed", "/get_weights_by_name"),
    *("/init_weights_update_group", "/destroy_weights_update_group", "/pause_generation", "/continue_generation"),
}
STEERING = {"/flush_cache", "/abort_request"}  # they reach other callers' requests, but no file
# How the names of the headers begin that proxies and tunnels add.
FORWARDING = ("forwarded", "x-forwarded", "x-real-ip", "via", "x-client-ip", "true-client-ip", "cf-connecting-ip")


class Access:
    """Refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, host: str, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._rules = AccessRules(settings, host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._rules.refusal(scope["path"], Headers(scope=scope)):
            self._metrics.count_error(refusal.status_code)
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)


class AccessRules:
    """`host` is the address that the server listens on."""

    def __init__(self, settings: ServerSettings, host: str) -> None:
        self._api_key, self._admin_key = settings.api_key, settings.admin_api_key
        self._on_loopback = ip_address(host).is_loopback

    def refusal(self, path: str, headers: Mapping[str, str]) -> HTTPException | None:
        if not path.isprintable():  # older versions of Starlette route "/a%0A" to "/a"
            return HTTPException(404)
        if path in OPEN or is_page_file(path) or bears(headers, self._admin_key):
            return None
        if self._admin_key and (path in LOADING or path in STEERING):
            return _unauthorized("--admin-api-key")
        if self._api_key and not bears(headers, self._api_key):
            return _unauthorized("--api-key")
        if path in LOADING and (caller := self._remote_caller(headers)):
            return HTTPException(403, f"{caller}, this route is closed unless the server has an --admin-api-key")
        return None

    def _remote_caller(self, headers: Mapping[str, str]) -> str | None:
        """Why the caller may not be a program on this machine."""
        if not self._on_loopback:
            return "off loopback"
        if any(name.startswith(FORWARDING) for name in headers):
            return "through a proxy"
        return "to web pages" if "origin" in headers else None


def is_page_file(path: str) -> bool:
    """Those hold no data: the status page asks for a key."""
    return path == "/" or path.startswith("/page/")


def bears(headers: Mapping[str, str], key: str | None) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if not (key and token.strip(" ") and scheme.lower() == "bearer"):
        return False
    return compare_digest(token.strip(" ").encode("latin-1"), key.strip().encode(errors="surrogateescape"))


def _unauthorized(flag: str) -> HTTPException:
    problem = f"this route needs the header 'Authorization: Bearer KEY', with the server's {flag}"
    return HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
