-- Does the queue's upkeep, and leases up to _limit messages or _max_bytes.
--
-- Index entries of old rows stay until a vacuum, which any old snapshot can prevent. To step over
-- them, the caller says where to start: times at _since, and the ready messages of each of
-- _floor_ranks (ascending) at its _floor_turns. A sweep has _since = 0 and no floors. It finds what
-- was committed out of order, and leases that have expired.
CREATE OR REPLACE FUNCTION {schema}.claim(
    _queue text, _lease bigint, _lease_time bigint, _limit integer, _max_bytes integer,
    _since bigint, _floor_ranks bigint[], _floor_turns bigint[],
    OUT _now bigint,
    OUT _cost bigint,         -- the time spent on searching
    OUT _resume_at bigint,    -- set if upkeep is unfinished: the _since to call again with
    OUT _lowest_turn bigint,  -- the first place at which a key's next message became ready
    OUT _is_full boolean,     -- whether ready messages may be left
    OUT _next_due bigint,
    OUT _priorities integer[], OUT _turns bigint[],
    OUT _bodies bytea[],      -- null if they are large: an array is copied several times
    -- The messages that have more than a body.
    OUT _special_turns bigint[], OUT _headers bytea[], OUT _keys bytea[], OUT _lapses integer[],
    OUT _expiries bigint[], OUT _have_own_ids boolean[]
) LANGUAGE plpgsql {fixed_plans} AS $$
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
    _now := {now};
    IF _since = 0 THEN
        IF {schema}.reclaim(_queue, _now) = {STEP} THEN
            _resume_at := 0;
        END IF;
    END IF;
    _expiring_at := {schema}.expire(_queue, _since, _now);
    SELECT least(_resume_at, _expiring_at, resume_at), lowest_turn
    INTO _resume_at, _lowest_turn
    FROM {schema}.advance_keys(_queue, _since, {now}) keys(resume_at, lowest_turn);
    _resume_at := least(_resume_at, {schema}.end_delays(_queue, _since, _now));
    -- Until the expired messages are gone, a search would have to read them all.
    _is_full := _expiring_at IS NOT NULL;
    FOR _floor IN 1 .. cardinality(_floor_ranks) + 1 LOOP
        EXIT WHEN _is_full;
        _next_rank := coalesce(_floor_ranks[_floor], 2147483648);
        SELECT _rows || array_agg(ctid), _sizes || array_agg(size), _bytes + coalesce(sum(size), 0)
        INTO _rows, _sizes, _bytes FROM (
            SELECT ctid, octet_length(body) AS size FROM {schema}.messages
            WHERE queue = _queue AND state = {READY}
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
            (SELECT min(rank) FROM {schema}.messages
             WHERE queue = _queue AND state = {DELAYED} AND rank > _now),
            (SELECT min(changed_at) FROM {schema}.changed_keys
             WHERE queue = _queue AND changed_at > _now));
    END IF;
    _cost := {now} - _now;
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
                PERFORM pg_notify('{schema_name}', ' ' || _queue);
                EXIT;
            END IF;
        END LOOP;
    END IF;
    WITH leased AS (
        UPDATE {schema}.messages SET state = {LEASED}, rank = _lease, leased_until = _now + _lease_time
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
