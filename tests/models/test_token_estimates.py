"""Token estimates for text that is not in the Latin alphabet."""

from support.model_server import DONE, Reply, make_delta_chunk

from turnkeep import Agent, Model, events
from turnkeep.interchange import from_openai
from turnkeep.testing import ScriptedModel

# Public tokenizers give Chinese, Japanese and Korean from 0.6 to 0.9 tokens a character.
JAPANESE = "請求書の支払い期限を確認して、担当者に連絡してください。" * 10


async def test_a_missing_token_count_is_not_underestimated(serve):
    server = serve(Reply([make_delta_chunk("stop", content=JAPANESE), DONE]))
    usage = (await Agent(Model("vllm:m", base_url=server.url)).run(JAPANESE)).usage
    assert usage.estimated
    assert 0.6 < usage.input_tokens / len(JAPANESE) < 0.9
    assert 0.6 < usage.output_tokens / len(JAPANESE) < 0.9


async def test_a_history_that_exceeds_the_window_is_compacted_before_any_count_is_reported():
    exchange = [{"role": role, "content": JAPANESE} for role in ("user", "assistant")]
    model = ScriptedModel(then="Done.", context_window=4000)
    conversation = Agent(model).conversation()
    await conversation.add_history(from_openai(exchange * 15))
    assert events.ContextCompacted in [type(event) async for event in conversation.stream("Go.")]
    assert sum(len(message.text) for message in model.requests[-1].messages) * 0.9 < 4000
