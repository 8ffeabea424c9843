CREATE OR REPLACE FUNCTION {schema}.read_state(_ids bytea[])
RETURNS TABLE (_id bytea, _value bytea, _version bytea) LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _now bigint := {now};
BEGIN
    RETURN QUERY SELECT id, value, version FROM {schema}.state
    WHERE id = ANY(_ids) AND expires_at + 0 > _now;
END $$;

-- Writes each record whose condition holds, and returns the others as they are, if they exist.
-- A condition is '' for none, or '=' followed by the record's version, which is empty if there is
-- no record. A ttl of 0 deletes. Then it removes up to _sweep expired rows.
--
-- One upsert locks every id, whether or not it has a row. The caller sorts the ids, which rules out
-- deadlocks. What must not stay is written as expired, and then deleted.
CREATE OR REPLACE FUNCTION {schema}.write_state(
    _ids bytea[], _collections bytea[], _partitions bytea[], _names bytea[], _conditions bytea[],
    _versions bytea[], _values bytea[], _ttls bigint[], _is_durable boolean, _sweep integer,
    OUT _refused bytea[], OUT _found_ids bytea[], OUT _found_values bytea[],
    OUT _found_versions bytea[], OUT _swept integer
) LANGUAGE plpgsql {fixed_plans} AS $$
DECLARE
    _now bigint := {now};
    _written bytea[];
    _unwanted tid[];
BEGIN
    IF NOT _is_durable THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    -- A write that needs an existing record has a negative time until it has met one.
    WITH changed AS (
        INSERT INTO {schema}.state AS stored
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
        DELETE FROM {schema}.state WHERE ctid = ANY(_unwanted);
    END IF;
    IF cardinality(_written) IS DISTINCT FROM cardinality(_ids) THEN
        _refused := ARRAY(SELECT unnest(_ids) EXCEPT SELECT unnest(_written));
        SELECT array_agg(id), array_agg(value), array_agg(version)
        INTO _found_ids, _found_values, _found_versions
        FROM {schema}.state WHERE id = ANY(_refused) AND expires_at + 0 > _now;
    END IF;
    IF _sweep > 0 THEN
        DELETE FROM {schema}.state WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {schema}.state WHERE expires_at <= _now
            ORDER BY expires_at LIMIT _sweep FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _swept = ROW_COUNT;
    END IF;
END $$;
