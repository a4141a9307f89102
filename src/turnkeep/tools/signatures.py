"""The parameters of any callable: a function, partial, decorated function, object or class."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from turnkeep.errors import UsageError
from turnkeep.tools.type_inspection import unwrap_type_alias
from turnkeep.tools.types import ToolContext
lazy from turnkeep.tools.type_checking_imports import import_type_checking_name

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# The base classes with which other runtimes mark a parameter that the model must not supply.
_INJECTION_MARKERS = frozendict(
    agents=("RunContextWrapper",),
    langchain_core=("InjectedToolArg", "RunnableConfig", "_DirectlyInjectedToolArg"),
    pydantic_ai=("RunContext",),
)


def unwrap_callable(function: Any) -> list[Any]:
    """Return `function` and each callable that it delegates to, from the outermost inwards."""
    if isinstance(function, partial):
        inner = function.func
    elif hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
    elif inspect.isfunction(method := type(function).__call__) and not inspect.isclass(function):
        inner = method.__get__(function)
    else:
        return [function]
    return [function, *unwrap_callable(inner)]


def get_callable_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`. A partial has its function's, and an object its class's."""
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return get_callable_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def find_bound_keywords(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the keywords that partials bind in `function`. A caller could override these."""
    partials = [layer for layer in unwrap_callable(function) if isinstance(layer, partial)]
    return {name: value for layer in reversed(partials) for name, value in layer.keywords.items()}


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function` that no partial binds, with unevaluated annotations.

    Raises:
        UsageError: `function` has no signature, or a partial binds arguments that it lacks.
    """
    try:
        signature = _get_signature(function)
    except ValueError as error:
        raise UsageError(
            f"Cannot read the signature: {error.__cause__ or error}. "
            "Wrap the callable in a function with named parameters."
        ) from None
    bound_names = find_bound_keywords(function)
    return [item for item in signature.parameters.values() if item.name not in bound_names]


def _get_signature(function: Any) -> inspect.Signature:
    """Return the signature that `function` accepts.

    `inspect.signature` always follows `__wrapped__`, which is wrong for a decorator that declares
    its own parameters, and for a partial that was passed to `functools.update_wrapper`.
    """
    # With FORWARDREF, an undefined name in an annotation that is never used does not raise.
    read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    if isinstance(function, partial):

        def stub() -> None: ...

        vars(stub)["__signature__"] = _get_signature(function.func)
        return read_signature(partial(stub, *function.args, **function.keywords))
    if hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        kinds: set[object] = set(_VARIADIC_KINDS)
        with suppress(ValueError):  # A wrapper that is written in C has no signature of its own.
            signature = read_signature(function, follow_wrapped=False)
            kinds = {item.kind for item in signature.parameters.values()}
        if kinds.isdisjoint(_VARIADIC_KINDS):
            return signature
        if not inspect.ismethod(function):  # The `__wrapped__` of a method is unbound.
            signature = _get_signature(function.__wrapped__)
            return (
                signature if inspect.Parameter.VAR_KEYWORD in kinds else _make_positional(signature)
            )
    return read_signature(function)


def _make_positional(signature: inspect.Signature) -> inspect.Signature:
    """Return `signature` as a wrapper that forwards only `*args` accepts it."""
    return signature.replace(
        parameters=[
            item.replace(kind=item.POSITIONAL_ONLY)
            for item in signature.parameters.values()
            if item.kind <= item.POSITIONAL_OR_KEYWORD
        ]
    )


def resolve_parameter_annotations(
    function: Callable[..., Any],
) -> list[tuple[inspect.Parameter, Any]]:
    """Return each unbound parameter of `function` with its evaluated annotation, or with `Any`.

    Raises:
        UsageError: An annotation refers to an undefined name, or needs another runtime's injection.
    """
    resolved = []
    for parameter in get_parameters(function):
        if parameter.kind is parameter.POSITIONAL_ONLY:  # `ToolFunction` passes it by position.
            parameter = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        annotation = _resolve_annotation(parameter, function)
        if marker := find_injection_marker(annotation):
            raise UsageError(
                f"`{parameter.name}` is marked {marker}, which belongs to another runtime. Take a "
                "ToolContext instead, or use Tool.from_langchain or Tool.from_pydantic_ai."
            )
        resolved.append((parameter, annotation))
    return resolved


def resolve_return_annotation(function: Callable[..., Any]) -> Any:
    """Return the evaluated return annotation of `function`, or `Any` if it has none.

    Raises:
        UsageError: The annotation refers to an undefined name.
    """
    annotation = _get_signature(function).return_annotation
    result = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
    return _resolve_annotation(result, function)


def find_context_parameter(function: Callable[..., Any]) -> str | None:
    """Return the name of the `ToolContext` parameter of `function`, or None if it has none.

    The types of the other parameters need not exist at run time.
    """
    for parameter in get_parameters(function):
        with suppress(UsageError):
            if is_context_annotation(_resolve_annotation(parameter, function)):
                return parameter.name
    return None


def _resolve_annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Evaluate the strings and forward references in the annotation of `parameter`.

    Raises:
        UsageError: The annotation refers to a name that is neither defined nor importable.
    """
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return Any
    if isinstance(annotation, type) or is_context_annotation(annotation):
        return annotation
    global_names, local_names = _get_namespaces(function)
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    evaluate = partial(get_type_hints, holder, global_names, local_names, include_extras=True)
    try:
        while True:
            try:
                return evaluate()["hint"]
            except NameError as error:
                incomplete = evaluate(format=Format.FORWARDREF)["hint"]
                if is_context_annotation(incomplete):  # The type of `deps` is not needed.
                    return incomplete
                if not error.name or error.name in local_names:
                    raise
                local_names[error.name] = import_type_checking_name(error.name, global_names)
    except (NameError, ImportError) as error:
        raise UsageError(
            f"Cannot resolve the type of `{parameter.name}`: {error}. "
            "Define or import that type at module level, outside `if TYPE_CHECKING:`."
        ) from None


def _get_namespaces(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the global and the local names that the annotations of `function` can refer to."""
    layers = unwrap_callable(function)
    definition = layers[-1]
    module = sys.modules.get(getattr(definition, "__module__", ""))
    global_names = getattr(definition, "__globals__", getattr(module, "__dict__", {}))
    local_names = {item.__name__: item for item in getattr(definition, "__type_params__", ())}
    for layer in layers:
        owner = getattr(layer, "__self__", layer)
        for base in (owner if inspect.isclass(owner) else type(owner)).__mro__:
            for name, member in vars(base).items():
                if inspect.isclass(member):  # A method's annotation can name a nested class.
                    local_names.setdefault(name, member)
    return global_names, local_names


def find_injection_marker(annotation: Any) -> str | None:
    """Return the name of the class with which `annotation` requests another runtime's injection."""
    origin = get_origin(annotation) or annotation
    marker = origin if isinstance(origin, type) else type(origin)
    for base in marker.__mro__:
        if base.__name__ in _INJECTION_MARKERS.get(base.__module__.partition(".")[0], ()):
            return marker.__name__
    return next(filter(None, map(find_injection_marker, get_args(annotation))), None)


def is_context_annotation(annotation: Any) -> bool:
    """Return whether `annotation` is `ToolContext`, in any alias, union or `Annotated`."""
    try:
        annotation = unwrap_type_alias(annotation)
    except NameError:  # `create_schema_adapter` reports an alias of an undefined name.
        return False
    origin = get_origin(annotation) or annotation
    if origin is Annotated or origin is Union:
        return any(map(is_context_annotation, get_args(annotation)))
    return origin is ToolContext
