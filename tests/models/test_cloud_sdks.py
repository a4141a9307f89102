"""Compares each cloud request with the one that the vendor's own SDK makes for the same input.

Every request goes through a loopback proxy to a loopback server, so default URLs are covered too.
"""

import asyncio
from datetime import datetime
from urllib.parse import urlsplit

import pytest
from support import clouds
from support.model_server import make_error_reply
lazy import anthropic
lazy import botocore.auth
lazy import botocore.config
lazy import botocore.exceptions
lazy import botocore.session
lazy import openai
lazy from google import genai
lazy from google.oauth2.credentials import Credentials
lazy from openai.providers import bedrock

from turnkeep import Model
from turnkeep.errors import ModelError

pytestmark = pytest.mark.services  # The SDKs take seconds to import.

SECRET_KEY = "an-aws-secret-access-key"
TOKEN = "an-access-token-for-tests"
HOSTS = [
    "*.eu-west-1.amazonaws.com",
    "*.eu-west-1.api.aws",
    "*.googleapis.com",
    "*.eu.rep.googleapis.com",
    "*.openai.azure.com",
]


@pytest.fixture
def server(serve, monkeypatch, tmp_path):
    """A server that receives every HTTPS request, and rejects it."""
    server = serve(make_error_reply(400))
    tls_context, ca_file = clouds.create_tls_context(tmp_path, *HOSTS)
    server.enable_tls(tls_context)
    with clouds.TunnelProxy(urlsplit(server.url).port) as proxy:
        variables = {
            **dict.fromkeys(("HTTPS_PROXY", "https_proxy"), proxy.url),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), ""),
            **dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE"), str(ca_file)),
            "AWS_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "ASIAEXAMPLE",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": TOKEN,
        }
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        server.ca_file = ca_file
        yield server


def send_request(server, name, **options):
    """Send one request with the model `name`, and return its body."""
    model = Model(name, ca_file=server.ca_file, **options)
    with pytest.raises(ModelError, match="HTTP 400"):
        asyncio.run(model.complete("Grüß dich.", instructions="Be brief."))
    return server.requests[0]


def assert_same_requests(server, *header_names):
    """Assert that the two requests have the same URL, JSON body and values of `header_names`."""
    ours, theirs = (
        (path, body, {name: headers[name] for name in ("host", "content-type", *header_names)})
        for path, body, headers in zip(server.paths, server.requests, server.headers, strict=True)
    )
    assert ours == theirs


def assert_valid_signatures(server, service):
    for request in zip(server.paths, server.headers, server.raw_requests, strict=True):
        assert clouds.verify_sigv4(SECRET_KEY, *request) == ("ASIAEXAMPLE", "eu-west-1", service)


def create_claude_message(client, model, body):
    """Send the fields of `body` with the Anthropic `client`, which adds the model and `stream`."""
    # The SDK's default `anthropic_version` is a later one, with another format.
    fields = {name: body[name] for name in ("messages", "max_tokens", "system")}
    extra_body = {"anthropic_version": body["anthropic_version"]}
    with pytest.raises(anthropic.BadRequestError):
        client.messages.create(model=model, stream=True, extra_body=extra_body, **fields)


def test_bedrock_has_the_signature_that_botocore_computes(server, monkeypatch):
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime(2027, 1, 8, 12))
    model = "eu.anthropic.claude-opus-5-6"
    send_request(server, f"bedrock:{model}")
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    client = botocore.session.Session().create_client("bedrock-runtime", "eu-west-1", config=config)
    with pytest.raises(botocore.exceptions.ClientError):
        client.invoke_model_with_response_stream(
            modelId=model, body=server.raw_requests[0], contentType="application/json"
        )
    assert_same_requests(server, "authorization", "x-amz-date", "x-amz-security-token")


@pytest.mark.parametrize(
    "model",
    [
        "eu.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2",
    ],
)
def test_claude_on_bedrock_matches_the_anthropic_sdk(model, server):
    body = send_request(server, f"bedrock:{model}")
    assert body["anthropic_version"] == "bedrock-2023-05-31"
    create_claude_message(anthropic.AnthropicBedrock(), model, body)
    assert_same_requests(server, "x-amz-security-token")
    assert_valid_signatures(server, "bedrock")


@pytest.mark.parametrize(
    ("model", "service", "provider_options"),
    [
        ("openai.gpt-5.4", "bedrock-mantle", {}),
        ("global.openai.gpt-6.2-sol", "bedrock", {"endpoint": "runtime"}),
        ("openai.gpt-oss-120b-1:0", "bedrock", {"endpoint": "runtime"}),
        (
            "qwen.qwen3-32b",
            "bedrock-mantle",
            {"base_url": "https://bedrock-mantle.eu-west-1.api.aws/v1"},
        ),
    ],
)
def test_other_models_on_bedrock_match_the_openai_sdk(model, service, provider_options, server):
    body = send_request(server, f"bedrock:{model}")
    client = openai.OpenAI(provider=bedrock(**provider_options))
    is_chat = "gpt-oss" in model or "qwen" in model
    with pytest.raises(openai.BadRequestError):
        (client.chat.completions if is_chat else client.responses).create(**body)
    assert_same_requests(server, "x-amz-security-token")
    assert_valid_signatures(server, service)
    assert all("x-amz-content-sha256" in headers["authorization"] for headers in server.headers)


@pytest.mark.parametrize("region", ["global", "eu", "europe-west4"])
def test_claude_on_vertex_matches_the_anthropic_sdk(region, server, monkeypatch):
    monkeypatch.setenv("CLOUD_ML_REGION", region)
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "project-1")
    model = "claude-sonnet-4-5@20250929"
    body = send_request(server, f"vertex:{model}", credentials=Credentials(TOKEN))
    assert body["anthropic_version"] == "vertex-2023-10-16"
    create_claude_message(anthropic.AnthropicVertex(credentials=Credentials(TOKEN)), model, body)
    assert_same_requests(server, "authorization")


@pytest.mark.parametrize("region", ["global", "eu", "europe-west4", None])
def test_gemini_on_vertex_matches_google_genai(region, server, monkeypatch):
    options = {"api_key": "an-express-mode-key"}
    if region:
        monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", region)
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project-1")
        options = {"credentials": Credentials(TOKEN, quota_project_id="billed")}
    send_request(server, "vertex:gemini-3.1-pro", max_tokens=100, **options)
    client = genai.Client(vertexai=True, **options)
    config = {"system_instruction": {"parts": [{"text": "Be brief."}]}, "max_output_tokens": 100}
    with pytest.raises(genai.errors.ClientError):
        list(
            client.models.generate_content_stream(
                model="gemini-3.1-pro", contents="Grüß dich.", config=config
            )
        )
    assert_same_requests(server, "authorization", "x-goog-api-key", "x-goog-user-project")


@pytest.mark.parametrize("uses_entra_id", [False, True])
@pytest.mark.parametrize("prefix", ["azure", "azure-chat"])
def test_azure_matches_the_openai_sdk(prefix, uses_entra_id, server):
    endpoint = "https://resource.openai.azure.com"
    is_chat = prefix == "azure-chat"
    base_url = f"{endpoint}/openai/deployments/m" if is_chat else f"{endpoint}/openai/v1"
    api_version = "2025-04-01-preview" if is_chat else "preview"
    api_key = (lambda: TOKEN) if uses_entra_id else "an-azure-api-key"
    url = f"{base_url if is_chat else endpoint}?api-version={api_version}"
    body = send_request(server, f"{prefix}:m", base_url=url, api_key=api_key)
    options = {"azure_ad_token_provider" if uses_entra_id else "api_key": api_key}
    client = openai.AzureOpenAI(base_url=base_url, api_version=api_version, **options)
    with pytest.raises(openai.BadRequestError):
        (client.chat.completions if is_chat else client.responses).create(**body)
    assert_same_requests(server, "authorization" if uses_entra_id else "api-key")
