-- Deletes leased messages that have no key or own id, given as ranges of turns in one lease each.
-- Unless all _count were still leased, it returns the ones that were.
CREATE OR REPLACE FUNCTION {schema}.ack(
    _queue text, _count integer, _leases bigint[], _firsts bigint[], _lasts bigint[],
    OUT _acked_turns bigint[], OUT _acked_leases bigint[]
) LANGUAGE plpgsql {fixed_plans} AS $$
BEGIN
    WITH acked AS (
        DELETE FROM {schema}.messages WHERE ctid = ANY(ARRAY(
            SELECT held.ctid FROM unnest(_leases, _firsts, _lasts) run(lease, first, last), LATERAL (
                SELECT ctid FROM {schema}.messages
                WHERE queue = _queue AND state = {LEASED} AND rank = lease
                    AND turn BETWEEN first AND last
                OFFSET 0) held))
            -- After waiting for a lock, older servers follow a ctid to the row's new version.
            AND state = {LEASED} AND rank = ANY(_leases)
        RETURNING turn, rank)
    SELECT coalesce(array_agg(turn), ARRAY[]::bigint[]), coalesce(array_agg(rank), ARRAY[]::bigint[])
    INTO _acked_turns, _acked_leases FROM acked HAVING count(*) < _count;
END $$;

-- Applies one action to leased messages. The last five arrays are for the actions that need them.
-- It returns positions, from 1, of those that are no longer leased, and of those that it left
-- because another transaction has locked them.
CREATE OR REPLACE FUNCTION {schema}.settle(
    _queue text, _action text, _duration bigint, _leases bigint[], _turns bigint[],
    _delays bigint[], _queues text[], _bodies bytea[], _headers bytea[], _errors bytea[],
    OUT _stale integer[], OUT _locked integer[]
) LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _now bigint := {now};
    _rows tid[];
    _keys bytea[];
BEGIN
    -- OFFSET 0 makes each look-up use the whole primary key.
    SELECT array_agg(held.ctid), array_agg(held.key) FILTER (WHERE held.key IS NOT NULL)
    INTO _rows, _keys
    FROM unnest(_leases, _turns) receipt(lease, place) LEFT JOIN LATERAL (
        SELECT ctid, key FROM {schema}.messages
        WHERE queue = _queue AND state = {LEASED} AND rank = lease AND turn = place
        OFFSET 0 FOR UPDATE SKIP LOCKED) held ON true;
    SELECT array_agg(at) FILTER (WHERE held IS NULL), array_agg(at) FILTER (WHERE held)
    INTO _stale, _locked
    FROM unnest(array_positions(_rows, NULL)) at LEFT JOIN LATERAL (
        SELECT true AS held FROM {schema}.messages
        WHERE queue = _queue AND state = {LEASED} AND rank = _leases[at] AND turn = _turns[at]
        OFFSET 0) found_rows ON true;
    CASE _action
    WHEN 'leave' THEN
        NULL;
    WHEN 'renew' THEN
        UPDATE {schema}.messages SET leased_until = _now + _duration WHERE ctid = ANY(_rows);
    WHEN 'ack' THEN
        DELETE FROM {schema}.messages WHERE ctid = ANY(_rows);
    WHEN 'keep' THEN
        UPDATE {schema}.messages SET state = {FINISHED}, rank = _now + _duration,
            leased_until = NULL, expires_at = NULL, died_at = NULL, key = NULL, dedupe_key = NULL,
            own_id = CASE WHEN died_at IS NULL THEN own_id END
        WHERE ctid = ANY(_rows);
        DELETE FROM {schema}.messages WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {schema}.messages
            WHERE queue = _queue AND state = {FINISHED} AND rank <= _now
            ORDER BY rank DESC LIMIT {STEP} FOR UPDATE SKIP LOCKED));
    WHEN 'release', 'retry' THEN
        UPDATE {schema}.messages m SET leased_until = NULL,
            state = CASE WHEN delay > 0 THEN {DELAYED} ELSE {READY} END,
            rank = CASE WHEN delay > 0 THEN _now + delay ELSE -priority END,
            lapses = CASE WHEN _action = 'release' THEN lapses END,
            headers = CASE WHEN _action = 'release' THEN m.headers ELSE copy.headers END,
            body = coalesce(copy.body, m.body), last_error = coalesce(error, last_error)
        FROM unnest(_rows, _delays, _bodies, _headers, _errors) copy(place, delay, body, headers, error)
        WHERE m.ctid = place;
        PERFORM pg_notify('{schema_name}', ' ' || _queue);
    WHEN 'dead-letter' THEN
        -- With died_at set, its own id and dedupe key conflict with nothing, and await a redrive.
        UPDATE {schema}.messages m SET queue = copy.queue, state = {READY}, rank = 0,
            turn = copy.turn, leased_until = NULL, expires_at = NULL, died_at = _now, due_at = _now,
            lapses = NULL, headers = copy.headers, body = copy.body,
            last_error = coalesce(error, last_error)
        FROM (
            SELECT nextval('{schema}.turns') AS turn, *
            FROM unnest(_rows, _queues, _bodies, _headers, _errors) c(place, queue, body, headers, error)
        ) copy
        WHERE m.ctid = place;
        PERFORM pg_notify('{schema_name}', ' ' || name) FROM unnest(_queues) name GROUP BY name;
    END CASE;
    IF _keys IS NOT NULL AND _action IN ('ack', 'keep', 'dead-letter') THEN
        PERFORM {schema}.note_keys(_queue, _keys);
    END IF;
END $$;
