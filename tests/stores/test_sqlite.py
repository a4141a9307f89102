"""SQLite-specific behavior: migrations, lock files and batched transactions."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.entries import KEY, create_conversation, make_entries, make_initial_commit

from turnkeep.errors import ClaimLost, ConversationBusy, StoreDamaged, StoreError
from turnkeep.stores import open_store
from turnkeep.stores.base import Commit, Key, Spend
from turnkeep.stores.sqlite import schema

SCHEMA_1_FIXTURE = Path(__file__).parent / "released" / "format-1.sqlite"


def dump_database(path):
    with closing(sqlite3.connect(path)) as db:
        return [*db.iterdump(), *db.execute("PRAGMA user_version")]


async def list_asking_ids(path):
    async with open_store(path) as store:
        return [summary.id for summary in await store.summaries(asking=True)]


async def test_concurrently_opened_stores_migrate_once_and_keep_paused_conversations(tmp_path):
    path = shutil.copy(SCHEMA_1_FIXTURE, tmp_path)
    assert dump_database(path)[-1] == (1,)
    assert await asyncio.gather(*(list_asking_ids(path) for _ in range(4))) == [["kept"]] * 4


async def test_a_writer_that_is_no_longer_the_holder_is_fenced_out(tmp_path):
    async with open_store(tmp_path / "db") as first, open_store(tmp_path / "db") as second:
        former_claim = await first.claim(KEY, create=True)
        with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
            connection.execute("UPDATE conversations SET holder = NULL")
        current_claim = await second.claim(KEY, create=True)
        with pytest.raises(ClaimLost):
            await former_claim.commit(make_initial_commit(records=2))
        await former_claim.release()
        await current_claim.commit(make_initial_commit())
        assert await first.read(KEY) == make_entries(1, 1)


async def run_in_one_batch(store, submit_operations):
    """Return the outcomes of `submit_operations`, queued while the database is write-locked."""
    with closing(sqlite3.connect(store.path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        blocked_claim = store.claim(Key("", "blocked"), create=True)
        await asyncio.sleep(0.02)
        futures = submit_operations()
    await (await blocked_claim).release()
    return await asyncio.gather(*futures, return_exceptions=True)


async def test_an_invalid_commit_is_rolled_back_without_failing_its_batch(tmp_path):
    keys = bad_key, _, retained_key = [Key("", name) for name in ("bad", "released", "retained")]
    async with open_store(tmp_path / "db") as store:
        claims = {key: await store.claim(key, create=True) for key in keys}
        commits = {key: make_initial_commit(key, release=key != retained_key) for key in keys}
        for commit in commits.values():
            commit.spend.append(("job", Spend(1)))
        commits[bad_key].entries *= 2

        def submit_operations():
            writes = [claims[key].commit(commits[key]) for key in keys]
            return [*writes, *(store.claim(key, create=True) for key in keys)]

        error, _, _, *claim_outcomes = await run_in_one_batch(store, submit_operations)
        assert (type(error), await store.summary(bad_key)) == (StoreError, None)
        assert [type(outcome) is ConversationBusy for outcome in claim_outcomes] == [
            True,
            False,
            True,
        ]
        assert (claim_outcomes[1].entries, await store.spent("job")) == (
            make_entries(1, 1),
            Spend(2),
        )
        await claims[bad_key].commit(make_initial_commit(bad_key))
        await claims[retained_key].commit(Commit(make_entries(2, 2), release=True))
        await claim_outcomes[1].commit(Commit(make_entries(2, 2), release=True))


async def test_a_damaged_page_fails_only_the_conversation_that_is_on_it(tmp_path):
    bad_key = Key("", "bad")
    new_key = Key("", "new")
    async with open_store(path := tmp_path / "db") as store:
        await create_conversation(store)
        commit = make_initial_commit(bad_key)
        commit.entries = make_entries(1, 1, b"Z" * 40_000)
        await (await store.claim(bad_key, create=True)).commit(commit)
    data = bytearray(path.read_bytes())
    page_offset = next(
        offset
        for offset in range(0, len(data), 4096)
        if data[offset + 4 : offset + 4096] == b"Z" * 4092
    )
    data[page_offset : page_offset + 4] = b"\x7f" * 4
    path.write_bytes(data)
    async with open_store(path) as store:
        claim = await store.claim(KEY, create=False)

        def submit_operations():
            final_commit = claim.commit(Commit(make_entries(2, 2), release=True))
            return [final_commit, *(store.claim(key, create=True) for key in (new_key, bad_key))]

        _, new_claim, error = await run_in_one_batch(store, submit_operations)
        assert (type(error), await store.read(KEY)) == (StoreDamaged, make_entries(1, 2))
        await new_claim.commit(make_initial_commit(new_key))


async def test_a_failed_migration_changes_nothing(tmp_path, monkeypatch):
    original_dump = dump_database(path := shutil.copy(SCHEMA_1_FIXTURE, tmp_path))
    broken_migrations = [*schema.MIGRATIONS, "DELETE FROM records; SELECT nonsense"]
    monkeypatch.setattr(schema, "MIGRATIONS", broken_migrations)
    with pytest.raises(StoreError, match="nonsense"):
        await list_asking_ids(path)
    assert dump_database(path) == original_dump


async def test_a_commit_flushes_the_drive_cache_on_macos(tmp_path, monkeypatch):
    connections = {}
    connect = sqlite3.connect

    def record_connection(path, **options):
        connections[str(path)] = connect(path, **options)
        return connections[str(path)]

    monkeypatch.setattr(sqlite3, "connect", record_connection)
    path = tmp_path / "journal.db"
    async with open_store(path) as store:
        await create_conversation(store)
        assert connections[str(path)].execute("PRAGMA fullfsync").fetchall() == [(1,)]
