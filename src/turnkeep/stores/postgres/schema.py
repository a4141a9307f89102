"""The database schema `turnkeep`: its migrations, its SQL functions, and its string encodings.

Never edit a released migration. The functions are replaced only after a migration, so a change to
the logic of one needs a new migration too, even an empty one.
"""

from hashlib import sha256
from typing import Any

import psycopg

from turnkeep.errors import StoreError
from turnkeep.stores.sql import ASKING_CONDITION, check_schema_version

type Connection = psycopg.Connection[tuple[Any, ...]]

_MIGRATION_LOCK = 0x544B4550
_MAX_NAME_BYTES = 600

_CREATE_TABLES = """
CREATE TABLE turnkeep.format (version integer NOT NULL, id uuid NOT NULL);
INSERT INTO turnkeep.format VALUES (0, gen_random_uuid());

CREATE TABLE turnkeep.runners (
    token text PRIMARY KEY, lease_until timestamptz NOT NULL,
    exited boolean NOT NULL DEFAULT false);

CREATE TABLE turnkeep.conversations (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL,
    holder text, epoch bigint,
    last_commit integer NOT NULL DEFAULT 0, last_refused integer[] NOT NULL DEFAULT '{}',
    records integer NOT NULL DEFAULT 0, status text, wake_at double precision, summary bytea,
    UNIQUE (owner, id)) WITH (fillfactor = 70);
CREATE SEQUENCE turnkeep.epochs;
CREATE INDEX ON turnkeep.conversations (owner, number);
CREATE INDEX ON turnkeep.conversations (status, number);
CREATE INDEX ON turnkeep.conversations (holder) WHERE holder IS NOT NULL;
CREATE INDEX ON turnkeep.conversations (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE turnkeep.records (
    conversation bigint, position integer, hash bytea NOT NULL, body bytea NOT NULL,
    PRIMARY KEY (conversation, position));

-- `attempt`, here and below, lets an insert whose answer was lost recognise its own row.
CREATE TABLE turnkeep.mail (
    conversation bigint, name text, id bytea NOT NULL, letter bytea, attempt text NOT NULL,
    arrival bigint GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (conversation, name));
CREATE INDEX ON turnkeep.mail (conversation) WHERE letter IS NOT NULL;

CREATE TABLE turnkeep.grants (
    id text PRIMARY KEY, owner text NOT NULL, tool text NOT NULL, body bytea NOT NULL,
    expires_at double precision NOT NULL, max_uses numeric, uses bigint NOT NULL,
    revoked boolean NOT NULL, attempt text NOT NULL, arrival bigint GENERATED ALWAYS AS IDENTITY);
CREATE INDEX ON turnkeep.grants (owner, tool);

CREATE TABLE turnkeep.budgets (
    name text PRIMARY KEY, id bytea NOT NULL, tokens bigint NOT NULL,
    cost double precision NOT NULL);

CREATE TABLE turnkeep.documents (
    kind text, name text, kind_id bytea NOT NULL, id bytea NOT NULL, body bytea NOT NULL,
    attempt text NOT NULL, PRIMARY KEY (kind, name));
"""

_ADD_UNSETTLED_COLUMN = f"""
ALTER TABLE turnkeep.conversations ADD COLUMN unsettled boolean NOT NULL DEFAULT false;
CREATE INDEX ON turnkeep.conversations (number) WHERE {ASKING_CONDITION};
CREATE INDEX ON turnkeep.conversations (owner, number) WHERE {ASKING_CONDITION};
"""

# `is_indexed` is false in a row that an earlier version wrote, before or after this migration.
# The next search indexes those rows in short transactions, so that opening a store stays quick.
_ADD_SEARCH_COLUMNS = """
ALTER TABLE turnkeep.conversations
    ADD COLUMN created_at double precision, ADD COLUMN updated_at double precision,
    ADD COLUMN is_indexed boolean NOT NULL DEFAULT false, ADD COLUMN needs_person boolean,
    ADD COLUMN agent bytea, ADD COLUMN tools bytea, ADD COLUMN waits bytea,
    ADD COLUMN search_text bytea;
ALTER TABLE turnkeep.conversations ALTER COLUMN is_indexed SET DEFAULT true;
CREATE INDEX ON turnkeep.conversations (updated_at, number) WHERE updated_at IS NOT NULL;
CREATE INDEX ON turnkeep.conversations (updated_at, number) WHERE needs_person;
CREATE INDEX ON turnkeep.conversations (number) WHERE NOT is_indexed;
CREATE TABLE turnkeep.turn_keys (
    conversation bigint REFERENCES turnkeep.conversations ON DELETE CASCADE, key text COLLATE "C",
    PRIMARY KEY (conversation, key));
CREATE INDEX ON turnkeep.turn_keys (key);
"""

# Each write is a single statement, so a client that is suspended holds no database lock.
_CLAIM_FUNCTIONS = """
-- After a server restart, every lease is extended, since its process could not renew it.
CREATE OR REPLACE FUNCTION turnkeep.is_alive(holder text, lease interval) RETURNS boolean
LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM turnkeep.runners WHERE token = holder AND NOT exited
        AND greatest(lease_until, pg_postmaster_start_time() + lease) > clock_timestamp())
$$;

CREATE OR REPLACE FUNCTION turnkeep.renew(me text, lease interval) RETURNS void LANGUAGE sql AS $$
    INSERT INTO turnkeep.runners VALUES (me, clock_timestamp() + lease)
    ON CONFLICT (token) DO UPDATE SET lease_until = excluded.lease_until
$$;

-- Returns one row per item. `taken` is the new epoch, or null for a missing or held conversation.
CREATE OR REPLACE FUNCTION turnkeep.claim(me text, lease interval, batch jsonb)
RETURNS TABLE (item integer, conversation bigint, taken bigint, length integer, held_by text)
LANGUAGE plpgsql AS $$
DECLARE
    wanted record;
    c turnkeep.conversations;
BEGIN
    PERFORM turnkeep.renew(me, lease);
    FOR wanted IN
        SELECT * FROM jsonb_to_recordset(batch) AS b(item integer, owner text, id text, make bool)
        ORDER BY b.owner COLLATE "C", b.id COLLATE "C"
    LOOP
        LOOP
            SELECT * INTO c FROM turnkeep.conversations t
            WHERE t.owner = wanted.owner AND t.id = wanted.id FOR UPDATE;
            EXIT WHEN FOUND OR NOT wanted.make;
            INSERT INTO turnkeep.conversations (owner, id) VALUES (wanted.owner, wanted.id)
            ON CONFLICT DO NOTHING RETURNING * INTO c;
            EXIT WHEN FOUND;
        END LOOP;
        item := wanted.item; conversation := c.number; length := c.records;
        taken := NULL; held_by := NULL;
        IF wanted.make OR c.records > 0 THEN
            IF c.holder <> me AND turnkeep.is_alive(c.holder, lease) THEN
                held_by := c.holder;
            ELSE
                taken := nextval('turnkeep.epochs');
                UPDATE turnkeep.conversations SET holder = me, epoch = taken, last_commit = 0
                WHERE number = c.number;
            END IF;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
"""

_COMMIT_FUNCTIONS = """
-- Binary values are concatenated in `blob`, and the batch refers to each by [start, length].
CREATE OR REPLACE FUNCTION turnkeep.piece(blob bytea, span jsonb) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(blob, (span->>0)::integer + 1, (span->>1)::integer)
$$;

-- Returns one row per item. `refused` is null if the commit is fenced out.
-- Locks are taken in one order: conversations by name, then grants, then budgets.
CREATE OR REPLACE FUNCTION turnkeep.commit(me text, batch jsonb, blob bytea)
RETURNS TABLE (item integer, refused integer[], has_mail boolean)
LANGUAGE plpgsql AS $$
DECLARE
    w record;
    c turnkeep.conversations;
    spent jsonb := '[]';
BEGIN
    PERFORM FROM turnkeep.conversations
    WHERE number = ANY (ARRAY(SELECT (b->>'number')::bigint FROM jsonb_array_elements(batch) b))
    ORDER BY owner, id FOR UPDATE;
    IF batch @? '$[*].grants' THEN
        PERFORM FROM turnkeep.grants
        WHERE id = ANY (ARRAY(SELECT jsonb_path_query(batch, '$[*].grants[*]') #>> '{}'))
        ORDER BY id FOR UPDATE;
    END IF;
    FOR w IN SELECT * FROM jsonb_to_recordset(batch) AS b(
        item integer, number bigint, epoch bigint, serial integer, entries jsonb, last integer,
        summary jsonb, status text, wake_at double precision, read_mail text[], grants text[],
        spend jsonb, release boolean, unsettled boolean, search jsonb, keys text[])
    LOOP
        item := w.item; refused := NULL;
        SELECT * INTO c FROM turnkeep.conversations WHERE number = w.number AND epoch = w.epoch;
        IF FOUND AND c.last_commit >= w.serial THEN
            refused := c.last_refused;  -- A retry of a commit that was already applied.
        ELSIF FOUND AND c.holder = me THEN
            refused := '{}';
            INSERT INTO turnkeep.records
            SELECT w.number, (e->>2)::integer, substr(turnkeep.piece(blob, e), 1, 32),
                substr(turnkeep.piece(blob, e), 33)
            FROM jsonb_array_elements(w.entries) e;
            IF w.read_mail IS NOT NULL THEN  -- The row stays, so its id cannot be posted again.
                UPDATE turnkeep.mail SET letter = NULL
                WHERE conversation = w.number AND name = ANY (w.read_mail);
            END IF;
            FOR i IN 1 .. coalesce(cardinality(w.grants), 0) LOOP
                UPDATE turnkeep.grants SET uses = uses + 1
                WHERE id = w.grants[i] AND NOT revoked AND (max_uses IS NULL OR uses < max_uses)
                AND expires_at > extract(epoch FROM clock_timestamp());
                IF NOT FOUND THEN refused := refused || (i - 1); END IF;
            END LOOP;
            IF w.spend IS NOT NULL THEN spent := spent || w.spend; END IF;
            IF w.release AND c.records = 0 AND w.last IS NULL THEN
                DELETE FROM turnkeep.conversations WHERE number = w.number;
            ELSIF w.summary IS NULL THEN
                UPDATE turnkeep.conversations SET
                    last_commit = w.serial, last_refused = refused,
                    records = coalesce(w.last, records),
                    holder = CASE WHEN w.release THEN NULL ELSE holder END
                WHERE number = w.number;
            ELSE  -- `search` has the fields of `SearchColumns`. An earlier version omits it.
                UPDATE turnkeep.conversations SET
                    last_commit = w.serial, last_refused = refused,
                    records = coalesce(w.last, records),
                    holder = CASE WHEN w.release THEN NULL ELSE holder END,
                    status = w.status, wake_at = w.wake_at,
                    unsettled = coalesce(w.unsettled, unsettled),
                    summary = turnkeep.piece(blob, w.summary),
                    is_indexed = is_indexed AND w.search IS NOT NULL,
                    created_at = (w.search->>0)::double precision,
                    updated_at = (w.search->>1)::double precision,
                    needs_person = (w.search->>2)::boolean,
                    agent = turnkeep.piece(blob, w.search->3),
                    tools = turnkeep.piece(blob, w.search->4),
                    waits = turnkeep.piece(blob, w.search->5),
                    search_text = turnkeep.piece(blob, w.search->6)
                WHERE number = w.number;
                IF w.keys IS NOT NULL THEN
                    INSERT INTO turnkeep.turn_keys SELECT w.number, unnest(w.keys)
                    ON CONFLICT DO NOTHING;
                END IF;
            END IF;
        END IF;
        has_mail := EXISTS (
            SELECT FROM turnkeep.mail WHERE conversation = w.number AND letter IS NOT NULL);
        RETURN NEXT;
    END LOOP;
    IF spent <> '[]' THEN
        INSERT INTO turnkeep.budgets AS b
        SELECT s->>2, turnkeep.piece(blob, (array_agg(s))[1]), sum((s->>3)::bigint),
            sum((s->>4)::double precision)
        FROM jsonb_array_elements(spent) s GROUP BY 1 ORDER BY 1
        ON CONFLICT (name) DO UPDATE
        SET tokens = b.tokens + excluded.tokens, cost = b.cost + excluded.cost;
    END IF;
END $$;
"""

MIGRATIONS = [_CREATE_TABLES, _ADD_UNSETTLED_COLUMN, _ADD_SEARCH_COLUMNS]


def escape_name(text: str) -> str:
    """Return `text` as printable ASCII that is short enough to index, and unique to `text`."""
    escaped = text.encode("unicode_escape")
    if len(escaped) <= _MAX_NAME_BYTES:
        return escaped.decode()
    return escaped[:_MAX_NAME_BYTES].decode() + sha256(escaped).hexdigest()


def decode_text(data: bytes) -> str:
    """Return the string that `sql.encode_text` stored as `data`."""
    return data.decode("utf-8", "surrogatepass")


def migrate_schema(db: Connection, label: str) -> str:
    """Atomically bring the schema of the store named `label` up to date. Return its secret id."""
    version, store_id = _read_version_and_id(db, label)
    if version == len(MIGRATIONS):
        return store_id
    with db.transaction():
        # The lock comes first, so that the next query sees what a concurrent migration created.
        db.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATION_LOCK,))
        version, _ = _read_version_and_id(db, label)
        if version < len(MIGRATIONS):
            if not db.execute("SELECT FROM pg_namespace WHERE nspname = 'turnkeep'").rowcount:
                db.execute("CREATE SCHEMA turnkeep")
            for migration in [*MIGRATIONS[version:], _CLAIM_FUNCTIONS, _COMMIT_FUNCTIONS]:
                db.execute(migration.encode())
            db.execute("UPDATE turnkeep.format SET version = %s", (len(MIGRATIONS),))
    return _read_version_and_id(db, label)[1]


def _read_version_and_id(db: Connection, label: str) -> tuple[int, str]:
    """Return the schema version and the secret id, or `(0, "")` if there are no tables yet.

    Raises an error that names `label` if the schema is another program's, or is too new.
    """
    tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'turnkeep'").fetchall()
    if not tables:
        return 0, ""
    if ("format",) not in tables:
        raise StoreError(
            f"The schema turnkeep of {label} contains another program's tables. "
            "Use a different database."
        )
    [(version, store_id)] = db.execute("SELECT version, id::text FROM turnkeep.format")
    check_schema_version(label, version, len(MIGRATIONS))
    return version, store_id
