"""`turnkeep serve`."""

import asyncio
import logging
import os
import pkgutil
import secrets
import socket
from functools import partial
from typing import Any, Literal

from turnkeep.cli.loaders import import_agent, load_agent
from turnkeep.cli.options import ModelOption, StoreOption
from turnkeep.cli.output import print_stdout
from turnkeep.errors import UsageError
from turnkeep.stores import MemoryStore
lazy from turnkeep.dispatch.local import LocalDispatcher
lazy from turnkeep.dispatch.temporal import TemporalDispatcher
lazy from turnkeep.runtime.agent import Agent
lazy from turnkeep.server import Service, uvicorn_server
lazy from turnkeep.server.access import Authenticator
lazy from turnkeep.server.backend import DispatcherFactory
lazy from turnkeep.server.passkey_registry import forget_passkeys

_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


def serve_agent(
    agent: str,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    allow_host: list[str] | None = None,
    allow_origin: list[str] | None = None,
    authenticator: str | None = None,
    client_context: Literal["untrusted", "trusted", "ignored"] = "untrusted",
    show_reasoning: bool = False,
    temporal: str | None = None,
    store: StoreOption = None,
    model: ModelOption = None,
    forget_passkeys: str | None = None,
) -> None:
    """Serve an agent's API and web console. The token is TURNKEEP_TOKEN, or else a generated one.

    Args:
        agent: Your agent, as module:name, from the current directory.
        port: The port to listen on. 0 selects a free port.
        host: The address to listen on.
        allow_host: A host name that the service accepts, in addition to the loopback names.
        allow_origin: An origin whose pages may call the API, such as https://chat.example.com.
        authenticator: A function that maps a request to a Principal, as module:name. It replaces
            the token.
        client_context: Whether the context and state from a chat front end taint the conversation,
            are trusted, or are ignored.
        show_reasoning: Send the model's reasoning to the chat front ends of people without a role.
        temporal: The address of a Temporal server. Turns then run in `turnkeep worker` processes.
        forget_passkeys: Instead of serving, revoke this person's passkeys and the grants that they
            signed.
    """
    loaded_agent = load_agent(agent, store=store, model=model)
    if forget_passkeys is not None:
        return asyncio.run(_revoke_passkeys(loaded_agent, forget_passkeys))
    is_default_store = store is None and not os.environ.get("TURNKEEP_STORE")
    if authenticator and is_default_store and isinstance(import_agent(agent).store, MemoryStore):
        raise UsageError(
            "Other people would see your own conversations in the default store. "
            "Give the agent its own store, or pass --store FILE."
        )
    dispatcher: DispatcherFactory = LocalDispatcher
    if temporal:
        dispatcher = partial(TemporalDispatcher, address=temporal)
    else:
        for provider in loaded_agent.models:
            provider.check()
    configured_token = os.environ.pop(
        "TURNKEEP_TOKEN", None
    )  # Tools' subprocesses must not inherit it.
    generated_token = None if configured_token or authenticator else secrets.token_urlsafe(24)
    url_host = f"[{host}]" if ":" in host else host
    service = Service(
        loaded_agent,
        token=None if authenticator else configured_token or generated_token,
        authenticate=_load_authenticator(authenticator) if authenticator else None,
        hosts=[*(allow_host or ()), *([] if host in _WILDCARD_ADDRESSES else [url_host])],
        origins=allow_origin or (),
        dispatcher=dispatcher,
        client_context=client_context,
        show_reasoning=show_reasoning,
        ephemeral=True,  # The store is in memory only with an explicit --store :memory:.
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with _create_listener(host, port) as listener:
        # Browsers support passkeys only for host names, not for IP addresses.
        display_host = (
            "localhost" if host in ("127.0.0.1", "::1", *_WILDCARD_ADDRESSES) else url_host
        )
        fragment = f"#token={generated_token}" if generated_token else ""
        url = f"http://{display_host}:{listener.getsockname()[1]}/{fragment}"
        ready_message = f"Serving {loaded_agent.name} at {url}"
        return asyncio.run(
            uvicorn_server.run_service(service, listener, ready_message, print_stdout)
        )


def _create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`, or raise `UsageError`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host} at port {port}: {error}") from None
    # Connections inherit this option. Without it, each small write after the first waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load_authenticator(reference: str) -> Authenticator:
    """Import the function at `reference` (`module:name`), or raise `UsageError`."""
    try:
        authenticator: Authenticator = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot load the authenticator {reference}: {error}") from None
    if not callable(authenticator):
        raise UsageError(
            f"--authenticator must name a function, as module:name, got {reference!r}."
        )
    return authenticator


async def _revoke_passkeys(agent: Agent[Any, Any], person: str) -> None:
    """Revoke the passkeys of `person` and the grants that they signed, and print the counts."""
    async with agent.store as store:
        passkey_count, grant_count = await forget_passkeys(store, person)
    if not passkey_count + grant_count:
        raise UsageError(f"{person} has no passkey in this store.")
    print_stdout(
        f"Passkeys revoked: {passkey_count}. Grants revoked: {grant_count}. "
        f"{person} can enroll again."
    )
