"""Tool parameters that are annotated with `type` aliases, deferred annotations and lazy imports."""

from dataclasses import dataclass
from typing import Annotated

import pydantic
import pytest

from turnkeep import Agent, ToolContext, tool
from turnkeep.errors import UsageError
from turnkeep.testing import ScriptedModel, call


@dataclass
class Circle:
    radius: int


@dataclass
class Square:
    side: int


class Order(pydantic.BaseModel):
    quantity: int


type City = Annotated[str, "The name of a city."]
type Destination = City
type Positive = Annotated[int, pydantic.Field(gt=0)]
type Shape = Circle | Square
type OrderAlias = Order
type Batch[T] = list[T]
type Swapped[K, V] = dict[V, K]
type Identity[T] = T
type NestedIntegers = int | list[NestedIntegers]
type Context = ToolContext[str]
type GenericContext[T] = ToolContext[T]
type Dangling = Undefined  # noqa: F821


def make_repr_tool(annotation):
    """Return a tool with one parameter of type `annotation`, which returns the value's repr."""

    def describe(value: annotation):
        return repr(value)

    return tool(describe)


async def run_call(tool_under_test, **args):
    """Run one call of `tool_under_test` through an agent, and return its `ToolResult`."""
    model = ScriptedModel(call(tool_under_test.name, **args), "done")
    result = await Agent(model, tools=[tool_under_test]).run("go", deps="the deps")
    return result.messages[2].tool_results[0]


@pytest.mark.parametrize(
    ("alias", "expanded"),
    [
        (City, Annotated[str, "The name of a city."]),
        (Destination, Annotated[str, "The name of a city."]),
        (Identity[City], Annotated[str, "The name of a city."]),
        (Positive, Annotated[int, pydantic.Field(gt=0)]),
        (Shape, Circle | Square),
        (OrderAlias, Order),
        (Batch[Shape], list[Circle | Square]),
        (Swapped[int, str], dict[str, int]),
    ],
    ids=str,
)
def test_an_alias_has_the_schema_of_its_value(alias, expanded):
    assert make_repr_tool(alias).definition == make_repr_tool(expanded).definition


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Shape, {"side": 2}, Square(2)),
        (Batch[Shape], [{"radius": 1}, {"side": 2}], [Circle(1), Square(2)]),
        (Shape | None, {"side": 2}, Square(2)),
        (list[OrderAlias], [{"quantity": 3}], [Order(quantity=3)]),
        (NestedIntegers, [1, [2, []]], [1, [2, []]]),
    ],
    ids=str,
)
async def test_an_aliased_argument_is_converted_to_its_type(annotation, value, expected):
    assert (await run_call(make_repr_tool(annotation), value=value)).content == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (Positive, 1, 0),
        (Positive | None, 1, 0),
        (list[Positive], [1], [0]),
        (Batch[Positive], [1], [0]),
        (NestedIntegers, [[1]], [["x"]]),
    ],
    ids=str,
)
async def test_a_constraint_inside_an_alias_is_enforced(annotation, valid, invalid):
    describe = make_repr_tool(annotation)
    assert (await run_call(describe, value=valid)).outcome == "ran"
    assert (await run_call(describe, value=invalid)).outcome == "failed"


@pytest.mark.parametrize(
    "annotation",
    [
        Context,
        GenericContext[str],
        Context | None,
        Annotated[Context, "The context."] | None,
        Annotated[Context | None, "The context."],
    ],
    ids=str,
)
async def test_an_aliased_context_is_injected_and_hidden_from_the_model(annotation):
    @tool
    def get_deps(context: annotation):
        return context.deps

    assert get_deps.definition.parameters["properties"] == {}
    assert (await run_call(get_deps)).content == "the deps"


async def test_return_and_deps_types_need_not_exist_at_run_time():
    @tool
    def get_side(context: ToolContext[Undefined], square: Square) -> Undefined:  # noqa: F821
        return f"{context.deps} {square.side}"

    assert (await run_call(get_side, square={"side": 2})).content == "the deps 2"


@pytest.mark.parametrize("return_type", ["str", "Undefined"])
@pytest.mark.parametrize("parameter_type", ["date", "'date'"])
async def test_a_lazily_imported_parameter_type_is_resolved(parameter_type, return_type):
    namespace = {}
    source = f"""
lazy from datetime import date
def get_year(day: {parameter_type}) -> {return_type}:
    return day.year
"""
    exec(source, namespace)
    assert (await run_call(tool(namespace["get_year"]), day="2020-01-02")).content == "2020"


def take_undefined(value: Undefined): ...  # noqa: F821
def take_undefined_list(value: list[Undefined]): ...  # noqa: F821
def take_dangling_alias(value: Dangling): ...
def take_quoted_dangling_alias(value: "Dangling"): ...  # noqa: UP037


@pytest.mark.parametrize(
    "function",
    [take_undefined, take_undefined_list, take_dangling_alias, take_quoted_dangling_alias],
)
def test_an_undefined_parameter_type_raises_a_usage_error(function):
    with pytest.raises(UsageError, match=f"{function.__name__}.*name 'Undefined' is not defined"):
        tool(function)
