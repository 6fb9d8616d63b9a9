-- The tables that SQLite has too mean the same here. Whatever a user or an agent may have written is
-- bytea, since text cannot hold a NUL.
CREATE TABLE sessions (
    id         bytea PRIMARY KEY,
    issuer     bytea NOT NULL,
    tenant     bytea NOT NULL,
    subject    bytea NOT NULL,
    agent      bytea NOT NULL,
    folder     bytea NOT NULL,
    cwd        bytea NOT NULL,
    title      bytea,
    updated_at bigint NOT NULL,
    sealed     bytea NOT NULL,
    disk       bigint NOT NULL,
    created_at bigint NOT NULL,
    -- Each is a key and its value, as a JSON array.
    labels     bytea[] NOT NULL
);
CREATE INDEX ON sessions (agent, updated_at);
CREATE INDEX ON sessions (tenant, subject, updated_at, id);
CREATE INDEX ON sessions (tenant, updated_at, id);

CREATE TABLE journal (
    session     bytea NOT NULL,
    first_seq   bigint NOT NULL,
    last_seq    bigint NOT NULL,
    total_bytes bigint NOT NULL,
    open_turn   bigint,
    link_offset bigint NOT NULL,
    size        bigint NOT NULL,
    body        bytea NOT NULL,
    PRIMARY KEY (session, last_seq)
);
-- It is compressed already.
ALTER TABLE journal ALTER body SET STORAGE EXTERNAL;

CREATE TABLE checkpoints (
    session     bytea PRIMARY KEY,
    sandbox     bytea,
    seq         bigint NOT NULL,
    link_offset bigint NOT NULL,
    state       bytea NOT NULL
);
CREATE TABLE inputs (session bytea, number bigint, sealed bytea NOT NULL, PRIMARY KEY (session, number));
CREATE TABLE turn_results (
    session   bytea,
    turn_id   bytea,
    response  bytea NOT NULL,
    turn      bigint,
    may_retry boolean NOT NULL,
    PRIMARY KEY (session, turn_id)
);
CREATE TABLE logs (session bytea, ends_at bigint, text bytea NOT NULL, PRIMARY KEY (session, ends_at));
CREATE TABLE grants (
    session   bytea,
    place     bigint,
    issuer    bytea NOT NULL,
    subject   bytea NOT NULL,
    may_drive boolean NOT NULL,
    PRIMARY KEY (session, place)
);
CREATE INDEX ON grants (subject, issuer);
CREATE TABLE tenants (name bytea PRIMARY KEY, sealed bytea NOT NULL, version bigint NOT NULL);

CREATE TABLE ledger (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    book    bigint NOT NULL,
    at      bigint NOT NULL,
    tenant  bytea NOT NULL,
    issuer  bytea NOT NULL,
    subject bytea NOT NULL,
    session bytea,
    tokens  bigint NOT NULL,
    body    bytea NOT NULL
);
CREATE INDEX ON ledger (tenant, book, id);
CREATE INDEX ON ledger (session, book, id);
CREATE TABLE spending (tenant bytea, day bigint, tokens bigint NOT NULL, PRIMARY KEY (tenant, day));

CREATE TABLE deliveries (
    id     bytea PRIMARY KEY,
    place  bigint GENERATED ALWAYS AS IDENTITY,
    tenant bytea NOT NULL,
    body   bytea NOT NULL,
    tries  bigint NOT NULL,
    due    bigint NOT NULL
);
CREATE INDEX ON deliveries (tenant, due, place);
CREATE TABLE used_tickets (id bytea PRIMARY KEY, ends_at bigint NOT NULL);

-- One for each gateway process. It may act for as long as its row is here, and another removes that
-- only after `expires_at`. `usage` tells the others what it has counted against quotas.
CREATE TABLE nodes (id bytea PRIMARY KEY, address bytea NOT NULL, expires_at timestamptz NOT NULL, usage bytea);
-- The number of a node's last commit, by which it learns whether one that was cut short went through.
CREATE TABLE commits (node bytea PRIMARY KEY REFERENCES nodes ON DELETE CASCADE, number bigint NOT NULL);

-- One for each session: who owns it, and where its files are.
CREATE TABLE leases (
    session  bytea PRIMARY KEY,
    tenant   bytea NOT NULL,
    node     bytea REFERENCES nodes ON DELETE SET NULL,
    epoch    bigint NOT NULL DEFAULT 1,
    -- With no owner, some node takes it up at this time. Unset if it is asleep.
    due      timestamptz DEFAULT now(),
    -- It may have files that the snapshot lacks, and is not removed while it is named here.
    sandbox  bytea,
    snapshot bytea,
    saved_at bigint
);
CREATE INDEX ON leases (node) WHERE node IS NOT NULL;
CREATE INDEX ON leases (due) WHERE node IS NULL AND due IS NOT NULL;
CREATE INDEX ON leases (tenant, sandbox);
CREATE INDEX ON leases (sandbox) WHERE sandbox IS NOT NULL;

-- Begins each commit of a node. The removal of the node waits for the lock that this takes.
CREATE FUNCTION fence(me bytea, next bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE commits SET number = next WHERE node = me AND number < next;
    IF FOUND THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM commits WHERE node = me) THEN
        RAISE 'this has been committed' USING ERRCODE = 'AG001';
    END IF;
    RAISE 'this node has been removed' USING ERRCODE = 'AG002';
END $$;
