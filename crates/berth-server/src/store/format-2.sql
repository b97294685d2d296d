-- Besides these tables, the blobs of format 2 may hold what an older Berth would misread.

-- What one transaction has made true of one job.
CREATE TABLE events (
    cursor INTEGER PRIMARY KEY,    -- of its last event; those before count up to it
    job INTEGER NOT NULL,          -- 0 for the news of workers
    unix_ms INTEGER NOT NULL,
    news BLOB NOT NULL             -- a list of News
);
CREATE INDEX events_by_job ON events (job);

-- Jobs that have been forgotten, and whose rows and files are still being removed.
CREATE TABLE discarded (
    job INTEGER PRIMARY KEY,
    upload INTEGER NOT NULL
);
