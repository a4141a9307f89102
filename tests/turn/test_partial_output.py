import json

import pytest
from pydantic import BaseModel

from turnkeep import Agent, Verdict, events
from turnkeep.testing import ScriptedModel


class Invoice(BaseModel):
    customer: str
    cents: int
    lines: list[str] = []


async def collect_values(text, output=Invoice, *, fragment_size=1, **options):
    fragments = [text[i : i + fragment_size] for i in range(0, len(text), fragment_size)]
    agent = Agent(ScriptedModel(fragments), output=output, **options)
    stream = [event async for event in agent.stream("Extract it")]
    assert stream[-1].result.status == "completed"
    return [event.value for event in stream if isinstance(event, events.PartialOutput)]


@pytest.mark.parametrize("template", ["{}", "```json\n{}\n```", " \n{}", "Here:\n```JSON\n{}\n```"])
async def test_an_answer_grows_and_never_shows_part_of_a_number(template):
    answer = {"customer": "Zoë 😀", "cents": 1250, "lines": ["a", "b"]}
    values = await collect_values(template.format(json.dumps(answer)))
    assert {"customer": "Zo"} in values and values[-1] == answer
    assert {value["cents"] for value in values if "cents" in value} == {1250}


async def test_a_string_that_ends_with_a_digit_never_shrinks():
    values = await collect_values('{"value": ["e12"]}', list[str])
    assert values == [[], [""], ["e"], ["e1"], ["e12"]]


async def test_a_list_is_streamed_without_its_wrapper():
    values = await collect_values('{"value": [1, 22, 333]}', list[int])
    assert values == [[], [1], [1, 22], [1, 22, 333]]


async def test_the_total_size_of_the_events_is_linear_in_the_answer():
    text = json.dumps({"customer": "A", "cents": 1, "lines": [f"line {n}" for n in range(3000)]})
    values = await collect_values(text, fragment_size=8)
    assert values[-1] == json.loads(text)
    assert sum(len(json.dumps(value)) for value in values) < 40 * len(text)


@pytest.mark.parametrize("stage", ["turn_review", "terminal_review"])
async def test_a_review_holds_back_the_partial_answer(stage):
    text = '{"customer": "A", "cents": 1}'
    assert await collect_values(text)
    assert not await collect_values(text, **{stage: lambda request: Verdict.approve()})


async def test_a_text_answer_has_no_partial_output():
    assert not await collect_values('{"customer": "A"}', str)
