"""Which exceptions of a write tool leave its outcome unknown, and which are plain failures."""

import asyncio
import http.client
import smtplib
import socket
import ssl
import subprocess
import sys
import urllib.error
from types import SimpleNamespace

import aiohttp
import anthropic
import anyio
import httpcore
import httpx
import httpx2
import openai
import psycopg
import pytest
import requests
import urllib3
from support.turns import get_outcomes

from turnkeep import Agent, tool
from turnkeep.errors import OutcomeUnknown
from turnkeep.testing import ScriptedModel, call

REQUEST = httpx2.Request("POST", "http://127.0.0.1/")


def make_library_error(qualified_name, *args, **attributes):
    """Return an instance of a stand-in for the exception class of a library that is absent."""
    module_name, _, class_name = qualified_name.rpartition(".")
    return type(class_name, (Exception,), {"__module__": module_name, **attributes})(*args)


def make_grpc_error(status_name):
    return make_library_error("grpc.RpcError", code=lambda _: SimpleNamespace(name=status_name))


def set_cause(error, cause):
    error.__cause__ = cause
    return error


def make_cause_cycle():
    error = RuntimeError()
    return set_cause(error, set_cause(ValueError(), error))


class ApplicationError(requests.Timeout):
    pass


class InvalidTimeoutSetting(Exception):
    pass


async def run_write_tool(body):
    """Return "unknown" if a call of `body` pauses the turn, and otherwise the call's outcome."""
    agent = Agent(ScriptedModel(call("pay"), "Done."), tools=[tool(body, name="pay")])
    result = await agent.run("go")
    if result.status == "paused":
        assert [question.tool for question in result.unknown_outcomes] == ["pay"]
        return "unknown"
    (outcome,) = get_outcomes(result)
    return outcome


async def classify_error(error):
    async def raise_error():
        raise error

    return await run_write_tool(raise_error)


def format_error_id(error):
    return f"{type(error).__module__}.{type(error).__name__}"


@pytest.mark.parametrize(
    "error",
    [
        OutcomeUnknown(),
        TimeoutError(),
        BrokenPipeError(),
        asyncio.IncompleteReadError(b"", 1),
        http.client.RemoteDisconnected(),
        http.client.IncompleteRead(b""),
        smtplib.SMTPServerDisconnected(),
        ssl.SSLEOFError(),
        subprocess.TimeoutExpired("deploy", 1),
        aiohttp.ServerDisconnectedError(),
        aiohttp.ClientPayloadError(),
        anthropic.APITimeoutError(REQUEST),
        anyio.BrokenResourceError(),
        httpcore.ReadError(),
        httpcore.ReadTimeout(),
        httpx.ReadTimeout(""),
        httpx.RemoteProtocolError(""),
        httpx2.ReadError(""),
        openai.APIConnectionError(request=REQUEST),
        psycopg.OperationalError("server closed the connection unexpectedly"),
        psycopg.errors.AdminShutdown(),
        psycopg.errors.ConnectionFailure(),
        requests.ConnectionError(),
        requests.ReadTimeout(),
        requests.exceptions.ChunkedEncodingError(),
        urllib3.exceptions.ProtocolError(),
        urllib3.exceptions.ReadTimeoutError(None, "/", ""),
        ApplicationError(),
        make_library_error("asyncpg.exceptions.PostgresConnectionError"),
        make_library_error("botocore.exceptions.ReadTimeoutError"),
        make_library_error("botocore.errorfactory.RequestTimeoutException"),
        make_library_error("mysql.connector.errors.Error", errno=2013),
        make_library_error("psycopg2.OperationalError", pgcode=None),
        make_library_error("pymongo.errors.ConnectionFailure"),
        make_library_error("pymysql.err.OperationalError", 2013),
        make_library_error("redis.exceptions.TimeoutError"),
        make_library_error("sqlalchemy.exc.DBAPIError", connection_invalidated=True),
        make_library_error("stripe._error.APIConnectionError"),
        make_grpc_error("DEADLINE_EXCEEDED"),
        make_grpc_error("UNAVAILABLE"),
        make_library_error("grpc.RpcError"),  # The base class has no status code.
    ],
    ids=format_error_id,
)
async def test_timeout_or_lost_connection_is_an_unknown_outcome(error):
    assert await classify_error(error) == "unknown"


@pytest.mark.parametrize(
    "error",
    [
        set_cause(RuntimeError(), httpx.ReadTimeout("")),
        urllib.error.URLError(TimeoutError()),
        urllib3.exceptions.MaxRetryError(None, "/", urllib3.exceptions.ProtocolError()),
        ExceptionGroup("", [KeyError(), ExceptionGroup("", [requests.Timeout()])]),
    ],
    ids=format_error_id,
)
async def test_wrapped_timeout_or_lost_connection_is_an_unknown_outcome(error):
    assert await classify_error(error) == "unknown"


@pytest.mark.parametrize(
    "error",
    [
        KeyError(),
        InvalidTimeoutSetting(),
        smtplib.SMTPRecipientsRefused({}),
        urllib.error.URLError("unknown url type"),
        httpx.InvalidURL(""),
        psycopg.errors.DeadlockDetected(),
        psycopg.errors.UniqueViolation(),
        requests.HTTPError(),
        make_library_error("billing.APIConnectionError"),
        make_library_error("travel.TransportBookingRejected"),
        make_library_error("mysql.connector.errors.Error", errno=1213),
        make_library_error("psycopg2.OperationalError", pgcode="40P01"),
        make_library_error("pymysql.err.OperationalError", 1213),
        make_library_error("sqlalchemy.exc.DBAPIError", connection_invalidated=False),
        make_grpc_error("INVALID_ARGUMENT"),
        make_cause_cycle(),
    ],
    ids=format_error_id,
)
async def test_other_exception_is_a_plain_failure(error):
    assert await classify_error(error) == "failed"


@pytest.mark.parametrize("client", [httpx, httpx2, requests], ids=lambda module: module.__name__)
async def test_real_read_timeout_is_an_unknown_outcome(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:  # It never responds.
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        assert await run_write_tool(lambda: client.post(url, timeout=0.05)) == "unknown"


def test_classification_imports_no_client_library():
    program = (
        "import sys\n"
        "from turnkeep.tools.error_classification import is_outcome_unknown\n"
        "assert not is_outcome_unknown(KeyError())\n"
        "print(*{'aiohttp', 'httpx', 'psycopg', 'requests', 'smtplib'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
