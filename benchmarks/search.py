"""The latency of a search among 100,000 conversations, over HTTP.

Usage: python benchmarks/search.py [sqlite] [postgres]. The conversations are summaries with
one-record journals, which a search does not read. Half belong to one owner, half are paused on a
timer, and a fifth were updated long after their creation. PostgreSQL has its default settings.
Each figure is the median of the slowest sort order.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import httpx
from support.cluster import PostgresServer, execute_sql
from support.entries import make_entries
from support.http_server import TOKEN, build_auth_headers, serve_app

from turnkeep import Agent
from turnkeep.decisions import DeferredCall, PendingApproval, Question
from turnkeep.server import Service
from turnkeep.stores import Store, Summary
from turnkeep.stores.base import Commit
from turnkeep.testing import ScriptedModel

CONVERSATION_COUNT = 100_000
SAMPLE_COUNT = 5
PAGE_SIZE = 50
START_TIME = 1_790_000_000.0
SORT_ORDERS = ("newest", "oldest", "recently_updated", "least_recently_updated")
CASES: dict[str, dict[str, Any]] = {
    "No filter": {},
    "A common word": {"search": "ORDER"},
    "One letter": {"search": "e"},
    "One absent letter": {"search": "ж"},
    "A rare word": {"search": "MÜNCHEN"},
    "An absent phrase": {"search": "the order that nobody made"},
    "Part of an id": {"search": "chat_0001869"},
    "A key": {"key": "invoice-70000"},
    "A rare tool": {"tool": "wire"},
    "A small owner": {"owner": "tenant 7"},
    "One day": {"created_since": START_TIME + 86_400, "created_before": START_TIME + 172_800},
    "Approvals among 50,000 timers": {"wait": "approval"},
    "An absent kind of wait": {"wait": "result"},
    "The large owner, a status, a tool and a rare word": {
        "owner": "large",
        "status": "completed",
        "tool": "look_up",
        "agent": "shop",
        "search": "münchen",
    },
}


def build_summary(index: int, rng: random.Random, words: list[str]) -> Summary:
    """Return the summary of conversation number `index`, with a title from `words`."""
    wait_fields = (f"question_{index}", f"call_{index}")
    waiting: tuple[Question, ...] = ()
    if index % 5000 == 1:
        waiting = (PendingApproval(*wait_fields, "wire", {"cents": index}, "It needs approval."),)
    elif index % 2:
        waiting = (DeferredCall(*wait_fields, "sleep", {"days": 30}, "A timer.", is_timer=True),)
    title_prefix = "München" if index % 20_000 == 4 else "Order" if index % 3 else ""
    created_at = START_TIME + 60 * index
    return Summary(
        id=f"chat_{index:08x}{rng.randbytes(4).hex()}",
        owner="large" if index % 4 < 2 else f"tenant {index % 499}",
        status="paused" if waiting else "completed",
        agent="shop",
        title=" ".join([title_prefix, *rng.choices(words, k=16)]).strip()[:80],
        created_at=created_at,
        updated_at=created_at + (rng.uniform(0, 3e6) if index % 5 == 0 else 5),
        records=1,
        waiting=waiting,
        tools=("look_up", *(question.tool for question in waiting)),
        idempotency_key=f"invoice-{index}",
    )


async def fill_store(store: Store, location: str) -> None:
    """Add `CONVERSATION_COUNT` conversations to `store`, which is at `location`."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmf", k=rng.randint(2, 9))) for _ in range(3000)]

    async def add_conversation(summary: Summary) -> None:
        claim = await store.claim(summary.key, create=True)
        keys = [summary.idempotency_key or ""]
        await claim.commit(Commit(make_entries(1, 1), summary, release=True, idempotency_keys=keys))

    for indexes in itertools.batched(range(CONVERSATION_COUNT), 1000, strict=True):
        await asyncio.gather(*(add_conversation(build_summary(i, rng, words)) for i in indexes))
        if indexes[0] == 0 and location.startswith("postgresql:"):
            execute_sql(location, "ANALYZE")  # Autovacuum would do it only after a minute.


async def measure_milliseconds(run_search: Any) -> float:
    """Return the median duration of `SAMPLE_COUNT` calls of the async function `run_search`."""
    durations = []
    for _ in range(SAMPLE_COUNT):
        start_time = time.perf_counter()
        await run_search()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) * 1000


async def measure_store(name: str, location: str) -> None:
    """Print each case's latency on the store at `location`, in its slowest sort order."""
    agent = Agent(ScriptedModel(), name="shop", store=location)
    await fill_store(agent.store, location)
    print(f"\n| {name}: search | Results | ms |\n|---|---|---|")
    async with (
        serve_app(Service(agent, token=TOKEN)) as url,
        httpx.AsyncClient(headers=build_auth_headers(), trust_env=False) as client,
    ):
        for label, filters in CASES.items():
            durations = []
            for sort in SORT_ORDERS:
                parameters = filters | {"sort": sort, "limit": PAGE_SIZE}
                request = partial(client.get, f"{url}/api/conversations", params=parameters)
                items = (await request()).raise_for_status().json()["items"]
                durations.append(await measure_milliseconds(request))
            print(f"| {label} | {len(items)} | {max(durations):.1f} |", flush=True)


def main() -> None:
    for name in sys.argv[1:] or ["sqlite", "postgres"]:
        with ExitStack() as stack:
            if name == "postgres":
                location = stack.enter_context(PostgresServer()).create_database()
            else:
                location = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
            asyncio.run(measure_store(name, location))


if __name__ == "__main__":
    main()
