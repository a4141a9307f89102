"""`Model`: a provider that is called over HTTP and selected by the prefix of its name."""

import asyncio
import logging
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from msgspec.structs import replace

from turnkeep._internal import json_codec
from turnkeep._internal.option_names import reject_unknown_options
from turnkeep._internal.validation import validate_flag, validate_number, validate_type
from turnkeep.errors import ModelError, UsageError
from turnkeep.events import Emit, Notice, WebSearchStarted
from turnkeep.messages import ModelResponse, ToolDefinition
from turnkeep.models import prices
from turnkeep.models.base import ModelRequest, Provider
from turnkeep.models.credentials import (
    ApiKeyFunction,
    build_auth_headers,
    build_request_url,
    check_key_is_optional,
    check_url_has_no_credentials,
    get_key_header,
    has_secret_header,
    merge_headers,
    resolve_base_url,
)
from turnkeep.models.inputs.adapter import InputAdapter
from turnkeep.models.presets import AUTHORIZATION_HEADER, PRESETS
from turnkeep.models.prices import CatalogEntry, Price
from turnkeep.models.profiles import Effort, ModelProfile, find_profile, parse_profile_option
from turnkeep.models.request_encoder import RequestEncoder, WireProtocol
from turnkeep.models.search.body_fields import is_searching_model, validate_extra_body
from turnkeep.models.settings import ModelSettings
from turnkeep.models.throttle import Throttle
lazy from turnkeep.models import usage_estimation
lazy from turnkeep.models.anthropic import AnthropicProtocol
lazy from turnkeep.models.authorization import Authorizer, KeyFunctionAuthorizer
lazy from turnkeep.models.chat import ChatProtocol
lazy from turnkeep.models.clouds.base import Cloud, CloudOptions
lazy from turnkeep.models.clouds.selection import create_cloud
lazy from turnkeep.models.gemini import GeminiProtocol
lazy from turnkeep.models.http import Endpoint
lazy from turnkeep.models.profile_correction import correct_profile
lazy from turnkeep.models.responses import ResponsesProtocol
lazy from turnkeep.models.setting_resolution import resolve_settings
lazy from turnkeep.models.truncation import TruncationDetector

log = logging.getLogger("turnkeep")

# At a third-party endpoint, the price catalog is loaded only for models with these prefixes.
_CATALOG_MODEL_PREFIXES = (
    "gpt-",
    "o1",
    "o3",
    "o4",
    "claude-",
    "gemini-",
    "grok-",
    "deepseek-",
    "mistral-",
)


class Model(Provider):
    """A model that is served over HTTP by a hosted provider or a local server.

    Environment variables are read at the first call, so a module that defines a `Model` can be
    imported without an API key. A setting that the model refuses is replaced by the nearest one
    that it accepts, or left out, with a `Notice` and a log warning.

    Args:
        name: `PREFIX:NAME`, such as `ollama:qwen3`. The prefix selects the provider and protocol.
        base_url: The server's URL. It overrides the provider's environment variable and default.
        api_key: The API key. It overrides the provider's environment variables; `""` sends no key.
            A sync or async function is called before each request, and returns the key or token.
        region: The region of a `bedrock` or `vertex` model. By default the environment gives it.
        project: The Google Cloud project of a `vertex` model.
        credentials: Replaces a cloud's default credentials: a boto3 or botocore `Session`, a
            `google.auth` credentials object, or an `azure.identity` credential.
        context_window: The context size in tokens. The default comes from the price catalog, or
            from the server for Ollama.
        max_tokens: The maximum number of output tokens in one response.
        temperature: The sampling temperature. By default the server chooses it.
        reasoning: A reasoning effort from `"none"` to `"max"`, or a token budget.
        parallel_tool_calls: If false, the model is asked for at most one tool call per response.
        cache: Whether to request prompt caching from providers where it is not automatic.
            `"1h"` keeps Claude's cache for an hour instead of five minutes, at a higher price.
        profile: Overrides what the model is assumed to accept: a dict of `ModelProfile` fields, or
            the name of the model behind a deployment. A dict can give that name as `"base"`.
        price: Overrides the catalog's price and any cost that the server reports.
        max_concurrency: The maximum number of concurrent calls, across all callers and event loops.
        first_token_timeout: Seconds to wait for the first output.
        stall_timeout: Seconds to wait between two deltas. Keep-alives do not count as output.
        proxy: A proxy URL, which overrides `HTTPS_PROXY` and the related environment variables.
        ca_file: A file of CA certificates to trust instead of the system's.
        extra_headers: Headers for each request. They override Turnkeep's headers of the same name.
        extra_body: Fields to merge into each request body, overriding Turnkeep's. A value of None
            removes the field.

    Raises:
        UsageError: `name` has an unknown prefix, or a setting is invalid.
    """

    @reject_unknown_options
    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | ApiKeyFunction | None = None,
        region: str | None = None,
        project: str | None = None,
        credentials: object = None,
        context_window: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        reasoning: Effort | int | None = None,
        parallel_tool_calls: bool = True,
        cache: bool | Literal["1h"] = True,
        profile: str | Mapping[str, Any] | ModelProfile | None = None,
        price: Price | None = None,
        max_concurrency: int | None = None,
        first_token_timeout: float = 600,
        stall_timeout: float = 300,
        proxy: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        prefix, _, model = str(name).partition(":")
        prefix, model = prefix.strip().lower(), model.strip()
        if prefix not in PRESETS or not model:
            raise UsageError(
                f"The model name must be PREFIX:NAME, got {name!r}. "
                f"The prefixes are: {', '.join(PRESETS)}."
            )
        validate_number("context_window", context_window, minimum=1, integer=True, optional=True)
        validate_number("max_tokens", max_tokens, minimum=1, integer=True, optional=True)
        validate_number("max_concurrency", max_concurrency, minimum=1, integer=True, optional=True)
        validate_number("first_token_timeout", first_token_timeout, exclusive=True)
        validate_number("stall_timeout", stall_timeout, exclusive=True)
        validate_number("temperature", temperature, finite=True, optional=True)
        validate_type("price", price, Price, optional=True)
        try:
            json_codec.encode_for_wire(extra_body := dict(extra_body or {}))
        except TypeError as error:
            raise UsageError(f"extra_body must be JSON-serializable: {error}.") from None
        self.name = f"{prefix}:{model}"
        preset = PRESETS[prefix]
        if cache != "1h":
            cache = validate_flag("cache", cache, alternative="'1h'")
        base_model, profile_overrides = parse_profile_option(profile)
        self._base_model = base_model or model
        self._base_url = base_url and str(base_url)
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise UsageError(
                f"api_key must be a string or a function, got a {type(api_key).__name__}."
            )
        self._api_key = api_key
        self._extra_headers = dict(extra_headers or {})
        self._cloud: Cloud | None = None
        if preset.cloud:
            cloud_options = CloudOptions(
                model_name=self.name,
                model=model,
                base_model=base_model,
                base_url=self._base_url,
                region=region,
                project=project,
                credentials=credentials,
                api_key=api_key,
                extra_headers=self._extra_headers,
            )
            self._cloud = create_cloud(preset, cloud_options)
            preset = self._cloud.preset
            self._base_model = self._cloud.get_catalog_name()
        elif (region, project, credentials) != (None, None, None):
            raise UsageError(
                f"{self.name} is not served by a cloud. Remove region=, project= and credentials=."
            )
        self._settings = self._requested_settings = ModelSettings(
            name=self.name,
            model=model,
            base_model=base_model,
            preset=preset,
            profile=find_profile(preset, base_model, model, profile_overrides),
            max_tokens=max_tokens,
            temperature=temperature,
            reasoning=reasoning,
            parallel_tool_calls=validate_flag("parallel_tool_calls", parallel_tool_calls),
            cache=cache,
            extra_body=extra_body,
        )
        if (max_tokens, temperature, reasoning) != (None, None, None):
            self._settings = resolve_settings(self._settings)
        validate_extra_body(extra_body)
        self.always_searches = is_searching_model(model) or is_searching_model(self._base_model)
        self._logged_notices: set[str] = set()
        self.can_forbid_tools = preset.supports_tool_choice
        if context_window:
            self.context_window = context_window
        self._configured_window = context_window
        self._truncation_detector = (
            TruncationDetector(self._settings) if preset.reports_context_window else None
        )
        self._price = price
        self._throttle = Throttle(max_concurrency)
        self._catalog_entry: CatalogEntry | None = None
        self._first_token_timeout = first_token_timeout
        self._stall_timeout = stall_timeout
        self._proxy = proxy
        self._ca_file = ca_file

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def check(self) -> None:
        _ = self._endpoint  # Creating the endpoint validates the URL, key, proxy and certificates.

    def can_search_web(self, search: ToolDefinition, *, has_other_tools: bool) -> bool:
        return self._protocol.can_search_web(search, has_other_tools=has_other_tools)

    def check_tools(self) -> None:
        self._protocol.check_tools()

    @property
    def profile(self) -> ModelProfile:
        """What the model is assumed to accept, with any overrides applied."""
        return self._settings.profile

    def reports_cost(self) -> bool:
        return bool(
            self._price
            or self._settings.preset.reports_cost
            or self._get_catalog_entry().compute_cost
        )

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        """The number of tokens that a prompt may have, or None if it is unknown.

        Once Ollama has reported a window, this is at most that window.
        """
        limits = (self._get_catalog_entry().context_window, self.profile.max_input_tokens)
        return min(filter(None, limits), default=None)

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        initial_protocol = protocol = self._protocol
        while True:
            try:
                response = await self._send_request(protocol, request, emit)
                break
            except ModelError as error:
                if protocol is not initial_protocol:
                    request.memo.pop(protocol, None)
                if error.kind != "bad_request" or error.status is None:
                    raise
                profile = correct_profile(protocol.settings, str(error))
                if profile == protocol.settings.profile:
                    raise
            settings = resolve_settings(replace(self._requested_settings, profile=profile))
            protocol = self._create_protocol(settings)
        # An error can quote a user's input, so only a correction that succeeded is kept.
        if protocol is not initial_protocol and self._protocol is initial_protocol:
            self._settings, self._protocol = protocol.settings, protocol
        return response

    async def _send_request(
        self, protocol: WireProtocol, request: ModelRequest, emit: Emit
    ) -> ModelResponse:
        """Send `request` once, with the settings of `protocol`."""
        endpoint = self._endpoint
        throttle = self._throttle
        detector = self._truncation_detector
        if protocol not in request.memo:
            request.memo[protocol] = InputAdapter(protocol.settings), RequestEncoder(protocol)
        adapter: InputAdapter
        encoder: RequestEncoder
        adapter, encoder = request.memo[protocol]
        request = await adapter.adapt_request(request, emit)
        catalog_future = None
        if self._catalog_entry is None and not self._price and self._may_be_in_catalog:
            # The catalog is slow to import, so a thread loads it while the request is in flight.
            loop = asyncio.get_running_loop()
            catalog_future = loop.run_in_executor(None, self._get_catalog_entry)
        if not throttle.is_unrestricted:
            await throttle.acquire_permit(emit)
        try:
            body = encoder.encode_request(request)
            was_window_stale = bool(detector and detector.needs_window_query(body))
            if encoder.pending_notices:
                self._emit_notices(encoder, emit)
            if encoder.unsupported_files:
                usage_estimation.warn_about_unsupported_files(self.name, encoder, emit)
            if self.always_searches:
                emit(WebSearchStarted())
            on_event = adapter.withhold_aliases(emit) if adapter.has_aliases else emit
            response = await endpoint.stream_response(body, protocol, on_event)
        except ModelError as error:
            if error.kind == "rate_limit":
                throttle.pause_calls(error.retry_after)
            raise
        finally:
            throttle.release_permit()
        if adapter.has_aliases:
            response = adapter.restore_response(response, emit)
        usage = response.usage
        if detector and was_window_stale and (window := await detector.query_window(endpoint)):
            self.context_window = min(window, self._configured_window or window)
        if detector and usage.input_tokens:
            detector.check_token_count(
                request, encoder, usage.input_tokens, was_window_stale=was_window_stale
            )
            await detector.probe_prompt(endpoint, body, encoder, request.memo, usage.input_tokens)
        if not (usage.input_tokens and usage.output_tokens) and request.is_metered:
            response = usage_estimation.estimate_missing_usage(
                response, request, encoder, body, emit
            )
        if catalog_future:
            await catalog_future
        return self._add_cost(response)

    def _emit_notices(self, encoder: RequestEncoder, emit: Emit) -> None:
        """Emit and clear `encoder.pending_notices`. Each is logged only once for this model."""
        notices, encoder.pending_notices = encoder.pending_notices, []
        for notice in notices:
            emit(Notice(notice))
            if notice not in self._logged_notices:
                self._logged_notices.add(notice)
                log.warning("%s", notice)

    def _add_cost(self, response: ModelResponse) -> ModelResponse:
        """Return `response` with its cost from `price`, else the server, else the catalog."""
        usage = response.usage
        if self._price:
            return replace(response, usage=replace(usage, cost=self._price.of(usage)))
        if usage.cost is None and (entry := self._catalog_entry) and entry.compute_cost:
            return replace(response, usage=replace(usage, cost=entry.compute_cost(usage)))
        return response

    async def aclose(self) -> None:
        if "_endpoint" in vars(self):
            await self._endpoint.aclose()

    def _get_catalog_entry(self) -> CatalogEntry:
        """Return the model's entry in the price catalog, which is empty if it is not listed."""
        if self._catalog_entry is None:
            settings = self._settings
            has_1h_cache = "ttl" in (settings.cache_control or ())
            self._catalog_entry = (
                prices.find_catalog_entry(
                    settings.preset.catalog_id, self._base_model, has_1h_cache
                )
                if self._may_be_in_catalog
                else CatalogEntry()
            )
        return self._catalog_entry

    @cached_property
    def _resolved_base_url(self) -> str:
        if self._cloud:
            return self._cloud.resolve_base_url()
        return resolve_base_url(self.name, self._settings.preset, self._base_url)

    @cached_property
    def _may_be_in_catalog(self) -> bool:
        """Whether the model is likely enough to be listed to justify loading the catalog."""
        return bool(self._settings.preset.catalog_id) and (
            self._is_first_party_endpoint or self._base_model.startswith(_CATALOG_MODEL_PREFIXES)
        )

    @cached_property
    def _is_first_party_endpoint(self) -> bool:
        """Whether requests go to the provider's own API, not to a gateway or local server."""
        preset = self._settings.preset
        return not preset.is_self_hosted and (
            not preset.base_url or self._resolved_base_url == preset.base_url
        )

    @cached_property
    def _protocol(self) -> WireProtocol:
        return self._create_protocol(self._settings)

    def _create_protocol(self, settings: ModelSettings) -> WireProtocol:
        """Return the preset's wire protocol. The modules of the others are never imported."""
        if self._cloud and (cloud_protocol := self._cloud.create_protocol(settings)):
            return cloud_protocol
        protocol_class: type[WireProtocol]
        match self._settings.preset.protocol:
            case "chat":
                protocol_class = ChatProtocol
            case "responses":
                protocol_class = ResponsesProtocol
            case "anthropic":
                protocol_class = AnthropicProtocol
            case "gemini":
                protocol_class = GeminiProtocol
        return protocol_class(settings, is_first_party_endpoint=self._is_first_party_endpoint)

    @cached_property
    def _endpoint(self) -> Endpoint:
        """The HTTP endpoint. The first access reads the environment and imports aiohttp."""
        preset = self._settings.preset
        base_url = self._resolved_base_url
        auth_headers, authorizer = self._resolve_authentication(base_url)
        path = (self._cloud.get_path_prefix() if self._cloud else "") + self._protocol.get_path()
        default_headers = {"Content-Type": "application/json", "User-Agent": "turnkeep"}
        return Endpoint(
            build_request_url(preset, base_url, path),
            merge_headers(default_headers | self._protocol.get_headers(), auth_headers),
            first_token_timeout=self._first_token_timeout,
            stall_timeout=self._stall_timeout,
            proxy=self._proxy,
            ca_file=self._ca_file,
            authorizer=authorizer,
        )

    def _resolve_authentication(
        self, base_url: str
    ) -> tuple[dict[str, str], Authorizer[Any] | None]:
        """Return the constant headers for `base_url`, and the source of any changing credential."""
        preset = self._settings.preset
        api_key = self._api_key
        if callable(api_key):
            header_name = AUTHORIZATION_HEADER if self._cloud else get_key_header(preset)
            headers = build_auth_headers(self.name, preset, base_url, "", self._extra_headers)
            check_url_has_no_credentials(self.name, base_url, [header_name])
            return headers, KeyFunctionAuthorizer(self.name, api_key, header_name)
        if self._cloud and api_key is None:
            return self._cloud.resolve_authentication(base_url)
        headers = build_auth_headers(self.name, preset, base_url, api_key, self._extra_headers)
        if not has_secret_header(headers):
            check_key_is_optional(self.name, preset, base_url)
        return headers, None
