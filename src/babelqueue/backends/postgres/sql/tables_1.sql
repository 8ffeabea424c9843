-- CREATE SCHEMA IF NOT EXISTS needs a right on the database even when the schema exists.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema_name}') THEN
        CREATE SCHEMA {schema};
    END IF;
END $$;

CREATE TABLE {schema}.format (version integer PRIMARY KEY);
INSERT INTO {schema}.format VALUES (0);
DO $$ BEGIN
    EXECUTE format('COMMENT ON TABLE {schema}.format IS %L', 'babelqueue ' || gen_random_uuid());
END $$;

CREATE SEQUENCE {schema}.turns;

-- Times are Unix microseconds, by the server's clock. Text from users is bytea, which can hold NUL.
CREATE TABLE {schema}.messages (
    seq bigint NOT NULL,          -- order of arrival
    turn bigint NOT NULL,         -- order within a rank: seq, or a new number when a delay ends
    rank bigint NOT NULL,         -- by state: a time, a lease's number, or minus the priority
    enqueued_at bigint NOT NULL,
    due_at bigint,
    leased_until bigint,
    expires_at bigint,
    died_at bigint,
    priority integer NOT NULL,
    lapses integer,
    -- {FINISHED} finished, {EXPIRED} expired, {LEASED} leased, {BEHIND} behind its key, {DELAYED} delayed, {READY} ready
    state smallint NOT NULL,
    queue text COLLATE "C" NOT NULL,
    key bytea,
    own_id bytea,
    dedupe_key bytea,
    message_id bytea,             -- only beside a dedupe_key, for telling a duplicate which won
    headers bytea,
    last_error bytea,
    body bytea NOT NULL,
    -- The only index that a plain message pays for. What is next in any state starts a range.
    PRIMARY KEY (queue, state, rank, turn)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on,
    toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_cost_delay = 0
);
-- The default compression is slower than writing a body whole.
DO $$ BEGIN
    ALTER TABLE {schema}.messages ALTER body SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE {schema}.messages ALTER body SET STORAGE EXTERNAL;
END $$;
-- A query that writes queue || '' cannot be planned on the primary key by mistake.
CREATE INDEX messages_by_key ON {schema}.messages ((queue || ''), sha256(key), (state = {BEHIND}), seq)
    WHERE key IS NOT NULL;
CREATE INDEX messages_by_expiry ON {schema}.messages ((queue || ''), expires_at)
    WHERE expires_at IS NOT NULL AND state <> {LEASED};
CREATE UNIQUE INDEX messages_by_own_id ON {schema}.messages ((queue || ''), sha256(own_id))
    WHERE own_id IS NOT NULL AND died_at IS NULL;
CREATE UNIQUE INDEX messages_by_dedupe_key ON {schema}.messages ((queue || ''), sha256(dedupe_key))
    WHERE dedupe_key IS NOT NULL AND died_at IS NULL;

-- Whoever adds or ends a message with a key notes the key here, and takes no lock. A consumer then
-- lets that key's next message go.
CREATE TABLE {schema}.changed_keys (
    changed_at bigint NOT NULL,
    id bigint NOT NULL DEFAULT nextval('{schema}.turns'),
    queue text COLLATE "C" NOT NULL,
    key bytea NOT NULL,
    PRIMARY KEY (queue, changed_at, id)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0);

-- For max_pending: the queue held at most `count` messages when the sequence stood at `turn`.
CREATE TABLE {schema}.pending (
    queue text COLLATE "C" PRIMARY KEY,
    count bigint NOT NULL,
    turn bigint NOT NULL
);

CREATE TABLE {schema}.workers (
    id bigint PRIMARY KEY,
    queue text NOT NULL,
    name text NOT NULL,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    stale_at bigint NOT NULL
);

CREATE TABLE {schema}.state (
    id bytea PRIMARY KEY,         -- a digest of the next three, which may be too long for an index
    collection text COLLATE "C" NOT NULL,
    partition bytea NOT NULL,
    name bytea NOT NULL,
    expires_at bigint NOT NULL,
    condition bytea NOT NULL,     -- how write_state passes a write's condition to its upsert
    version bytea NOT NULL,
    value bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0);
CREATE INDEX state_by_name ON {schema}.state (collection, sha256(partition), substr(name, 1, 1000))
    WHERE partition <> '';
CREATE INDEX state_by_expiry ON {schema}.state (expires_at);
