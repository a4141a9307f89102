"""The live checks of `turnkeep doctor`. Each asks for a random value, so none passes by habit."""

import random
import re
import struct
import zlib
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from turnkeep.errors import ModelError
from turnkeep.journal.result_types import Failure
from turnkeep.messages import Media, Usage
from turnkeep.models.model import Model
from turnkeep.policy.limits import Limits
from turnkeep.results import TurnResult
from turnkeep.runtime.agent import Agent
from turnkeep.tools.definition import tool
from turnkeep.turn.spec import Retries

type Status = Literal["passed", "failed", "not_applicable", "skipped"]

_COLORS = frozendict(red="ff0000", green="00b000", blue="0000ff", yellow="ffff00", black="000000")
_IMAGE_SIDE = 192
# The largest minimum that a provider sets for caching is 4,096 tokens, and the usual one 1,024.
_LONG_PROMPT_TOKENS = 5000
_CACHE_READ_ATTEMPTS = 2  # An automatic cache can take a moment to fill.
_REMEDIES_BY_ERROR_KIND = frozendict(
    auth="Check the API key or the cloud identity, and that it may use this model.",
    quota="Add credit, or raise the account's spending limit.",
    rate_limit="Run this again later.",
    unavailable="Check the server's log or the provider's status, and run this again.",
    timeout="Check that the server is running, or raise --timeout.",
    connection="Check that the server is running, and the base URL, proxy and certificates.",
    protocol="Check that the base URL serves the protocol of the model's prefix.",
    context_overflow="Give the model a larger context window.",
)


class CheckResult(Struct, frozen=True):
    """The outcome of one check. `detail` is the evidence or the cause."""

    status: Status
    detail: str
    remedy: str = ""


class Order(Struct):
    """An order of one item."""

    item: str
    quantity: int


class ModelChecker:
    """Runs checks on `model`, and adds up the `usage` of their calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.usage: Usage | None = None

    def list_checks(self) -> dict[str, Callable[[], Awaitable[CheckResult]]]:
        """Return each check by name. A check raises `ModelError` if a model call fails."""
        return {
            "text": self._check_text,
            "tool round trip": self._check_tool_round_trip,
            "typed output": self._check_typed_output,
            "image": self._check_image,
            "cache hit": self._check_cache_hit,
        }

    async def _check_text(self) -> CheckResult:
        response = await self._model.complete("Reply with the single word: ready")
        self._add_usage(response.usage)
        if response.text.strip():
            return CheckResult("passed", f"It replied {_quote_reply(response.text)}.")
        return CheckResult(
            "failed", "The reply has no text.", "If the model reasons, raise its max_tokens."
        )

    async def _check_tool_round_trip(self) -> CheckResult:
        code = str(random.randrange(10_000, 100_000))
        call_count = 0

        @tool(effect="read")
        async def get_door_code(room: str) -> str:
            """Return the door code of a room."""
            nonlocal call_count
            call_count += 1
            return f"The door code is {code}."

        prompt = "Get the door code of the room named lab, and tell me the code."
        result = await self._run_turn(self._create_agent(tools=[get_door_code]), prompt)
        if call_count and code in re.sub(r"\D", "", result.text):
            return CheckResult("passed", "It called the tool, and reported the result.")
        problem = "did not report the tool's result" if call_count else "made no valid tool call"
        return CheckResult(
            "failed",
            f"It {problem}, and replied {_quote_reply(result.text)}.",
            "Use a model that is trained to call tools. On your own server, check that its chat "
            "template and tool parser support them.",
        )

    async def _check_typed_output(self) -> CheckResult:
        quantity = random.randrange(11, 100)
        prompt = f"I want {quantity} pencils. Give my order."
        result = await self._run_turn(self._create_agent(output=Order), prompt)
        if result.status == "completed" and result.output.quantity == quantity:
            return CheckResult("passed", "Its answer matches the schema and the request.")
        problem = "has the wrong values" if result.status == "completed" else "is not valid"
        return CheckResult(
            "failed",
            f"Its answer {problem}: {_quote_reply(result.text)}.",
            "Use a model and a server that support JSON Schema output.",
        )

    async def _check_image(self) -> CheckResult:
        if not "image/png".startswith(self._model.profile.media_type_prefixes):
            return CheckResult("not_applicable", "Its profile says that it reads no images.")
        colors = random.sample(list(_COLORS), 3)
        image = Media.from_bytes(_encode_striped_png(colors), "image/png")
        prompt = "Name the colors of this image's three stripes, from left to right. Be brief."
        remedy = "If the model has no vision, this is expected: give it no images."
        try:
            response = await self._model.complete([prompt, image])
        except ModelError as error:
            return describe_model_error(error, fallback_remedy=remedy)
        self._add_usage(response.usage)
        named = re.findall(rf"\b(?:{'|'.join(_COLORS)})\b", response.text.lower())
        if list(dict.fromkeys(named)) == colors:
            return CheckResult("passed", "It named the colors of a generated image.")
        detail = f"The image is {', '.join(colors)}, but it replied {_quote_reply(response.text)}."
        return CheckResult("failed", detail, remedy)

    async def _check_cache_hit(self) -> CheckResult:
        model = self._model
        if (window := model.context_window) and window < 2 * _LONG_PROMPT_TOKENS:
            detail = f"Its context window of {window:,} tokens is too small for this check."
            return CheckResult("not_applicable", detail)
        # A line has at least 10 tokens. The random values keep an earlier run's cache out of it.
        lines = [
            f"Shelf {index} holds exactly {random.randrange(1000)} boxes of paper."
            for index in range(_LONG_PROMPT_TOKENS // 10)
        ]
        conversation = self._create_agent(instructions="\n".join(lines)).conversation()
        await self._run_turn(conversation, "Reply with the single word: ready")
        for _ in range(_CACHE_READ_ATTEMPTS):
            usage = (await self._run_turn(conversation, "Reply with the single word: again")).usage
            if usage.cached_tokens:
                detail = f"{usage.cached_tokens:,} of {usage.input_tokens:,} tokens were cached."
                return CheckResult("passed", detail)
        detail = f"The server reported no cached tokens for {usage.input_tokens:,} repeated ones."
        if not (model.profile.needs_cache_markers or model.profile.supports_cache_key):
            return CheckResult("not_applicable", f"{detail} Its profile promises no cache.")
        return CheckResult(
            "failed", detail, "Check that no gateway removes cache settings or token counts."
        )

    def _create_agent(self, **options: Any) -> Agent[Any, Any]:
        """Return an agent that makes few model calls, and reports the first error."""
        limits = Limits(model_turns=3)
        return Agent(
            self._model, limits=limits, retries=Retries(attempts=1), compaction=False, **options
        )

    async def _run_turn(self, runner: Any, prompt: str) -> TurnResult[Any]:
        """Run `prompt` on an agent or a conversation. Raises `ModelError` if the turn fails."""
        result: TurnResult[Any] = await runner.run(prompt)
        self._add_usage(result.usage)
        if isinstance(failure := result.failure, Failure):
            kind: Any = failure.kind
            raise ModelError(failure.message, kind, status=failure.status)
        return result

    def _add_usage(self, usage: Usage) -> None:
        self.usage = self.usage + usage if self.usage else usage


def describe_model_error(error: ModelError, fallback_remedy: str = "") -> CheckResult:
    """Return the failure for `error`. `fallback_remedy` applies if the server refused the input."""
    if fallback_remedy and error.status and error.kind in ("bad_request", "unavailable"):
        remedy = fallback_remedy
    else:
        default_remedy = "Check the model's name, and its settings in config.toml."
        remedy = _REMEDIES_BY_ERROR_KIND.get(error.kind, default_remedy)
    return CheckResult("failed", f"{error.kind}: {error}", remedy)


def _quote_reply(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= 80 else f"{text[:80]}...")


def _encode_striped_png(colors: list[str]) -> bytes:
    """Return a square PNG image with a vertical stripe for each of `colors`."""
    stripe_width = _IMAGE_SIDE // len(colors)
    row = b"\0" + b"".join(bytes.fromhex(_COLORS[color]) * stripe_width for color in colors)
    chunks = (
        b"IHDR" + struct.pack(">2I5B", _IMAGE_SIDE, _IMAGE_SIDE, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(row * _IMAGE_SIDE),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
