"""PostgreSQL-specific behavior: leases, network faults, migrations and credentials."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from urllib.parse import quote

import pytest
from msgspec.structs import replace
from support.cluster import execute_sql
from support.entries import (
    KEY,
    create_conversation,
    make_entries,
    make_initial_commit,
    make_summary,
)
from support.lossy_proxy import LossyProxy
from support.polling import async_wait_until

from turnkeep import Agent, events
from turnkeep._internal import json_codec
from turnkeep.errors import (
    ClaimLost,
    ConversationBusy,
    StoreDamaged,
    StoreError,
    StoreTooNew,
    UsageError,
)
from turnkeep.policy.grants import Grant
from turnkeep.stores import open_store
from turnkeep.stores.base import Commit, Key, Spend
from turnkeep.stores.postgres import PostgresStore, schema
from turnkeep.stores.pubsub import JournalAppended, RunEnded, Subscription
from turnkeep.testing import ScriptedModel

services = pytest.mark.services

CLAIM_HOLDER_SCRIPT = """
import asyncio, sys
from turnkeep.stores.base import Commit, Key
from turnkeep.journal.chain import Entry
from turnkeep.stores.postgres import PostgresStore

async def main():
    store = PostgresStore(sys.argv[1], lease_seconds=float(sys.argv[2]))
    claim = await store.claim(Key("", "chat"), create=True)
    print(claim.process, flush=True)
    input()
    try:
        await claim.commit(Commit([Entry(1, bytes(32), b"late")]))
    except Exception as error:
        print(type(error).__name__)

asyncio.run(main())
"""


@pytest.fixture
async def direct_store(database):
    async with PostgresStore(database, lease_seconds=1) as store:
        yield store


@pytest.fixture
async def proxy(postgres):
    async with LossyProxy(postgres.port) as lossy_proxy:
        yield lossy_proxy


@pytest.fixture
async def proxied_store(database, postgres, proxy):
    url = database.replace(str(postgres.port), str(proxy.port))
    async with PostgresStore(url, lease_seconds=1) as store:
        yield store


@pytest.fixture
def start_claim_holder(database):
    """A function that starts a process and returns it with its token.

    The process claims `KEY`, and attempts a commit when it reads a line.
    """
    processes = []

    def start_process(lease_seconds, **env):
        command = [sys.executable, "-c", CLAIM_HOLDER_SCRIPT, database, str(lease_seconds)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | env, **pipes))
        return processes[-1], processes[-1].stdout.readline().strip()

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


async def wait_for_claim(store):
    """Retry claiming `KEY` in `store` until it is free, and return the claim."""

    async def try_claim():
        try:
            return await store.claim(KEY, create=True)
        except ConversationBusy:
            return None

    return await async_wait_until(try_claim)


@services
async def test_a_suspended_writer_is_replaced_and_fenced_but_has_not_exited(
    direct_store, start_claim_holder
):
    process, token = start_claim_holder(1)
    process.send_signal(signal.SIGSTOP)
    claim = await wait_for_claim(direct_store)
    assert not await direct_store.has_exited(token)
    process.send_signal(signal.SIGCONT)
    assert process.communicate("\n")[0] == "ClaimLost\n"
    await claim.commit(make_initial_commit())
    assert await direct_store.read(KEY) == make_entries(1, 1)
    assert await direct_store.has_exited(token)


@services
async def test_a_process_killed_on_this_machine_frees_its_claim_immediately(
    direct_store, start_claim_holder
):
    process, token = start_claim_holder(3600)
    with pytest.raises(ConversationBusy):
        await direct_store.claim(KEY, create=True)
    process.kill()
    process.wait()
    await direct_store.claim(KEY, create=True)
    assert await direct_store.has_exited(token)


@services
async def test_an_expired_lease_on_another_machine_is_not_proof_of_exit(
    direct_store, start_claim_holder, tmp_path
):
    process, token = start_claim_holder(1, TURNKEEP_HOME=str(tmp_path / "elsewhere"))
    process.kill()
    await wait_for_claim(direct_store)
    assert not await direct_store.has_exited(token)
    assert not await direct_store.has_exited("process_unheard_of")


@services
async def test_a_lease_is_renewed_while_a_claim_is_idle(direct_store, proxied_store, database):
    claim = await proxied_store.claim(KEY, create=True)
    [(first,)] = execute_sql(database, "SELECT lease_until FROM turnkeep.runners")
    renewed_query = "SELECT 1 FROM turnkeep.runners WHERE now() > %s AND lease_until > now()"
    await async_wait_until(lambda: execute_sql(database, renewed_query, first))
    await claim.commit(make_initial_commit())


@services
async def test_a_garbage_collected_claim_is_released(direct_store, proxied_store):
    kept_claim = await proxied_store.claim(Key("", "kept"), create=True)
    await proxied_store.claim(KEY, create=True)
    await wait_for_claim(direct_store)
    await kept_claim.commit(make_initial_commit(kept_claim.key))


@services
@pytest.mark.parametrize("release", [False, True])
async def test_a_commit_whose_response_was_lost_is_applied_once(
    direct_store, proxied_store, proxy, release
):
    await direct_store.add_grant(grant := Grant.new("send", where={}, max_uses=1))
    claim = await proxied_store.claim(KEY, create=True)
    proxy.drop_response_to(b"record 2")
    commit = make_initial_commit(records=2, release=release)
    receipt = await claim.commit(replace(commit, grants=[grant.id] * 2, spend=[("a", Spend(1, 1))]))
    assert (proxy.dropped_response_count, list(receipt.refused_grants)) == (1, [1])
    assert await direct_store.read(KEY) == make_entries(1, 2)
    assert ((await direct_store.grants())[0].uses, await direct_store.spent("a")) == (
        1,
        Spend(1, 1),
    )


@services
@pytest.mark.parametrize("release", [False, True])
async def test_a_retried_commit_after_a_takeover_succeeds_only_if_it_released_the_claim(
    direct_store, proxied_store, proxy, release
):
    claim = await proxied_store.claim(KEY, create=True)
    proxy.drop_response_to(b"record 1", then_partition=True)
    commit_future = claim.commit(make_initial_commit(release=release))
    await async_wait_until(lambda: proxy.dropped_response_count)
    successor = await wait_for_claim(direct_store)
    await successor.commit(Commit(make_entries(2, 2)))
    proxy.is_partitioned = False
    if release:
        await commit_future
    else:  # The former writer must not continue and run a tool.
        with pytest.raises(ClaimLost):
            await commit_future
    assert await direct_store.read(KEY) == make_entries(1, 2)


@services
async def test_other_writes_are_idempotent_after_a_lost_response(
    direct_store, proxied_store, proxy
):
    await create_conversation(direct_store)
    proxy.drop_response_to(b"the message")
    assert await proxied_store.post(KEY, "id", b"the message")
    proxy.drop_response_to(b"the passkey")
    assert await proxied_store.put_document("key", "ann", b"the passkey", replace=False)
    proxy.drop_response_to(b"the_tool")
    await proxied_store.add_grant(Grant.new("the_tool", where={}))
    proxy.drop_response_to(b'"make"')
    claim = await proxied_store.claim(KEY, create=False)
    await claim.commit(Commit(make_entries(2, 2)))
    assert proxy.dropped_response_count == 4


@services
async def test_claims_commits_and_subscriptions_survive_a_server_restart(database, postgres):
    # The lease must outlast the server's crash recovery.
    second_store = PostgresStore(database, lease_seconds=600)
    async with PostgresStore(database) as writer, second_store:
        claim = await writer.claim(KEY, create=True)
        await claim.commit(make_initial_commit(release=False))
        async with Subscription(second_store.news, KEY) as updates:
            execute_sql(database, "UPDATE turnkeep.runners SET lease_until = now()")
            postgres.crash()
            commit_future = claim.commit(Commit(make_entries(2, 2)))
            postgres.start()
            with pytest.raises(ConversationBusy):
                await second_store.claim(KEY, create=False)
            await commit_future
            async for update in updates:
                if update == JournalAppended(2):
                    break
                writer.news.publish_append(KEY, 2)
        assert await second_store.read(KEY) == make_entries(1, 2)


@services
async def test_an_outage_beyond_retry_seconds_raises_and_the_claim_is_freed_later(
    database, direct_store, postgres, proxy
):
    url = database.replace(str(postgres.port), str(proxy.port))
    async with PostgresStore(url, retry_seconds=0.2) as store:
        claim = await store.claim(KEY, create=True)
        proxy.start_partition()
        with pytest.raises(StoreError, match="Cannot use the store"):
            await claim.commit(make_initial_commit())
        await claim.release()
        proxy.is_partitioned = False
        await create_conversation(store, Key("", "another"))
        await wait_for_claim(direct_store)


@services
async def test_one_invalid_commit_does_not_fail_its_batch(direct_store):
    claims = [await direct_store.claim(Key("", str(number)), create=True) for number in range(20)]
    commits = [make_initial_commit(claim.key) for claim in claims]
    commits[10].entries *= 2
    commit_futures = [claim.commit(commit) for claim, commit in zip(claims, commits, strict=True)]
    outcomes = await asyncio.gather(*commit_futures, return_exceptions=True)
    assert [n for n, outcome in enumerate(outcomes) if isinstance(outcome, StoreError)] == [10]
    assert len(await direct_store.summaries()) == 19


@services
async def test_subscribers_in_another_process_receive_updates_intact_and_in_order(
    direct_store, proxied_store
):
    sent = [
        *[events.TextDelta("same")] * 3,
        events.TextDelta("nul\0 lone\ud800\n" + "é" * 30_000),
        events.DelegateEvent("call", ("a", "b"), events.ToolCallStarted("c", "send", {"n": 1})),
        JournalAppended(7),
    ]
    async with (
        Subscription(proxied_store.news, KEY) as remote_updates,
        Subscription(direct_store.news, KEY) as local_updates,
    ):
        direct_store.news.publish_update(Key("another owner", KEY.id), events.TextDelta("private"))
        for update in [*sent, JournalAppended(8)]:
            direct_store.news.publish_update(KEY, update)
        for updates in (remote_updates, local_updates):
            received = []
            while (update := await anext(updates)) != JournalAppended(8):
                received += [update] if update != JournalAppended() else []
            assert received == sent


@services
async def test_a_truncated_journal_raises_store_damaged(direct_store, database):
    await create_conversation(direct_store, records=3)
    execute_sql(database, "DELETE FROM turnkeep.records WHERE position = 3")
    for operation in (direct_store.read(KEY), direct_store.claim(KEY, create=False)):
        with pytest.raises(StoreDamaged, match="records 3 to 3 were removed"):
            await operation
    await direct_store.delete(KEY)


@services
async def test_concurrently_opened_stores_migrate_once_and_keep_the_data(database, monkeypatch):
    async def run_on_concurrent_stores(operation):
        stores = [PostgresStore(database) for _ in range(4)]
        await asyncio.gather(*(operation(store, str(n)) for n, store in enumerate(stores)))
        for store in stores:
            await store.aclose()

    async def assert_data_kept(store, name):
        assert await store.read(Key("", name)) == make_entries(1, 1)

    await run_on_concurrent_stores(lambda store, name: create_conversation(store, Key("", name)))
    new_migrations = [*schema.MIGRATIONS, "ALTER TABLE turnkeep.records ADD COLUMN later integer"]
    monkeypatch.setattr(schema, "MIGRATIONS", new_migrations)
    await run_on_concurrent_stores(assert_data_kept)
    assert execute_sql(database, "SELECT version FROM turnkeep.format") == [(len(new_migrations),)]
    assert execute_sql(database, "SELECT count(*), count(later) FROM turnkeep.records") == [(4, 0)]


@services
async def test_a_schema_1_store_keeps_its_paused_conversations_and_accepts_commits(
    direct_store, database
):
    [first] = make_entries(1, 1)
    paused_summary = json_codec.encode_json(make_summary(status="paused"))
    execute_sql(
        database,
        f"""CREATE SCHEMA turnkeep; {schema.MIGRATIONS[0]}; UPDATE turnkeep.format SET version = 1;
        INSERT INTO turnkeep.conversations (owner, id, records, status, summary)
        VALUES ('', 'chat', 1, 'paused', '\\x{paused_summary.hex()}');
        INSERT INTO turnkeep.records
        VALUES (1, 1, '\\x{first.hash.hex()}', '\\x{first.body.hex()}')""",
    )
    assert await direct_store.summaries(asking=True) == [make_summary(status="paused", cursor=1)]
    claim = await direct_store.claim(KEY, create=False)
    await claim.commit(Commit(make_entries(2, 2), make_summary(records=2), release=True))
    assert (await direct_store.read(KEY), await direct_store.summaries(asking=True)) == (
        make_entries(1, 2),
        [],
    )


@services
async def test_a_failed_migration_changes_nothing(direct_store, database, monkeypatch):
    await create_conversation(direct_store)
    with monkeypatch.context() as patch:
        broken_migrations = [*schema.MIGRATIONS, "DELETE FROM turnkeep.records", "SELECT 1 / 0"]
        patch.setattr(schema, "MIGRATIONS", broken_migrations)
        with pytest.raises(StoreError, match="division by zero"):
            await PostgresStore(database).read(KEY)
    assert await PostgresStore(database).read(KEY) == make_entries(1, 1)


@services
async def test_a_newer_format_is_rejected_and_left_unchanged(direct_store, database):
    await create_conversation(direct_store)
    execute_sql(database, "UPDATE turnkeep.format SET version = 99")
    with pytest.raises(StoreTooNew, match="format 99"):
        await PostgresStore(database).delete(KEY)
    assert execute_sql(database, "SELECT version FROM turnkeep.format, turnkeep.records") == [(99,)]


@services
async def test_another_programs_schema_is_rejected(database):
    execute_sql(database, "CREATE SCHEMA turnkeep; CREATE TABLE turnkeep.records (theirs text)")
    with pytest.raises(StoreError, match="another program"):
        await PostgresStore(database).summaries()


@services
async def test_a_store_that_is_never_closed_leaves_no_thread_or_connection(database):
    initial_threads = set(threading.enumerate())
    agent = Agent(ScriptedModel("hi"), store=database)
    assert (await agent.conversation("chat").run("hello")).output == "hi"
    del agent
    connections_query = (
        "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND application_name = 'turnkeep'"
    )

    def is_cleaned_up():
        gc.collect()
        store_threads = [
            thread
            for thread in set(threading.enumerate()) - initial_threads
            if thread.name == "turnkeep-postgres"
        ]
        return not store_threads and not execute_sql(
            database, connections_query, database.rpartition("/")[2]
        )

    await async_wait_until(is_cleaned_up, 20)


@services
def test_a_script_that_never_closes_the_store_exits_cleanly_and_records_its_exit(database):
    script = (
        "import sys; from turnkeep import Agent; from turnkeep.testing import ScriptedModel\n"
        "agent = Agent(ScriptedModel('hi'), store=sys.argv[1]); print(agent.run_sync('a').output)"
    )
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", script, database]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "hi\n", "")
    assert execute_sql(database, "SELECT exited FROM turnkeep.runners") == [(True,)]


@services
async def test_a_process_that_ends_without_recording_its_exit_is_proven_to_have_exited(
    direct_store, database
):
    script = (
        "import asyncio, sys; from turnkeep.stores import Key, open_store\n"
        "async def claim(): return await open_store(sys.argv[1]).claim(Key('', 'c'), create=True)\n"
        "held_claim = asyncio.run(claim()); print(held_claim.process)"
    )
    token = subprocess.check_output([sys.executable, "-c", script, database], text=True).strip()
    assert await direct_store.has_exited(token)


@services
@pytest.mark.parametrize("url_template", ["nobody:hunter2@{}/none", "{}/none?password=hunter2"])
async def test_a_refused_connection_names_the_store_but_not_the_password(postgres, url_template):
    store = open_store("postgres://" + url_template.format(f"127.0.0.1:{postgres.port}"))
    with pytest.raises(StoreError, match=f"{postgres.port}/none.*does not exist") as raised:
        await store.summaries()
    assert "hunter2" not in repr(store) + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("password", ["hunter2%zz", "a@hunter2", "a/hunter2", "hunter2%00"])
def test_the_error_for_a_malformed_url_omits_the_password(password):
    with pytest.raises(UsageError, match="percent-encode") as raised:
        open_store(f"postgresql://ann:{password}@127.0.0.1/db")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://ann:hunter2/db",
        "postgresql://127.0.0.1:1?password=a@hunter2",
        "postgresql:/ann:hunter2@127.0.0.1/db",
        "host=127.0.0.1 user=ann password=hunter2",
        "ann:hunter2@127.0.0.1/db?proxy=http://127.0.0.1",
    ],
)
def test_a_mistyped_address_is_rejected_without_exposing_the_password(address):
    with pytest.raises(UsageError, match="postgresql://") as raised:
        open_store(address)
    assert "hunter2" not in str(raised.value)


@services
async def test_an_unprivileged_role_authenticates_without_exposing_its_password(
    database, monkeypatch, caplog, tmp_path
):
    password = "hunter2 @/?%:é"
    name = database.rpartition("/")[2]
    execute_sql(database, f"CREATE ROLE ann LOGIN PASSWORD '{password}'")
    execute_sql(database, f"GRANT CREATE ON DATABASE {name} TO ann")
    caplog.set_level("DEBUG")
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "absent"))

    async def run_turn(credentials):
        url = database.replace("//postgres@", f"//{credentials}@")
        async with Agent(ScriptedModel("Hello."), store=url) as agent:
            return (await agent.run("Hi")).output

    assert await run_turn(f"ann:{quote(password, safe='')}") == "Hello."
    monkeypatch.delenv("PGPASSWORD", raising=False)
    for credentials, expected_message in [
        ("ann:hunter2", "authentication failed"),
        ("ann", "no password"),
    ]:
        with pytest.raises(StoreError, match=expected_message) as raised:
            await run_turn(credentials)
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    monkeypatch.setenv("PGPASSWORD", password)
    assert await run_turn("ann") == "Hello."
    assert "hunter2" not in caplog.text


@services
async def test_the_process_lock_file_is_in_a_private_turnkeep_home(
    direct_store, monkeypatch, tmp_path
):
    monkeypatch.setenv("TURNKEEP_HOME", str(home := tmp_path / "home"))
    claim = await direct_store.claim(KEY, create=True)
    assert [file.name for file in home.glob("processes/*/*")] == [claim.process]
    assert home.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("lease_seconds", 0), ("lease_seconds", None), ("retry_seconds", -1), ("pool_size", 0)],
)
def test_an_invalid_setting_is_rejected_with_its_name_and_value(parameter, value):
    with pytest.raises(UsageError, match=f"{parameter} must be .*, got {value}"):
        PostgresStore("postgresql://127.0.0.1/db", **{parameter: value})


def test_updates_keep_their_released_notification_tags():
    assert json_codec.encode_json(JournalAppended(3)) == b'{"type":"Grew","position":3}'
    assert json_codec.encode_json(RunEnded()) == b'{"type":"Rested","error":""}'
