"""An agent as a service: the HTTP API, AG-UI and the web console, as one ASGI app."""

from importlib.util import find_spec

from turnkeep.errors import MissingExtra

if not all(map(find_spec, ("fastapi", "uvicorn", "webauthn", "ag_ui"))):
    raise MissingExtra("The service", "server")

from turnkeep.server.access import Principal, bearer_tokens
from turnkeep.server.app import Service

__all__ = ["Principal", "Service", "bearer_tokens"]
