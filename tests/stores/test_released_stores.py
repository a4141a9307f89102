"""A store of each released format and schema must open and resume in every later version."""

import random
import shutil
from pathlib import Path
from typing import get_args

import pytest
from support.released_store import SIGNING_KEY, make_agent

from turnkeep import Agent, Media
from turnkeep.errors import StoreError, TurnkeepError
from turnkeep.journal import chain, records
from turnkeep.journal.seals import verify_journal
from turnkeep.messages import describe_pairing_error
from turnkeep.stores.base import Commit
from turnkeep.testing import ScriptedModel

FIXTURE_DIRECTORY = Path(__file__).with_name("released")
FORMAT_1_FIXTURE = FIXTURE_DIRECTORY / "format-1-schema-2.sqlite"


@pytest.mark.parametrize(
    "fixture_path", sorted(FIXTURE_DIRECTORY.glob("*.sqlite")), ids=lambda path: path.stem
)
async def test_a_released_store_opens_verifies_and_resumes(fixture_path, tmp_path):
    refunds = []
    model = ScriptedModel("refunded", "done")
    async with make_agent(shutil.copy(fixture_path, tmp_path), model, refunds) as agent:
        (summary,) = await agent.pending()
        chat = agent.conversation(summary.id, owner=summary.owner)
        await chat.verify()
        messages = await chat.messages()
        assert messages[1].parts[1] == Media.from_bytes(b"png", "image/png")
        assert any(
            tool_result.content.startswith("\x00\ud800")
            for message in messages
            for tool_result in message.tool_results
        )
        result = await chat.resume([summary.waiting[0].approve()])
        assert (result.output, refunds) == ("done", [250])
        assert describe_pairing_error(await chat.messages()) is None
        assert [(grant.tool, grant.uses) for grant in await agent.store.grants()] == [("send", 1)]
        await chat.verify()


@pytest.fixture
async def entries(tmp_path):
    async with Agent(ScriptedModel(), store=shutil.copy(FORMAT_1_FIXTURE, tmp_path)) as agent:
        return await agent.store.read(("tenant", "kept"))


def test_the_fixture_contains_every_record_type_of_its_release(entries):
    assert {type(chain.decode_entry(entry)) for entry in entries} == set(
        get_args(records.AnyRecord)
    ) - {
        records.ApprovalRevoked,
        records.PlanMade,
        records.SourceVouched,
        records.Restored,
        records.TurnsReplaced,
        records.ResultDelivered,
        records.FormAnswered,
        records.WebSearched,
        records.DeliveryRefused,
        records.ToolStateChanged,
    }


async def test_a_journal_with_corrupted_records_is_rejected_with_a_turnkeep_error(entries):
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(150):
        bodies = [entry.body for entry in entries]
        index = rng.randrange(len(bodies))
        other_body = rng.choice(bodies)
        split_offset = rng.randrange(len(bodies[index]))
        bodies[index : index + 1] = rng.choice(
            [
                [],
                [other_body],
                [other_body, bodies[index]],
                [bodies[index][:split_offset] + other_body[rng.randrange(len(other_body)) :]],
            ]
        )
        rehashed = []
        for position, body in enumerate(bodies, 1):
            previous_hash = rehashed[-1].hash if rehashed else chain.GENESIS_HASH
            rehashed.append(
                chain.Entry(position, chain.sha256(previous_hash + body).digest(), body)
            )
        if rehashed == entries:
            continue
        with pytest.raises(TurnkeepError):
            verify_journal(
                rehashed, SIGNING_KEY.public_key, head=f"{len(entries)}:{entries[-1].hash.hex()}"
            )
        agent = Agent(ScriptedModel())
        claim = await agent.store.claim(("tenant", "kept"), create=True)
        await claim.commit(Commit(rehashed, release=True))
        try:
            await agent.conversation("kept", owner="tenant").messages()
        except StoreError:
            rejected_count += 1
    assert rejected_count > 50
