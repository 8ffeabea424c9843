-- Adds messages that share their options, and have no key, own id or dedupe key.
CREATE OR REPLACE FUNCTION {schema}.append(
    _queue text, _bodies bytea[], _headers bytea, _priority integer, _delay bigint, _ttl bigint,
    _notification text
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _now bigint := {now};
    _state smallint := CASE WHEN _delay > 0 THEN {DELAYED} ELSE {READY} END;
    _rank bigint := CASE WHEN _delay > 0 THEN _now + _delay ELSE -_priority END;
BEGIN
    INSERT INTO {schema}.messages
        (seq, turn, rank, enqueued_at, expires_at, priority, state, queue, headers, body)
    SELECT seq, seq, _rank, _now, _now + _ttl, _priority, _state, _queue, _headers, body
    FROM (SELECT nextval('{schema}.turns') AS seq, unnest(_bodies) AS body) new;
    IF _notification IS NOT NULL THEN
        PERFORM pg_notify('{schema_name}', _notification);
    END IF;
END $$;

-- The rows for a JSON array of messages, each of which names its part of _bodies.
CREATE OR REPLACE FUNCTION {schema}.new_rows(_messages json, _bodies bytea, _now bigint)
RETURNS SETOF {schema}.messages LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT
        seq, seq,
        CASE WHEN delay > 0 THEN _now + delay WHEN key IS NULL THEN -priority ELSE 0 END,
        _now, NULL::bigint, NULL::bigint, _now + ttl, NULL::bigint, priority, NULL::integer,
        CASE WHEN key IS NOT NULL THEN {BEHIND} WHEN delay > 0 THEN {DELAYED} ELSE {READY} END::smallint,
        queue COLLATE "C", decode(key, 'base64'), decode(own_id, 'base64'),
        decode(dedupe_key, 'base64'), decode(id, 'base64'), decode(headers, 'base64'), NULL::bytea,
        substring(_bodies FROM start FOR size)
    FROM (
        SELECT nextval('{schema}.turns') AS seq, * FROM json_to_recordset(_messages) AS (
            queue text, start integer, size integer, priority integer, delay bigint, ttl bigint,
            key text, own_id text, dedupe_key text, id text, headers text)
    ) new;
END $$;

-- Adds a row unless its own id or dedupe key is taken. Returns the earlier message's id, if any.
-- Raises BQ001 if the own id may not be taken, and BQ002 if the batch must start again.
CREATE OR REPLACE FUNCTION {schema}.insert_named(_new {schema}.messages, _on_conflict text)
RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE
    _same_id tid;
    _earlier record;
    _has_replaced boolean := false;
BEGIN
    LOOP
        -- Only the insert can tell that a name is taken, since it waits for uncommitted rows.
        INSERT INTO {schema}.messages VALUES (_new.*) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN NULL;
        ELSIF _has_replaced THEN
            RAISE SQLSTATE 'BQ002';
        END IF;
        SELECT ctid INTO _same_id FROM {schema}.messages
        WHERE queue || '' = _new.queue AND sha256(own_id) = sha256(_new.own_id)
            AND own_id IS NOT NULL AND died_at IS NULL;
        IF FOUND AND _on_conflict = 'ignore' THEN
            RETURN _new.own_id;
        ELSIF FOUND AND _on_conflict = 'raise' THEN
            RAISE SQLSTATE 'BQ001';
        END IF;
        SELECT ctid, message_id, expires_at <= {now} AND state <> {LEASED} AS is_expired
        INTO _earlier FROM {schema}.messages
        WHERE queue || '' = _new.queue AND sha256(dedupe_key) = sha256(_new.dedupe_key)
            AND dedupe_key IS NOT NULL AND died_at IS NULL;
        IF _earlier.is_expired THEN
            UPDATE {schema}.messages SET dedupe_key = NULL WHERE ctid = _earlier.ctid;
        ELSIF FOUND AND _earlier.ctid IS DISTINCT FROM _same_id THEN
            RETURN _earlier.message_id;
        ELSE
            DELETE FROM {schema}.messages WHERE ctid = _same_id AND died_at IS NULL
            RETURNING key INTO _earlier;
            _has_replaced := FOUND;
            PERFORM {schema}.note_keys(_new.queue, ARRAY[_earlier.key]);
        END IF;
    END LOOP;
END $$;

-- Whether the queue, with the _added rows that this transaction wrote, holds at most _limit.
-- Every message that enters a queue takes a number from the sequence, so the rows are counted only
-- when the last count plus the numbers taken since could exceed the limit.
CREATE OR REPLACE FUNCTION {schema}.has_room(
    _queue text, _limit bigint, _added bigint, _may_lock boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _count bigint;
    _counted_at bigint;
    _turn bigint;
    _now bigint := {now};
BEGIN
    IF _may_lock THEN
        PERFORM pg_advisory_xact_lock(hashtextextended('{schema_name} pending ' || _queue, 0));
    END IF;
    _turn := nextval('{schema}.turns');
    SELECT count + _added, turn INTO _count, _counted_at FROM {schema}.pending WHERE queue = _queue;
    IF NOT FOUND OR _count + _turn - _counted_at > _limit THEN
        SELECT count(*), _turn INTO _count, _counted_at FROM (
            SELECT FROM {schema}.messages
            WHERE queue = _queue AND state >= {LEASED}
                AND (expires_at <= _now AND state <> {LEASED}) IS NOT TRUE
            LIMIT _limit + 1) unfinished;
    END IF;
    IF _may_lock AND _count <= _limit THEN
        INSERT INTO {schema}.pending VALUES (_queue, _count, _counted_at)
        ON CONFLICT (queue) DO UPDATE SET count = excluded.count, turn = excluded.turn;
    END IF;
    RETURN _count <= _limit;
END $$;

-- Adds a batch with any options, all or none, and returns JSON: its duplicates or why it was
-- refused. A refusal leaves the transaction usable. Unless the request's may_lock says that the
-- transaction is about to commit, it locks no more than the rows that it replaces.
CREATE OR REPLACE FUNCTION {schema}.enqueue(_text text, _bodies bytea)
RETURNS text LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _request record;
    _now bigint := {now};
    _new {schema}.messages;
    _position integer;
    _earlier bytea;
    _positions integer[];
    _ids text[];
    _grown text[];
    _queue record;
BEGIN
    SELECT * INTO _request FROM json_to_record(_text::json) AS (
        format integer, messages json, on_conflict text[], limits json, may_lock boolean,
        notifications text[]);
    IF _request.format IS DISTINCT FROM (SELECT max(version) FROM {schema}.format) THEN
        RETURN json_build_object('format', (SELECT max(version) FROM {schema}.format));
    END IF;
    -- Without names or limits nothing can be refused, so no subtransaction is needed.
    IF _request.on_conflict IS NULL THEN
        WITH added AS (
            INSERT INTO {schema}.messages
            SELECT * FROM {schema}.new_rows(_request.messages, _bodies, _now) RETURNING queue, key)
        INSERT INTO {schema}.changed_keys (changed_at, queue, key)
        SELECT _now, queue, key FROM added WHERE key IS NOT NULL GROUP BY queue, key;
    ELSE
        IF _request.may_lock THEN
            -- A name that a long transaction holds must not tie up a pooled connection.
            PERFORM set_config('lock_timeout', '200ms', true);
        END IF;
        LOOP
            BEGIN
                SELECT 0, NULL, NULL, NULL INTO _position, _positions, _ids, _grown;
                FOR _new IN SELECT * FROM {schema}.new_rows(_request.messages, _bodies, _now) LOOP
                    _earlier := {schema}.insert_named(_new, _request.on_conflict[_position + 1]);
                    IF _earlier IS NULL THEN
                        _grown := array_append(_grown, _new.queue);
                        IF _new.key IS NOT NULL THEN
                            PERFORM {schema}.note_keys(_new.queue, ARRAY[_new.key]);
                        END IF;
                    ELSE
                        _positions := array_append(_positions, _position);
                        _ids := array_append(_ids, encode(_earlier, 'hex'));
                    END IF;
                    _position := _position + 1;
                END LOOP;
                FOR _queue IN
                    SELECT name, (_request.limits ->> name)::bigint AS most, count(*) AS added
                    FROM unnest(_grown) name WHERE _request.limits -> name IS NOT NULL
                    GROUP BY name ORDER BY name
                LOOP
                    IF NOT {schema}.has_room(_queue.name, _queue.most, _queue.added, _request.may_lock)
                    THEN
                        RAISE SQLSTATE 'BQ003';
                    END IF;
                END LOOP;
                EXIT;
            EXCEPTION
                WHEN SQLSTATE 'BQ001' THEN RETURN json_build_object('conflict', _position);
                WHEN SQLSTATE 'BQ002' THEN NULL;
                WHEN SQLSTATE 'BQ003' THEN RETURN json_build_object('full', _queue.name);
                WHEN lock_not_available THEN RETURN json_build_object('locked', true);
            END;
        END LOOP;
    END IF;
    PERFORM pg_notify('{schema_name}', payload) FROM unnest(_request.notifications) payload;
    RETURN json_build_object('positions', _positions, 'ids', _ids);
END $$;
