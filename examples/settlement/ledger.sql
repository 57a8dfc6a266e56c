-- A ledger that refuses late and repeated writes.

CREATE TABLE payments (day date, merchant text, cents bigint);
CREATE TABLE payouts (day date, merchant text, cents bigint);
CREATE TABLE fences (resource text PRIMARY KEY, token bigint NOT NULL);
CREATE TABLE done (idempotency_key text PRIMARY KEY);

-- Call it first in the transaction that does the work. It fails if a newer attempt has been here,
-- and returns false if this work is already done. Its row lock lasts until the commit, so two
-- attempts can never both get past it.
CREATE FUNCTION guard(fenced text, my_token bigint, my_key text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fences VALUES (fenced, my_token)
    ON CONFLICT (resource) DO UPDATE SET token = my_token WHERE fences.token <= my_token;
    IF NOT FOUND THEN
        RAISE EXCEPTION USING ERRCODE = 'FENCE', MESSAGE = 'refused by the fence';
    END IF;
    INSERT INTO done VALUES (my_key) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END
$$;

CREATE FUNCTION settle(settled date, my_token bigint, my_key text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT guard('ledger', my_token, my_key) THEN
        RETURN 'already settled';
    END IF;
    INSERT INTO payouts SELECT day, merchant, sum(cents) FROM payments WHERE day = settled GROUP BY 1, 2;
    RETURN 'settled';
END
$$;

CREATE FUNCTION reconcile(settled date) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    taken bigint := (SELECT sum(cents) FROM payments WHERE day = settled);
    paid bigint := (SELECT sum(cents) FROM payouts WHERE day = settled);
BEGIN
    IF paid IS DISTINCT FROM taken THEN
        RAISE EXCEPTION 'paid out % cents of %', paid, taken;
    END IF;
    RETURN format('paid out %s cents of %s, in %s settlement', paid, taken, (SELECT count(*) FROM done));
END
$$;

INSERT INTO payments VALUES
    ('2024-05-31', 'bakery', 1000000), ('2024-05-31', 'bakery', 234000), ('2024-05-31', 'florist', 567);
