-- Besides these tables, the blobs of format 3 may hold what an older Berth would misread. The values of a
-- sweep's factors are in `entries`, under indexes that no task has.

-- A job that nobody has changed has no row.
CREATE TABLE standings (
    job INTEGER PRIMARY KEY,
    intake BLOB NOT NULL,          -- Intake; this and the next are in the last too
    is_held INTEGER NOT NULL,
    standing BLOB NOT NULL         -- Standing
);

-- Tasks that were cancelled or skipped while they waited. No two rows of a job overlap.
CREATE TABLE verdicts (
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    until INTEGER NOT NULL,        -- the index after its last task
    state TEXT NOT NULL,
    attempts INTEGER NOT NULL,     -- that each has had
    PRIMARY KEY (job, idx)
) WITHOUT ROWID;

-- What attempts have written to BERTH_RESULT.
CREATE TABLE results (
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    result BLOB NOT NULL,          -- the file's bytes
    UNIQUE (job, idx, attempt)
);

CREATE INDEX setbacks ON attempts (job, idx, state) WHERE state = 'failed' OR state = 'cancelled' OR state = 'skipped';
