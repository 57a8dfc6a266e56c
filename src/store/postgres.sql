-- One atomic batch of conditional changes: see src/store/mod.rs.
--
-- It is a single statement so that a client that freezes never holds the namespace's row lock,
-- and so that it works through a pooler in transaction mode.
--
-- Changes with equal `groups` are made together or not at all. `writes` is 0 to check, 1 to put,
-- 2 to delete, 3 to put and announce. A note with an empty body is deleted.
--
-- Rows: (-1, accepted, now, stamp, epoch, kept, tag) first; then (index from 0, version, body) for each
-- conflict, with no version if the record is absent; then (-2, key, version, body) for each
-- announced record.
CREATE OR REPLACE FUNCTION solocron_exchange_2(
    ns text, format bigint, seen bigint, known_epoch bigint, not_before bigint, not_after bigint,
    announced_after bigint,
    keys bytea[], expects bigint[], writes int[], groups int[], bodies bytea[],
    note_keys bytea[], note_groups int[], note_bodies bytea[], tag bigint
) RETURNS TABLE (place int, found_key bytea, found_version bigint, found_body bytea, header bigint[])
LANGUAGE plpgsql
-- Every access is by key. A plan made while the tables were small must not scan them later.
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    meta solocron_namespaces;
    stored_format bigint := (SELECT max(version) FROM solocron_format);
    writing boolean := 0 < ANY (writes) OR cardinality(note_keys) > 0;
    -- The timeline, which changes when a standby is promoted or a base backup is recovered.
    this_server text := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    forgot boolean;
    accepted boolean;
    clock bigint;
    next_stamp bigint;
    conflict_places int[];
    conflict_versions bigint[];
    conflict_bodies bytea[];
    locations tid[];
    failed int[] := '{}';
    changed bigint := 0;
    moved bigint;
BEGIN
    IF stored_format > format THEN
        RAISE EXCEPTION USING ERRCODE = 'SC001', MESSAGE = stored_format::text;
    END IF;

    SELECT * INTO meta FROM solocron_namespaces WHERE namespace = ns;
    IF writing OR NOT FOUND OR meta.stamp < seen OR meta.epoch < known_epoch OR meta.server <> this_server THEN
        -- A grant must be on disk before it counts, whatever the server's default.
        IF current_setting('synchronous_commit') = 'off' THEN
            PERFORM set_config('synchronous_commit', 'on', true);
        END IF;
        INSERT INTO solocron_namespaces VALUES (ns, 0, 0, NULL, this_server) ON CONFLICT DO NOTHING;
        SELECT * INTO meta FROM solocron_namespaces WHERE namespace = ns FOR UPDATE;
    END IF;

    -- Read after the lock: the wait for it may have been long.
    clock := (extract(epoch FROM clock_timestamp()) * 1000000)::bigint;
    next_stamp := greatest(clock, meta.stamp + 1, seen + 1);
    forgot := meta.stamp < seen OR meta.epoch < known_epoch OR meta.server <> this_server;
    IF forgot OR meta.epoch = 0 THEN
        UPDATE solocron_namespaces
        SET stamp = next_stamp, epoch = next_stamp, kept = CASE WHEN forgot THEN meta.stamp END,
            server = this_server
        WHERE namespace = ns RETURNING * INTO meta;
    END IF;
    accepted := meta.epoch = known_epoch AND clock BETWEEN not_before AND not_after;

    IF accepted AND cardinality(keys) > 0 THEN
        SELECT array_agg(checked.place - 1) FILTER (WHERE conflicts), array_agg(version) FILTER (WHERE conflicts),
            array_agg(body) FILTER (WHERE conflicts), coalesce(array_agg(grp) FILTER (WHERE conflicts), '{}'),
            array_agg(location ORDER BY checked.place) FILTER (WHERE writing)
        INTO conflict_places, conflict_versions, conflict_bodies, failed, locations
        FROM (
            SELECT c.place, c.grp, r.*, coalesce(r.version, 0) <> c.expect AS conflicts
            FROM unnest(keys, expects, groups) WITH ORDINALITY AS c (key, expect, grp, place)
            LEFT JOIN LATERAL (
                SELECT ctid AS location, version, body FROM solocron_records
                WHERE namespace = ns AND key = c.key LIMIT 1
            ) AS r ON true
        ) AS checked;
    END IF;

    IF accepted AND writing THEN
        -- A row is still where the check found it, since every node's write takes the namespace's lock.
        WITH change AS (
            SELECT * FROM unnest(keys, writes, groups, bodies, locations) AS c (key, write, grp, body, location)
            WHERE write > 0 AND grp <> ALL (failed)
        ), note AS (
            SELECT * FROM unnest(note_keys, note_groups, note_bodies) AS n (key, grp, body)
            WHERE grp <> ALL (failed)
        ), created AS (
            INSERT INTO solocron_records
            SELECT ns, key, next_stamp, CASE WHEN write = 3 THEN next_stamp END, body FROM change
            WHERE write <> 2 AND location IS NULL
        ), rewritten AS (
            UPDATE solocron_records AS r
            SET version = next_stamp, announced = CASE WHEN write = 3 THEN next_stamp ELSE r.announced END,
                body = change.body
            FROM change WHERE write <> 2 AND r.ctid = location RETURNING 1
        ), deleted AS (
            DELETE FROM solocron_records
            WHERE namespace = ns AND key = ANY (ARRAY(SELECT key FROM change WHERE write = 2))
        ), noted AS (
            INSERT INTO solocron_notes SELECT ns, key, body FROM note WHERE body <> ''
            ON CONFLICT (namespace, key) DO UPDATE SET body = excluded.body
        ), erased AS (
            DELETE FROM solocron_notes
            WHERE namespace = ns AND key = ANY (ARRAY(SELECT key FROM note WHERE body = ''))
        )
        SELECT (SELECT count(*) FROM change) + (SELECT count(*) FROM note),
            (SELECT count(location) FROM change WHERE write <> 2) - (SELECT count(*) FROM rewritten)
        INTO changed, moved;
        IF moved > 0 THEN
            RAISE EXCEPTION 'something other than solocron changed one of its records';
        END IF;
        IF changed > 0 THEN
            UPDATE solocron_namespaces SET stamp = next_stamp WHERE namespace = ns RETURNING * INTO meta;
        END IF;
    END IF;

    RETURN QUERY SELECT -1, NULL::bytea, NULL::bigint, NULL::bytea,
        ARRAY[accepted::int, clock, meta.stamp, meta.epoch, coalesce(meta.kept, -1), tag];
    RETURN QUERY SELECT c.at, NULL::bytea, c.version, c.body, NULL::bigint[]
        FROM unnest(conflict_places, conflict_versions, conflict_bodies) AS c (at, version, body) ORDER BY c.at;
    IF accepted AND announced_after IS NOT NULL THEN
        RETURN QUERY SELECT -2, key, version, body, NULL::bigint[] FROM solocron_records
            WHERE namespace = ns AND announced > announced_after ORDER BY announced;
    END IF;
END
$$;
