"""A reply answers the prompt that front ends show first."""

import asyncio

from support.workspace_harness import get_tool_results

from turnkeep import Agent, Deferred, tool
from turnkeep.testing import ScriptedModel, call


async def test_a_reply_answers_the_oldest_prompt_of_concurrent_calls():
    has_asked = asyncio.Event()

    @tool(effect="read")
    async def ask(name: str) -> Deferred:
        if name == "slow":
            await has_asked.wait()
        has_asked.set()
        return Deferred(prompt=name)

    model = ScriptedModel([call("ask", name="slow"), call("ask", name="fast")], "Done.")
    conversation = Agent(model, tools=[ask]).conversation()
    result = await conversation.run("Go.")
    assert [item.prompt for item in result.deferred_calls] == ["fast", "slow"]
    while result.deferred_calls:
        result = await conversation.run(f"For {result.deferred_calls[0].prompt}.")
    assert [item.content for item in get_tool_results(result)] == ["For slow.", "For fast."]
