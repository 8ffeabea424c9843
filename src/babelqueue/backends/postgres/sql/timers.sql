-- Upkeep skips rows that are locked, so that no user's transaction can hold up a worker.

CREATE OR REPLACE FUNCTION {schema}.note_keys(_queue text, _keys bytea[], _delay bigint = 0)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _at bigint := {now} + _delay;
BEGIN
    INSERT INTO {schema}.changed_keys (changed_at, queue, key)
    SELECT _at, _queue, key FROM unnest(_keys) key WHERE key IS NOT NULL GROUP BY key;
END $$;

-- Makes ready the messages whose lease has expired, in their old places. Returns how many.
CREATE OR REPLACE FUNCTION {schema}.reclaim(_queue text, _now bigint)
RETURNS integer LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _rows tid[] := ARRAY(
        SELECT ctid FROM {schema}.messages
        WHERE queue = _queue AND state = {LEASED} AND leased_until <= _now
        LIMIT {STEP} FOR UPDATE SKIP LOCKED);
BEGIN
    IF cardinality(_rows) > 0 THEN
        UPDATE {schema}.messages SET state = {READY}, rank = -priority, due_at = leased_until,
            leased_until = NULL, lapses = coalesce(lapses, 0) + 1
        WHERE ctid = ANY(_rows);
    END IF;
    RETURN cardinality(_rows);
END $$;

-- The next three deal with a step of what fell due from _since to _now. If more may be left, they
-- return the time to go on from.

-- A message whose delay has ended goes behind those that are ready.
CREATE OR REPLACE FUNCTION {schema}.end_delays(_queue text, _since bigint, _now bigint)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[];
    _last bigint;
BEGIN
    SELECT array_agg(ctid), max(rank) INTO _rows, _last FROM (
        SELECT ctid, rank FROM {schema}.messages
        WHERE queue = _queue AND state = {DELAYED} AND rank BETWEEN _since AND _now
        ORDER BY rank, turn LIMIT {STEP} FOR UPDATE SKIP LOCKED) due;
    IF _rows IS NOT NULL THEN
        UPDATE {schema}.messages m
        SET state = {READY}, rank = -priority, due_at = rank, turn = due.turn
        FROM (SELECT nextval('{schema}.turns') AS turn, unnest(_rows) AS place) due
        WHERE m.ctid = due.place;
    END IF;
    RETURN CASE WHEN cardinality(_rows) = {STEP} THEN _last END;
END $$;

CREATE OR REPLACE FUNCTION {schema}.expire(_queue text, _since bigint, _now bigint)
RETURNS bigint LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _rows tid[];
    _keys bytea[];
    _last bigint;
BEGIN
    SELECT array_agg(ctid), array_agg(key), max(expires_at) INTO _rows, _keys, _last FROM (
        SELECT ctid, key, expires_at FROM {schema}.messages
        WHERE queue || '' = _queue AND state <> {LEASED} AND expires_at BETWEEN _since AND _now
        ORDER BY expires_at LIMIT {STEP} FOR UPDATE SKIP LOCKED) late;
    IF _rows IS NOT NULL THEN
        UPDATE {schema}.messages
        SET state = {EXPIRED}, rank = expires_at, expires_at = NULL, key = NULL, dedupe_key = NULL
        WHERE ctid = ANY(_rows);
        PERFORM {schema}.note_keys(_queue, _keys);
    END IF;
    RETURN CASE WHEN cardinality(_rows) = {STEP} THEN _last END;
END $$;

-- Lets the first message of each changed key go, unless another with that key is under way.
-- _lowest_turn is the first place at which a message became ready.
CREATE OR REPLACE FUNCTION {schema}.advance_keys(
    _queue text, _since bigint, _now bigint, OUT _resume_at bigint, OUT _lowest_turn bigint
) LANGUAGE plpgsql AS $$
DECLARE
    _notes tid[];
    _keys bytea[];
    _rows tid[];
    _locked tid[];
BEGIN
    SELECT min(changed_at) INTO _resume_at FROM {schema}.changed_keys
    WHERE queue = _queue AND changed_at BETWEEN _since AND _now;
    -- One consumer at a time, or two could each let a message of one key go.
    IF _resume_at IS NULL
        OR NOT pg_try_advisory_xact_lock(hashtextextended('{schema_name} keys ' || _queue, 0))
    THEN
        RETURN;
    END IF;
    SELECT array_agg(ctid), array_agg(key), CASE WHEN count(*) = {STEP} THEN max(changed_at) END
    INTO _notes, _keys, _resume_at FROM (
        SELECT ctid, * FROM {schema}.changed_keys
        WHERE queue = _queue AND changed_at BETWEEN _resume_at AND _now
        ORDER BY changed_at LIMIT {STEP}) noted;
    DELETE FROM {schema}.changed_keys WHERE ctid = ANY(_notes);
    -- This statement sees every change whose note has just been deleted.
    SELECT array_agg(first.ctid), array_agg(changed) INTO _rows, _keys
    FROM (SELECT DISTINCT unnest(_keys) AS changed) keys, LATERAL (
        SELECT ctid, state FROM {schema}.messages
        WHERE queue || '' = _queue AND sha256(key) = sha256(changed) AND key IS NOT NULL
        ORDER BY state = {BEHIND}, seq LIMIT 1) first
    WHERE first.state = {BEHIND};
    _locked := ARRAY(
        SELECT ctid FROM {schema}.messages WHERE ctid = ANY(_rows) AND state = {BEHIND}
        FOR UPDATE SKIP LOCKED);
    IF cardinality(_locked) < cardinality(_rows) THEN
        PERFORM {schema}.note_keys(_queue, ARRAY(
            SELECT key FROM unnest(_rows, _keys) skipped(place, key) WHERE place <> ALL(_locked)
        ), 100000);
    END IF;
    WITH freed AS (
        UPDATE {schema}.messages SET due_at = nullif(rank, 0),
            state = CASE WHEN rank > _now THEN {DELAYED} ELSE {READY} END,
            rank = CASE WHEN rank > _now THEN rank ELSE -priority END
        WHERE ctid = ANY(_locked) RETURNING state, turn)
    SELECT min(turn) INTO _lowest_turn FROM freed WHERE state = {READY};
END $$;

-- Those of _queues that a claim would find something to do in.
CREATE OR REPLACE FUNCTION {schema}.queues_with_work(_queues text[], OUT _found text[], OUT _cost bigint)
LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _now bigint := {now};
BEGIN
    _found := ARRAY(
        SELECT name FROM unnest(_queues) name
        WHERE CASE WHEN EXISTS (SELECT FROM {schema}.messages WHERE queue = name AND state >= {LEASED}) THEN
            EXISTS (SELECT FROM {schema}.messages WHERE queue = name AND state = {READY})
            OR EXISTS (SELECT FROM {schema}.messages
                       WHERE queue = name AND state = {DELAYED} AND rank <= _now)
            OR EXISTS (SELECT FROM {schema}.messages
                       WHERE queue = name AND state = {LEASED} AND leased_until <= _now)
            OR EXISTS (SELECT FROM {schema}.messages
                       WHERE queue || '' = name AND state <> {LEASED} AND expires_at <= _now)
            OR EXISTS (SELECT FROM {schema}.changed_keys WHERE queue = name AND changed_at <= _now)
        END);
    _cost := {now} - _now;
END $$;
