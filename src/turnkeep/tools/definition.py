"""The `Tool` class and the `@tool` decorator."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack, get_args, overload

from turnkeep._internal.callbacks import is_async
from turnkeep._internal.option_names import validate_option_names
from turnkeep._internal.validation import (
    validate_callable,
    validate_choice,
    validate_flag,
    validate_number,
)
from turnkeep.errors import ToolError, UsageError
from turnkeep.messages import Effect, ToolDefinition
from turnkeep.policy.capabilities import ALL_CAPABILITIES, Capability, parse_capabilities
from turnkeep.tools.docstrings import parse_docstring, read_docstring
from turnkeep.tools.parameters import SchemaParameters, SignatureParameters, ToolParameters
from turnkeep.tools.signatures import (
    find_bound_keywords,
    find_context_parameter,
    get_callable_name,
    get_parameters,
    unwrap_callable,
)
from turnkeep.tools.types import Assessment, ToolContext
lazy from turnkeep._internal.deps_callback import DepsCallback
lazy from turnkeep.tools.approval import Approval, ApprovalPredicate
lazy from turnkeep.tools.content_fields import parse_content_paths, replace_fields
lazy from turnkeep.tools.interop.base import ForeignTool
lazy from turnkeep.tools.interop.langchain_tool import LangChainTool
lazy from turnkeep.tools.interop.pydantic_ai_tool import PydanticAITool

TOOL_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # Valid for every provider.
DEFAULT_TIMEOUT = 600.0


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `Tool` and `@tool`. All are optional.

    Attributes:
        name: The name that the model calls, by default the function's. It consists of up to 64
            ASCII letters, digits, `_` and `-`, and starts with a letter or `_`.
        description: The description that the model reads, by default from the docstring.
        effect: `"read"` and `"idempotent"` calls run again after a crash. A `"write"`, which is
            the default, never runs again automatically.
        approval: Whether a person must approve each call, or a predicate of the call's arguments
            and optionally of the turn's `deps`. An `Approval` requires several people.
        untrusted: Whether the tool's results taint the conversation.
        needs: The capabilities that a call uses. The default is all of them, except for a read,
            where it is `local-read`, plus `egress` if the tool is `untrusted`.
        content: The parameters that carry text which the model composes, such as a message's body.
            A dotted name is a nested field. A planned call leaves them open. After taint, a grant
            or a plan covers a call only if they hold no address that is absent from trusted input.
        timeout: The maximum duration of a call in seconds, 600 by default. None means no limit.
            It also applies to each of `approval`, `assess` and `reconcile`.
        parallel: Whether calls may run concurrently with other calls. By default only reads do.
        advertised: If false, the tool is offered to the model only after the model searches for it.
        schema: A JSON Schema that replaces the one derived from the signature. The function
            receives the arguments by keyword.
        reconcile: Determines the outcome of an interrupted write. It takes the tool's arguments
            and returns a `Reconciled`.
        assess: Takes a call's arguments and returns an `Assessment`: the call's capabilities, its
            subjects for rules, and an approval question.
        on_delete: Called with the owner and id of a deleted conversation, to remove the data that
            the tool stores for it elsewhere.
    """

    name: str
    description: str
    effect: Effect
    approval: bool | ApprovalPredicate | Approval
    untrusted: bool
    needs: Iterable[Capability]
    content: Iterable[str]
    timeout: float | None
    parallel: bool
    advertised: bool
    schema: dict[str, Any]
    reconcile: Callable[..., Any]
    assess: Callable[[dict[str, Any]], Assessment]
    on_delete: Callable[[str | None, str], object]


def find_converter_name(value: object) -> str | None:
    """Return the name of the method that converts `value`, if it is a tool of another runtime."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__}
    if ("langchain_core", "BaseTool") in bases:
        return "Tool.from_langchain"
    return "Tool.from_pydantic_ai" if ("pydantic_ai", "Tool") in bases else None


class ToolFunction:
    """A tool's body or `reconcile` function, which may be async and may take a `ToolContext`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_async = is_async(function)
        self.context_parameter_name = find_context_parameter(function)
        self.bound_keywords = find_bound_keywords(function)
        self._positional_parameters = [
            item for item in get_parameters(function) if item.kind is item.POSITIONAL_ONLY
        ]

    def bind_arguments(
        self, arguments: dict[str, Any], context: ToolContext | None
    ) -> Callable[[], Any]:
        """Return the function with `arguments` bound, and `context` too if it takes one.

        Raises:
            ToolError: An argument would replace a partial's value. An open `schema=` admits one.
        """
        if self.bound_keywords and (names := self.bound_keywords.keys() & arguments.keys()):
            raise ToolError(f"`{min(names)}` is not a parameter.")
        keywords = dict(arguments)
        if self.context_parameter_name:
            keywords[self.context_parameter_name] = context
        positional = [keywords.pop(item.name, item.default) for item in self._positional_parameters]
        return partial(self.function, *positional, **keywords)


def _remove_properties(schema: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the object `schema` without the properties in `names`."""
    if not names:
        return schema
    properties = schema.get("properties", {})
    return schema | {
        "properties": {name: item for name, item in properties.items() if name not in names},
        "required": [name for name in schema.get("required", ()) if name not in names],
    }


class Tool[**P, R]:
    """A function that a model may call, with the options that control how calls are run.

    Calling a `Tool` calls its function directly, so it can be tested like any other function.

    Args:
        function: The tool's body, any synchronous or async callable. Its type annotations define
            the schema of the arguments, and its docstring supplies the descriptions. The model can
            neither see nor replace the values that a `functools.partial` binds.
        **options: See `ToolOptions`.

    Raises:
        UsageError: An option is invalid, or a parameter of `function` has no JSON Schema.
    """

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        if converter := find_converter_name(function):
            raise UsageError(f"This tool belongs to another runtime. Wrap it in {converter}.")
        self.function = validate_callable("function", function)
        validate_option_names("Tool", options, ToolOptions.__annotations__)
        for name in ("reconcile", "assess", "on_delete"):
            validate_callable(name, options.get(name), optional=True)
        for layer in unwrap_callable(function):
            if isinstance(layer, Tool) and "schema" not in options:
                raise UsageError(
                    f"The function wraps the tool {layer.name}, whose options would be lost. "
                    "Apply @tool last, or wrap its .function and repeat the options."
                )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"A tool must return its result, but {function!r} is a generator function. "
                "To stream output, call ToolContext.progress."
            )
        self.name: str = options.get("name") or get_callable_name(function)
        if not TOOL_NAME_PATTERN.fullmatch(self.name):
            raise UsageError(
                f"{self.name!r} is not a valid tool name. Pass name= with up to 64 ASCII letters, "
                "digits, '_' and '-', starting with a letter or '_'."
            )
        self.effect: Effect = options.get("effect", "write")
        validate_choice("effect", self.effect, get_args(Effect))
        approval = options.get("approval", False)
        self.approval_count = approval.count if isinstance(approval, Approval) else 1
        self.approval = (approval.when or True) if isinstance(approval, Approval) else approval
        self.approval_callback: DepsCallback | None = None
        if callable(self.approval):
            self.approval_callback = DepsCallback(f"approval of tool {self.name}", self.approval)
        else:
            self.approval = validate_flag(
                "approval", self.approval, optional=True, alternative="a function of the arguments"
            )
        self.untrusted = validate_flag("untrusted", options.get("untrusted"), optional=True)
        self.needs = parse_capabilities(options.get("needs", self._get_default_needs()))
        self.declares_needs = "needs" in options
        self.timeout = options.get("timeout", DEFAULT_TIMEOUT)
        validate_number("timeout", self.timeout, optional=True)
        is_read = self.effect == "read"
        self.parallel = validate_flag(
            "parallel", options.get("parallel", is_read), optional=not is_read
        )
        self.declares_parallel = options.get("parallel") is not None
        self.advertised = validate_flag("advertised", options.get("advertised", True))
        self.assess = options.get("assess")
        self.on_delete = options.get("on_delete")
        self.parameters: ToolParameters
        reconcile = options.get("reconcile")
        try:
            self.body = ToolFunction(function)
            self.reconcile = ToolFunction(reconcile) if reconcile else None
            if "schema" in options:
                description = read_docstring(function)
                schema = _remove_properties(options["schema"], self.body.bound_keywords)
                self.parameters = SchemaParameters(schema, function)
            else:
                description, parameter_descriptions = parse_docstring(function)
                self.parameters = SignatureParameters(function, parameter_descriptions)
            self.content: Mapping[str, tuple[str, ...]] = frozendict()  # The paths, by dotted name.
            if "content" in options:
                self.content = parse_content_paths(options["content"], self.parameters.schema)
        except UsageError as error:
            raise UsageError(f"Tool {self.name}: {error}") from None
        self.description = self.__doc__ = options.get("description", description)
        self.definition = ToolDefinition(self.name, self.description, self.parameters.schema)

    @staticmethod
    def from_langchain(
        source: object,
        /,
        *,
        injected: Mapping[str, Callable[[ToolContext], Any]] | None = None,
        config: Callable[[ToolContext], Any] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool[..., Any]:
        """Convert a LangChain tool. Its `ToolException` counts as a `ToolError`.

        Args:
            source: A `BaseTool`, such as the result of LangChain's `@tool`.
            injected: For each injected argument, by name, a function that returns its value.
                `InjectedToolCallId` and `ToolRuntime` need none.
            config: A function that returns the `RunnableConfig` of a call.
            **options: See `ToolOptions`, except for `schema`. The tool is a write by default.

        Raises:
            UsageError: `source` uses a feature that has no equivalent. The message names it.
        """
        adapt = partial(LangChainTool, source, injected or {}, config)
        return _convert_foreign_tool(source, adapt, dict(options))

    @staticmethod
    def from_pydantic_ai(source: object, /, **options: Unpack[ToolOptions]) -> Tool[..., Any]:
        """Convert a Pydantic AI tool. Its `ModelRetry` and `ToolFailed` count as a `ToolError`.

        Args:
            source: A `pydantic_ai.Tool`. Its `requires_approval`, `timeout`, `sequential` and
                `defer_loading` are kept.
            **options: See `ToolOptions`, except for `schema`. The tool is a write by default.

        Raises:
            UsageError: `source` uses a feature that has no equivalent. The message names it.
        """
        return _convert_foreign_tool(source, partial(PydanticAITool, source), dict(options))

    def omit_content(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return `args` without the fields that `content` declares."""
        return replace_fields(args, self.content.values()) if self.content else args

    def _get_default_needs(self) -> Iterable[str]:
        """Return the capabilities that are assumed when the `needs` option is omitted."""
        if self.effect != "read":
            return ALL_CAPABILITIES
        return ("local-read", "egress") if self.untrusted else ("local-read",)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}, {self.effect}>"


def _convert_foreign_tool(
    source: object, adapt: Callable[[dict[str, Any]], ForeignTool], options: dict[str, Any]
) -> Tool[..., Any]:
    """Return the `Tool` for `source`, whose adapter `adapt` creates from `options`."""
    try:
        if "schema" in options:
            raise UsageError("schema= cannot replace the schema of another runtime's tool.")
        foreign = adapt(options)
    except UsageError as error:
        name = getattr(source, "name", None)
        raise UsageError(f"Tool {name}: {error}" if name else str(error)) from None
    converted = Tool(foreign.build_body(), schema=foreign.parameters.schema, **foreign.options)
    converted.parameters = foreign.parameters
    return converted


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Create a `Tool`. Use it as `@tool`, `@tool(effect="read")` or `tool(function, name="x")`.

    Args:
        function: The tool's body, synchronous or async.
        **options: See `ToolOptions`.

    Returns:
        The `Tool`, or a decorator that creates it if `function` is omitted.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)
