-- pg_dump --inserts of format version 1. Never edit it once that format is released.
SET check_function_bodies = false;

CREATE SCHEMA stored_queue;

CREATE FUNCTION stored_queue.ack(_queue text, _count integer, _leases bigint[], _firsts bigint[], _lasts bigint[], OUT _acked_turns bigint[], OUT _acked_leases bigint[]) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
BEGIN
    WITH acked AS (
        DELETE FROM "stored_queue".messages WHERE ctid = ANY(ARRAY(
            SELECT held.ctid FROM unnest(_leases, _firsts, _lasts) run(lease, first, last), LATERAL (
                SELECT ctid FROM "stored_queue".messages
                WHERE queue = _queue AND state = 2 AND rank = lease
                    AND turn BETWEEN first AND last
                OFFSET 0) held))
            -- After waiting for a lock, older servers follow a ctid to the row's new version.
            AND state = 2 AND rank = ANY(_leases)
        RETURNING turn, rank)
    SELECT coalesce(array_agg(turn), ARRAY[]::bigint[]), coalesce(array_agg(rank), ARRAY[]::bigint[])
    INTO _acked_turns, _acked_leases FROM acked HAVING count(*) < _count;
END $$;

CREATE FUNCTION stored_queue.advance_keys(_queue text, _since bigint, _now bigint, OUT _resume_at bigint, OUT _lowest_turn bigint) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _notes tid[];
    _keys bytea[];
    _rows tid[];
    _locked tid[];
BEGIN
    SELECT min(changed_at) INTO _resume_at FROM "stored_queue".changed_keys
    WHERE queue = _queue AND changed_at BETWEEN _since AND _now;
    -- One consumer at a time, or two could each let a message of one key go.
    IF _resume_at IS NULL
        OR NOT pg_try_advisory_xact_lock(hashtextextended('stored_queue keys ' || _queue, 0))
    THEN
        RETURN;
    END IF;
    SELECT array_agg(ctid), array_agg(key), CASE WHEN count(*) = 2000 THEN max(changed_at) END
    INTO _notes, _keys, _resume_at FROM (
        SELECT ctid, * FROM "stored_queue".changed_keys
        WHERE queue = _queue AND changed_at BETWEEN _resume_at AND _now
        ORDER BY changed_at LIMIT 2000) noted;
    DELETE FROM "stored_queue".changed_keys WHERE ctid = ANY(_notes);
    -- This statement sees every change whose note has just been deleted.
    SELECT array_agg(first.ctid), array_agg(changed) INTO _rows, _keys
    FROM (SELECT DISTINCT unnest(_keys) AS changed) keys, LATERAL (
        SELECT ctid, state FROM "stored_queue".messages
        WHERE queue || '' = _queue AND sha256(key) = sha256(changed) AND key IS NOT NULL
        ORDER BY state = 3, seq LIMIT 1) first
    WHERE first.state = 3;
    _locked := ARRAY(
        SELECT ctid FROM "stored_queue".messages WHERE ctid = ANY(_rows) AND state = 3
        FOR UPDATE SKIP LOCKED);
    IF cardinality(_locked) < cardinality(_rows) THEN
        PERFORM "stored_queue".note_keys(_queue, ARRAY(
            SELECT key FROM unnest(_rows, _keys) skipped(place, key) WHERE place <> ALL(_locked)
        ), 100000);
    END IF;
    WITH freed AS (
        UPDATE "stored_queue".messages SET due_at = nullif(rank, 0),
            state = CASE WHEN rank > _now THEN 4 ELSE 5 END,
            rank = CASE WHEN rank > _now THEN rank ELSE -priority END
        WHERE ctid = ANY(_locked) RETURNING state, turn)
    SELECT min(turn) INTO _lowest_turn FROM freed WHERE state = 5;
END $$;

CREATE FUNCTION stored_queue.append(_queue text, _bodies bytea[], _headers bytea, _priority integer, _delay bigint, _ttl bigint, _notification text) RETURNS void
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
    _state smallint := CASE WHEN _delay > 0 THEN 4 ELSE 5 END;
    _rank bigint := CASE WHEN _delay > 0 THEN _now + _delay ELSE -_priority END;
BEGIN
    INSERT INTO "stored_queue".messages
        (seq, turn, rank, enqueued_at, expires_at, priority, state, queue, headers, body)
    SELECT seq, seq, _rank, _now, _now + _ttl, _priority, _state, _queue, _headers, body
    FROM (SELECT nextval('"stored_queue".turns') AS seq, unnest(_bodies) AS body) new;
    IF _notification IS NOT NULL THEN
        PERFORM pg_notify('stored_queue', _notification);
    END IF;
END $$;

CREATE FUNCTION stored_queue.claim(_queue text, _lease bigint, _lease_time bigint, _limit integer, _max_bytes integer, _since bigint, _floor_ranks bigint[], _floor_turns bigint[], OUT _now bigint, OUT _cost bigint, OUT _resume_at bigint, OUT _lowest_turn bigint, OUT _is_full boolean, OUT _next_due bigint, OUT _priorities integer[], OUT _turns bigint[], OUT _bodies bytea[], OUT _special_turns bigint[], OUT _headers bytea[], OUT _keys bytea[], OUT _lapses integer[], OUT _expiries bigint[], OUT _have_own_ids boolean[]) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _expiring_at bigint;
    _rows tid[];
    _sizes integer[];
    _bytes bigint := 0;
    _rank bigint := -2147483648;
    _turn bigint := 0;
    _next_rank bigint;
    _are_small boolean;
BEGIN
    _now := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
    IF _since = 0 THEN
        IF "stored_queue".reclaim(_queue, _now) = 2000 THEN
            _resume_at := 0;
        END IF;
    END IF;
    _expiring_at := "stored_queue".expire(_queue, _since, _now);
    SELECT least(_resume_at, _expiring_at, resume_at), lowest_turn
    INTO _resume_at, _lowest_turn
    FROM "stored_queue".advance_keys(_queue, _since, (date_part('epoch', clock_timestamp()) * 1e6)::bigint) keys(resume_at, lowest_turn);
    _resume_at := least(_resume_at, "stored_queue".end_delays(_queue, _since, _now));
    -- Until the expired messages are gone, a search would have to read them all.
    _is_full := _expiring_at IS NOT NULL;
    FOR _floor IN 1 .. cardinality(_floor_ranks) + 1 LOOP
        EXIT WHEN _is_full;
        _next_rank := coalesce(_floor_ranks[_floor], 2147483648);
        SELECT _rows || array_agg(ctid), _sizes || array_agg(size), _bytes + coalesce(sum(size), 0)
        INTO _rows, _sizes, _bytes FROM (
            SELECT ctid, octet_length(body) AS size FROM "stored_queue".messages
            WHERE queue = _queue AND state = 5
                AND (rank, turn) >= (_rank, _turn) AND rank < _next_rank
                AND (expires_at <= _now) IS NOT TRUE
            ORDER BY rank, turn LIMIT _limit - coalesce(cardinality(_rows), 0)
            FOR UPDATE SKIP LOCKED) ready;
        _is_full := _bytes >= _max_bytes OR coalesce(cardinality(_rows), 0) = _limit;
        _rank := _next_rank;
        _turn := least(_floor_turns[_floor], _lowest_turn);
    END LOOP;
    IF NOT _is_full THEN
        _next_due := least(
            (SELECT min(rank) FROM "stored_queue".messages
             WHERE queue = _queue AND state = 4 AND rank > _now),
            (SELECT min(changed_at) FROM "stored_queue".changed_keys
             WHERE queue = _queue AND changed_at > _now));
    END IF;
    _cost := (date_part('epoch', clock_timestamp()) * 1e6)::bigint - _now;
    IF _rows IS NULL THEN
        RETURN;
    END IF;
    _are_small := _bytes < greatest(512 * cardinality(_rows), 131072);
    IF _bytes > _max_bytes THEN
        _bytes := 0;
        FOR _count IN 1 .. cardinality(_rows) - 1 LOOP
            _bytes := _bytes + _sizes[_count];
            IF _bytes >= _max_bytes THEN
                _rows := _rows[:_count];
                -- Other consumers may have skipped the rest, which is locked until the commit.
                PERFORM pg_notify('stored_queue', ' ' || _queue);
                EXIT;
            END IF;
        END LOOP;
    END IF;
    WITH leased AS (
        UPDATE "stored_queue".messages SET state = 2, rank = _lease, leased_until = _now + _lease_time
        WHERE ctid = ANY(_rows)
        RETURNING priority, turn, body, headers, key, lapses, expires_at, own_id,
            num_nonnulls(headers, key, lapses, expires_at, own_id) > 0 AS is_special)
    SELECT array_agg(priority), array_agg(turn), array_agg(body) FILTER (WHERE _are_small),
        array_agg(turn) FILTER (WHERE is_special), array_agg(headers) FILTER (WHERE is_special),
        array_agg(key) FILTER (WHERE is_special), array_agg(lapses) FILTER (WHERE is_special),
        array_agg(expires_at) FILTER (WHERE is_special),
        array_agg(own_id IS NOT NULL) FILTER (WHERE is_special)
    INTO _priorities, _turns, _bodies,
        _special_turns, _headers, _keys, _lapses, _expiries, _have_own_ids
    FROM leased;
END $$;

CREATE FUNCTION stored_queue.end_delays(_queue text, _since bigint, _now bigint) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _rows tid[];
    _last bigint;
BEGIN
    SELECT array_agg(ctid), max(rank) INTO _rows, _last FROM (
        SELECT ctid, rank FROM "stored_queue".messages
        WHERE queue = _queue AND state = 4 AND rank BETWEEN _since AND _now
        ORDER BY rank, turn LIMIT 2000 FOR UPDATE SKIP LOCKED) due;
    IF _rows IS NOT NULL THEN
        UPDATE "stored_queue".messages m
        SET state = 5, rank = -priority, due_at = rank, turn = due.turn
        FROM (SELECT nextval('"stored_queue".turns') AS turn, unnest(_rows) AS place) due
        WHERE m.ctid = due.place;
    END IF;
    RETURN CASE WHEN cardinality(_rows) = 2000 THEN _last END;
END $$;

CREATE FUNCTION stored_queue.enqueue(_text text, _bodies bytea) RETURNS text
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _request record;
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
    _new "stored_queue".messages;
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
    IF _request.format IS DISTINCT FROM (SELECT max(version) FROM "stored_queue".format) THEN
        RETURN json_build_object('format', (SELECT max(version) FROM "stored_queue".format));
    END IF;
    -- Without names or limits nothing can be refused, so no subtransaction is needed.
    IF _request.on_conflict IS NULL THEN
        WITH added AS (
            INSERT INTO "stored_queue".messages
            SELECT * FROM "stored_queue".new_rows(_request.messages, _bodies, _now) RETURNING queue, key)
        INSERT INTO "stored_queue".changed_keys (changed_at, queue, key)
        SELECT _now, queue, key FROM added WHERE key IS NOT NULL GROUP BY queue, key;
    ELSE
        IF _request.may_lock THEN
            -- A name that a long transaction holds must not tie up a pooled connection.
            PERFORM set_config('lock_timeout', '200ms', true);
        END IF;
        LOOP
            BEGIN
                SELECT 0, NULL, NULL, NULL INTO _position, _positions, _ids, _grown;
                FOR _new IN SELECT * FROM "stored_queue".new_rows(_request.messages, _bodies, _now) LOOP
                    _earlier := "stored_queue".insert_named(_new, _request.on_conflict[_position + 1]);
                    IF _earlier IS NULL THEN
                        _grown := array_append(_grown, _new.queue);
                        IF _new.key IS NOT NULL THEN
                            PERFORM "stored_queue".note_keys(_new.queue, ARRAY[_new.key]);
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
                    IF NOT "stored_queue".has_room(_queue.name, _queue.most, _queue.added, _request.may_lock)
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
    PERFORM pg_notify('stored_queue', payload) FROM unnest(_request.notifications) payload;
    RETURN json_build_object('positions', _positions, 'ids', _ids);
END $$;

CREATE FUNCTION stored_queue.expire(_queue text, _since bigint, _now bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _rows tid[];
    _keys bytea[];
    _last bigint;
BEGIN
    SELECT array_agg(ctid), array_agg(key), max(expires_at) INTO _rows, _keys, _last FROM (
        SELECT ctid, key, expires_at FROM "stored_queue".messages
        WHERE queue || '' = _queue AND state <> 2 AND expires_at BETWEEN _since AND _now
        ORDER BY expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED) late;
    IF _rows IS NOT NULL THEN
        UPDATE "stored_queue".messages
        SET state = 1, rank = expires_at, expires_at = NULL, key = NULL, dedupe_key = NULL
        WHERE ctid = ANY(_rows);
        PERFORM "stored_queue".note_keys(_queue, _keys);
    END IF;
    RETURN CASE WHEN cardinality(_rows) = 2000 THEN _last END;
END $$;

CREATE FUNCTION stored_queue.has_room(_queue text, _limit bigint, _added bigint, _may_lock boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _count bigint;
    _counted_at bigint;
    _turn bigint;
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
BEGIN
    IF _may_lock THEN
        PERFORM pg_advisory_xact_lock(hashtextextended('stored_queue pending ' || _queue, 0));
    END IF;
    _turn := nextval('"stored_queue".turns');
    SELECT count + _added, turn INTO _count, _counted_at FROM "stored_queue".pending WHERE queue = _queue;
    IF NOT FOUND OR _count + _turn - _counted_at > _limit THEN
        SELECT count(*), _turn INTO _count, _counted_at FROM (
            SELECT FROM "stored_queue".messages
            WHERE queue = _queue AND state >= 2
                AND (expires_at <= _now AND state <> 2) IS NOT TRUE
            LIMIT _limit + 1) unfinished;
    END IF;
    IF _may_lock AND _count <= _limit THEN
        INSERT INTO "stored_queue".pending VALUES (_queue, _count, _counted_at)
        ON CONFLICT (queue) DO UPDATE SET count = excluded.count, turn = excluded.turn;
    END IF;
    RETURN _count <= _limit;
END $$;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE stored_queue.messages (
    seq bigint NOT NULL,
    turn bigint NOT NULL,
    rank bigint NOT NULL,
    enqueued_at bigint NOT NULL,
    due_at bigint,
    leased_until bigint,
    expires_at bigint,
    died_at bigint,
    priority integer NOT NULL,
    lapses integer,
    state smallint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    key bytea,
    own_id bytea,
    dedupe_key bytea,
    message_id bytea,
    headers bytea,
    last_error bytea,
    body bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='5000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', toast.autovacuum_vacuum_scale_factor='0.01', toast.autovacuum_vacuum_cost_delay='0');

CREATE FUNCTION stored_queue.insert_named(_new stored_queue.messages, _on_conflict text) RETURNS bytea
    LANGUAGE plpgsql
    AS $$
DECLARE
    _same_id tid;
    _earlier record;
    _has_replaced boolean := false;
BEGIN
    LOOP
        -- Only the insert can tell that a name is taken, since it waits for uncommitted rows.
        INSERT INTO "stored_queue".messages VALUES (_new.*) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN NULL;
        ELSIF _has_replaced THEN
            RAISE SQLSTATE 'BQ002';
        END IF;
        SELECT ctid INTO _same_id FROM "stored_queue".messages
        WHERE queue || '' = _new.queue AND sha256(own_id) = sha256(_new.own_id)
            AND own_id IS NOT NULL AND died_at IS NULL;
        IF FOUND AND _on_conflict = 'ignore' THEN
            RETURN _new.own_id;
        ELSIF FOUND AND _on_conflict = 'raise' THEN
            RAISE SQLSTATE 'BQ001';
        END IF;
        SELECT ctid, message_id, expires_at <= (date_part('epoch', clock_timestamp()) * 1e6)::bigint AND state <> 2 AS is_expired
        INTO _earlier FROM "stored_queue".messages
        WHERE queue || '' = _new.queue AND sha256(dedupe_key) = sha256(_new.dedupe_key)
            AND dedupe_key IS NOT NULL AND died_at IS NULL;
        IF _earlier.is_expired THEN
            UPDATE "stored_queue".messages SET dedupe_key = NULL WHERE ctid = _earlier.ctid;
        ELSIF FOUND AND _earlier.ctid IS DISTINCT FROM _same_id THEN
            RETURN _earlier.message_id;
        ELSE
            DELETE FROM "stored_queue".messages WHERE ctid = _same_id AND died_at IS NULL
            RETURNING key INTO _earlier;
            _has_replaced := FOUND;
            PERFORM "stored_queue".note_keys(_new.queue, ARRAY[_earlier.key]);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION stored_queue.new_rows(_messages json, _bodies bytea, _now bigint) RETURNS SETOF stored_queue.messages
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN QUERY SELECT
        seq, seq,
        CASE WHEN delay > 0 THEN _now + delay WHEN key IS NULL THEN -priority ELSE 0 END,
        _now, NULL::bigint, NULL::bigint, _now + ttl, NULL::bigint, priority, NULL::integer,
        CASE WHEN key IS NOT NULL THEN 3 WHEN delay > 0 THEN 4 ELSE 5 END::smallint,
        queue COLLATE "C", decode(key, 'base64'), decode(own_id, 'base64'),
        decode(dedupe_key, 'base64'), decode(id, 'base64'), decode(headers, 'base64'), NULL::bytea,
        substring(_bodies FROM start FOR size)
    FROM (
        SELECT nextval('"stored_queue".turns') AS seq, * FROM json_to_recordset(_messages) AS (
            queue text, start integer, size integer, priority integer, delay bigint, ttl bigint,
            key text, own_id text, dedupe_key text, id text, headers text)
    ) new;
END $$;

CREATE FUNCTION stored_queue.note_keys(_queue text, _keys bytea[], _delay bigint DEFAULT 0) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _at bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint + _delay;
BEGIN
    INSERT INTO "stored_queue".changed_keys (changed_at, queue, key)
    SELECT _at, _queue, key FROM unnest(_keys) key WHERE key IS NOT NULL GROUP BY key;
END $$;

CREATE FUNCTION stored_queue.queues_with_work(_queues text[], OUT _found text[], OUT _cost bigint) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
BEGIN
    _found := ARRAY(
        SELECT name FROM unnest(_queues) name
        WHERE CASE WHEN EXISTS (SELECT FROM "stored_queue".messages WHERE queue = name AND state >= 2) THEN
            EXISTS (SELECT FROM "stored_queue".messages WHERE queue = name AND state = 5)
            OR EXISTS (SELECT FROM "stored_queue".messages
                       WHERE queue = name AND state = 4 AND rank <= _now)
            OR EXISTS (SELECT FROM "stored_queue".messages
                       WHERE queue = name AND state = 2 AND leased_until <= _now)
            OR EXISTS (SELECT FROM "stored_queue".messages
                       WHERE queue || '' = name AND state <> 2 AND expires_at <= _now)
            OR EXISTS (SELECT FROM "stored_queue".changed_keys WHERE queue = name AND changed_at <= _now)
        END);
    _cost := (date_part('epoch', clock_timestamp()) * 1e6)::bigint - _now;
END $$;

CREATE FUNCTION stored_queue.read_state(_ids bytea[]) RETURNS TABLE(_id bytea, _value bytea, _version bytea)
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
BEGIN
    RETURN QUERY SELECT id, value, version FROM "stored_queue".state
    WHERE id = ANY(_ids) AND expires_at + 0 > _now;
END $$;

CREATE FUNCTION stored_queue.reclaim(_queue text, _now bigint) RETURNS integer
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _rows tid[] := ARRAY(
        SELECT ctid FROM "stored_queue".messages
        WHERE queue = _queue AND state = 2 AND leased_until <= _now
        LIMIT 2000 FOR UPDATE SKIP LOCKED);
BEGIN
    IF cardinality(_rows) > 0 THEN
        UPDATE "stored_queue".messages SET state = 5, rank = -priority, due_at = leased_until,
            leased_until = NULL, lapses = coalesce(lapses, 0) + 1
        WHERE ctid = ANY(_rows);
    END IF;
    RETURN cardinality(_rows);
END $$;

CREATE FUNCTION stored_queue.settle(_queue text, _action text, _duration bigint, _leases bigint[], _turns bigint[], _delays bigint[], _queues text[], _bodies bytea[], _headers bytea[], _errors bytea[], OUT _stale integer[], OUT _locked integer[]) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
    _rows tid[];
    _keys bytea[];
BEGIN
    -- OFFSET 0 makes each look-up use the whole primary key.
    SELECT array_agg(held.ctid), array_agg(held.key) FILTER (WHERE held.key IS NOT NULL)
    INTO _rows, _keys
    FROM unnest(_leases, _turns) receipt(lease, place) LEFT JOIN LATERAL (
        SELECT ctid, key FROM "stored_queue".messages
        WHERE queue = _queue AND state = 2 AND rank = lease AND turn = place
        OFFSET 0 FOR UPDATE SKIP LOCKED) held ON true;
    SELECT array_agg(at) FILTER (WHERE held IS NULL), array_agg(at) FILTER (WHERE held)
    INTO _stale, _locked
    FROM unnest(array_positions(_rows, NULL)) at LEFT JOIN LATERAL (
        SELECT true AS held FROM "stored_queue".messages
        WHERE queue = _queue AND state = 2 AND rank = _leases[at] AND turn = _turns[at]
        OFFSET 0) found_rows ON true;
    CASE _action
    WHEN 'leave' THEN
        NULL;
    WHEN 'renew' THEN
        UPDATE "stored_queue".messages SET leased_until = _now + _duration WHERE ctid = ANY(_rows);
    WHEN 'ack' THEN
        DELETE FROM "stored_queue".messages WHERE ctid = ANY(_rows);
    WHEN 'keep' THEN
        UPDATE "stored_queue".messages SET state = 0, rank = _now + _duration,
            leased_until = NULL, expires_at = NULL, died_at = NULL, key = NULL, dedupe_key = NULL,
            own_id = CASE WHEN died_at IS NULL THEN own_id END
        WHERE ctid = ANY(_rows);
        DELETE FROM "stored_queue".messages WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM "stored_queue".messages
            WHERE queue = _queue AND state = 0 AND rank <= _now
            ORDER BY rank DESC LIMIT 2000 FOR UPDATE SKIP LOCKED));
    WHEN 'release', 'retry' THEN
        UPDATE "stored_queue".messages m SET leased_until = NULL,
            state = CASE WHEN delay > 0 THEN 4 ELSE 5 END,
            rank = CASE WHEN delay > 0 THEN _now + delay ELSE -priority END,
            lapses = CASE WHEN _action = 'release' THEN lapses END,
            headers = CASE WHEN _action = 'release' THEN m.headers ELSE copy.headers END,
            body = coalesce(copy.body, m.body), last_error = coalesce(error, last_error)
        FROM unnest(_rows, _delays, _bodies, _headers, _errors) copy(place, delay, body, headers, error)
        WHERE m.ctid = place;
        PERFORM pg_notify('stored_queue', ' ' || _queue);
    WHEN 'dead-letter' THEN
        -- With died_at set, its own id and dedupe key conflict with nothing, and await a redrive.
        UPDATE "stored_queue".messages m SET queue = copy.queue, state = 5, rank = 0,
            turn = copy.turn, leased_until = NULL, expires_at = NULL, died_at = _now, due_at = _now,
            lapses = NULL, headers = copy.headers, body = copy.body,
            last_error = coalesce(error, last_error)
        FROM (
            SELECT nextval('"stored_queue".turns') AS turn, *
            FROM unnest(_rows, _queues, _bodies, _headers, _errors) c(place, queue, body, headers, error)
        ) copy
        WHERE m.ctid = place;
        PERFORM pg_notify('stored_queue', ' ' || name) FROM unnest(_queues) name GROUP BY name;
    END CASE;
    IF _keys IS NOT NULL AND _action IN ('ack', 'keep', 'dead-letter') THEN
        PERFORM "stored_queue".note_keys(_queue, _keys);
    END IF;
END $$;

CREATE FUNCTION stored_queue.write_state(_ids bytea[], _collections bytea[], _partitions bytea[], _names bytea[], _conditions bytea[], _versions bytea[], _values bytea[], _ttls bigint[], _is_durable boolean, _sweep integer, OUT _refused bytea[], OUT _found_ids bytea[], OUT _found_values bytea[], OUT _found_versions bytea[], OUT _swept integer) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    SET jit TO 'off'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    AS $$
DECLARE
    _now bigint := (date_part('epoch', clock_timestamp()) * 1e6)::bigint;
    _written bytea[];
    _unwanted tid[];
BEGIN
    IF NOT _is_durable THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    -- A write that needs an existing record has a negative time until it has met one.
    WITH changed AS (
        INSERT INTO "stored_queue".state AS stored
            (id, collection, partition, name, condition, version, value, expires_at)
        SELECT id, convert_from(collection, 'UTF8'), partition, name, condition, version, value,
            CASE WHEN ttl > 0 THEN _now + ttl ELSE 1 END
                * CASE WHEN length(condition) > 1 THEN -1 ELSE 1 END
        FROM (
            SELECT unnest(_ids), unnest(_collections), unnest(_partitions), unnest(_names),
                unnest(_conditions), unnest(_versions), unnest(_values), unnest(_ttls)
        ) given (id, collection, partition, name, condition, version, value, ttl)
        ON CONFLICT (id) DO UPDATE
        SET version = excluded.version, value = excluded.value, expires_at = abs(excluded.expires_at)
        WHERE excluded.condition IN (
            '', '='::bytea || CASE WHEN stored.expires_at > _now THEN stored.version ELSE '' END)
        RETURNING ctid, id, expires_at)
    SELECT array_agg(id) FILTER (WHERE expires_at > 0), array_agg(ctid) FILTER (WHERE expires_at <= 1)
    INTO _written, _unwanted FROM changed;
    IF _unwanted IS NOT NULL THEN
        DELETE FROM "stored_queue".state WHERE ctid = ANY(_unwanted);
    END IF;
    IF cardinality(_written) IS DISTINCT FROM cardinality(_ids) THEN
        _refused := ARRAY(SELECT unnest(_ids) EXCEPT SELECT unnest(_written));
        SELECT array_agg(id), array_agg(value), array_agg(version)
        INTO _found_ids, _found_values, _found_versions
        FROM "stored_queue".state WHERE id = ANY(_refused) AND expires_at + 0 > _now;
    END IF;
    IF _sweep > 0 THEN
        DELETE FROM "stored_queue".state WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM "stored_queue".state WHERE expires_at <= _now
            ORDER BY expires_at LIMIT _sweep FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _swept = ROW_COUNT;
    END IF;
END $$;

CREATE SEQUENCE stored_queue.turns
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE TABLE stored_queue.changed_keys (
    changed_at bigint NOT NULL,
    id bigint DEFAULT nextval('stored_queue.turns'::regclass) NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    key bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_cost_delay='0');

CREATE TABLE stored_queue.format (
    version integer NOT NULL
);

COMMENT ON TABLE stored_queue.format IS 'babelqueue 19c621c6-d484-4069-9396-1dcbcbb1d49b';

CREATE TABLE stored_queue.pending (
    queue text NOT NULL COLLATE pg_catalog."C",
    count bigint NOT NULL,
    turn bigint NOT NULL
);

CREATE TABLE stored_queue.state (
    id bytea NOT NULL,
    collection text NOT NULL COLLATE pg_catalog."C",
    partition bytea NOT NULL,
    name bytea NOT NULL,
    expires_at bigint NOT NULL,
    condition bytea NOT NULL,
    version bytea NOT NULL,
    value bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_cost_delay='0');

CREATE TABLE stored_queue.workers (
    id bigint NOT NULL,
    queue text NOT NULL,
    name text NOT NULL,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    stale_at bigint NOT NULL
);

INSERT INTO stored_queue.changed_keys VALUES (1799073361067242, 6, 'orders', '\x6b');
INSERT INTO stored_queue.changed_keys VALUES (1799073361071945, 8, 'orders', '\x6b');

INSERT INTO stored_queue.format VALUES (1);

INSERT INTO stored_queue.messages VALUES (1, 1, 4637313361023080, 1799073360991779, NULL, NULL, NULL, NULL, 0, NULL, 0, 'orders', NULL, '\x66696e6973686564', NULL, NULL, NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2233623535613530662d353061352d343664662d613265652d616238616365313564633030222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a2266696e6973686564222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336303838317d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (2, 3, 0, 1799073361025763, 1799073361033665, NULL, NULL, 1799073361033665, 0, NULL, 5, 'orders.dlq', NULL, '\x64656164', NULL, NULL, NULL, '\x6465636c696e6564', '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2239313535393761652d323436642d343633332d623439642d313230633831343661306130222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a2264656164222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313032357d2c22617474656d707473223a312c22646561645f6c6574746572223a7b22726561736f6e223a226661696c6564222c226572726f72223a226465636c696e6564222c22657863657074696f6e223a2252656a656374222c226661696c65645f6174223a313739393037333336313033322c226f726967696e616c5f7175657565223a226f7264657273222c22617474656d707473223a312c226c616e67223a22707974686f6e222c2274726163656261636b223a22626162656c71756575652e657863657074696f6e732e52656a6563743a206465636c696e65645c6e227d7d');
INSERT INTO stored_queue.messages VALUES (4, 4, 7983045569989836800, 1799073361039490, NULL, 1799073361065862, NULL, NULL, 0, NULL, 2, 'orders', NULL, '\x6162616e646f6e6564', NULL, NULL, NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2265626435396163342d396336312d343862362d396339342d356166303064653039613738222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a226162616e646f6e6564222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313033397d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (5, 5, 0, 1799073361066627, NULL, NULL, NULL, NULL, 0, NULL, 3, 'orders', '\x6b', '\x6669727374', NULL, NULL, '\x7b2274656e616e74223a2261636d65227d', NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2230343738366265662d666365302d343264612d386265372d393465366532666234323430222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a226669727374222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313036327d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (7, 7, 0, 1799073361071528, NULL, NULL, NULL, NULL, 0, NULL, 3, 'orders', '\x6b', '\x7365636f6e64', NULL, NULL, NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2265366432623738382d343164642d343039352d626136652d633336333337373431373563222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a227365636f6e64222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313037317d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (9, 9, -5, 1799073361074668, NULL, NULL, NULL, NULL, 5, NULL, 5, 'orders', NULL, '\x757267656e74', NULL, NULL, NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2261343463626363392d303332312d343263612d623532342d303438316532656235303232222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a22757267656e74222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313037347d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (10, 10, 4637313361077530, 1799073361077530, NULL, NULL, NULL, NULL, 0, NULL, 4, 'orders', NULL, '\x64656c61796564', '\x6f6e6c79', '\x64656c61796564', NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2262386633353633652d326637312d343665632d386639312d353162356362653866393464222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a2264656c61796564222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313037377d2c22617474656d707473223a307d');
INSERT INTO stored_queue.messages VALUES (11, 11, 0, 1799073361079034, NULL, NULL, 1799073361080034, NULL, 0, NULL, 5, 'orders', NULL, '\x65787069726564', NULL, NULL, NULL, NULL, '\x7b226a6f62223a2275726e3a78222c2274726163655f6964223a2236663731646362662d346635642d343136662d383166662d663530303531626361653135222c2264617461223a7b226e223a393232333337323033363835343737353830387d2c226d657461223a7b226964223a2265787069726564222c227175657565223a226f7264657273222c226c616e67223a22707974686f6e222c22736368656d615f76657273696f6e223a312c22637265617465645f6174223a313739393037333336313037387d2c22617474656d707473223a307d');

INSERT INTO stored_queue.state VALUES ('\x72c965793f2463015ab8da1cc96f511e', 'notes', '\x6dc3a4727a', '\x6c6973746564', 4637313361102522, '\x', '\x024baca2cb8e1de9', '\x37');
INSERT INTO stored_queue.state VALUES ('\xe77c79a047362a5e22d205a9b659d2ec', 'notes', '\x', '\x706c61696e', 4637313361102522, '\x', '\x024baca2cb8e1de8', '\x006b657074');

INSERT INTO stored_queue.workers VALUES (96668012898, 'orders', 'host:1', 1799073361004402, 1799073361015566, 1799073451015587);
INSERT INTO stored_queue.workers VALUES (475826595425, 'orders', 'host:1', 1799073361053001, 1799073361053001, 1799073361063001);

SELECT pg_catalog.setval('stored_queue.turns', 11, true);

ALTER TABLE ONLY stored_queue.changed_keys
    ADD CONSTRAINT changed_keys_pkey PRIMARY KEY (queue, changed_at, id);

ALTER TABLE ONLY stored_queue.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (version);

ALTER TABLE ONLY stored_queue.messages
    ADD CONSTRAINT messages_pkey PRIMARY KEY (queue, state, rank, turn);

ALTER TABLE ONLY stored_queue.pending
    ADD CONSTRAINT pending_pkey PRIMARY KEY (queue);

ALTER TABLE ONLY stored_queue.state
    ADD CONSTRAINT state_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stored_queue.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);

CREATE UNIQUE INDEX messages_by_dedupe_key ON stored_queue.messages USING btree (((queue || ''::text)), sha256(dedupe_key)) WHERE ((dedupe_key IS NOT NULL) AND (died_at IS NULL));

CREATE INDEX messages_by_expiry ON stored_queue.messages USING btree (((queue || ''::text)), expires_at) WHERE ((expires_at IS NOT NULL) AND (state <> 2));

CREATE INDEX messages_by_key ON stored_queue.messages USING btree (((queue || ''::text)), sha256(key), ((state = 3)), seq) WHERE (key IS NOT NULL);

CREATE UNIQUE INDEX messages_by_own_id ON stored_queue.messages USING btree (((queue || ''::text)), sha256(own_id)) WHERE ((own_id IS NOT NULL) AND (died_at IS NULL));

CREATE INDEX state_by_expiry ON stored_queue.state USING btree (expires_at);

CREATE INDEX state_by_name ON stored_queue.state USING btree (collection, sha256(partition), substr(name, 1, 1000)) WHERE (partition <> '\x'::bytea);
