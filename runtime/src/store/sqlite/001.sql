CREATE TABLE sessions (
    id         BLOB PRIMARY KEY,
    issuer     TEXT NOT NULL,
    tenant     TEXT NOT NULL,
    subject    TEXT NOT NULL,
    agent      TEXT NOT NULL,
    folder     BLOB NOT NULL,
    cwd        TEXT NOT NULL,
    title      TEXT,
    updated_at INTEGER NOT NULL,
    sealed     BLOB NOT NULL,
    disk       INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    metadata   TEXT NOT NULL
) STRICT;
CREATE INDEX sessions_by_age ON sessions (agent, updated_at);
CREATE INDEX sessions_by_owner ON sessions (tenant, subject, updated_at, id);
CREATE INDEX sessions_by_tenant ON sessions (tenant, updated_at, id);

-- A row holds the entries first_seq to last_seq. A session's last row is also its head, so a
-- commit in a turn touches no other table.
CREATE TABLE journal (
    session     BLOB NOT NULL,
    first_seq   INTEGER NOT NULL,
    last_seq    INTEGER NOT NULL,
    total_bytes INTEGER NOT NULL,
    open_turn   INTEGER,
    link_offset INTEGER NOT NULL,
    size        INTEGER NOT NULL,
    body        BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX journal_by_session ON journal (session, last_seq);

-- One for each session that is awake. `link_offset` holds until the journal grows past `seq`.
CREATE TABLE checkpoints (
    session     BLOB PRIMARY KEY,
    sandbox     BLOB,
    seq         INTEGER NOT NULL,
    link_offset INTEGER NOT NULL,
    state       BLOB NOT NULL
) STRICT;

-- Lines for a sandbox, encrypted, until its shim says that it has them.
CREATE TABLE inputs (
    session BLOB NOT NULL,
    number  INTEGER NOT NULL,
    sealed  BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX inputs_by_session ON inputs (session, number);

CREATE TABLE turn_results (
    session   BLOB NOT NULL,
    turn_id   TEXT NOT NULL,
    response  BLOB NOT NULL,
    turn      INTEGER,
    may_retry INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX turn_results_by_id ON turn_results (session, turn_id);

-- `ends_at` is the position of the piece's end in the session's whole log.
CREATE TABLE logs (
    session BLOB NOT NULL,
    ends_at INTEGER NOT NULL,
    text    BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX logs_by_session ON logs (session, ends_at);

-- Deleted sessions whose journals are still being removed, a part at a time.
CREATE TABLE erasures (session BLOB PRIMARY KEY) STRICT;

-- Whom sessions are shared with, within their tenant.
CREATE TABLE grants (
    session   BLOB NOT NULL,
    issuer    TEXT NOT NULL,
    subject   TEXT NOT NULL,
    may_drive INTEGER NOT NULL,
    PRIMARY KEY (session, issuer, subject)
) STRICT;
CREATE INDEX grants_by_subject ON grants (subject, issuer);

-- A tenant's overrides, secrets and revocations, encrypted.
CREATE TABLE tenants (name TEXT PRIMARY KEY, sealed BLOB NOT NULL, version INTEGER NOT NULL) STRICT;

CREATE TABLE used_tickets (id BLOB PRIMARY KEY, ends_at INTEGER NOT NULL) STRICT;

CREATE TABLE ledger (
    id      INTEGER PRIMARY KEY,
    book    INTEGER NOT NULL,
    at      INTEGER NOT NULL,
    tenant  TEXT NOT NULL,
    issuer  TEXT NOT NULL,
    subject TEXT NOT NULL,
    session BLOB,
    tokens  INTEGER NOT NULL,
    body    TEXT NOT NULL
) STRICT;
CREATE INDEX ledger_by_tenant ON ledger (tenant, book);
CREATE INDEX ledger_by_session ON ledger (session, book);

-- The sums of the ledger's tokens, by days since 1970.
CREATE TABLE spending (
    tenant TEXT NOT NULL,
    day    INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    PRIMARY KEY (tenant, day)
) STRICT, WITHOUT ROWID;

-- Events for tenants' webhooks, until one is taken or given up.
CREATE TABLE deliveries (
    id     TEXT NOT NULL UNIQUE,
    tenant TEXT NOT NULL,
    body   TEXT NOT NULL,
    tries  INTEGER NOT NULL,
    due    INTEGER NOT NULL
) STRICT;
CREATE INDEX deliveries_by_tenant ON deliveries (tenant, due);
