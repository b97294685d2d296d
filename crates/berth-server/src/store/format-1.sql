-- Times are Unix milliseconds. Blobs are CBOR of the Rust type named beside them.
-- `idx` is a task's position in its job, from 0.

CREATE TABLE jobs (
    job INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    submitted_ms INTEGER NOT NULL,
    finished_ms INTEGER,
    waiting INTEGER NOT NULL,
    running INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    cancelled INTEGER NOT NULL,
    skipped INTEGER NOT NULL,
    upload INTEGER NOT NULL,       -- the key of its steps and entries
    log_start INTEGER NOT NULL,    -- none of its output lies before this position
    fingerprint TEXT               -- of its command and entries, if `berth run` made it
);
CREATE INDEX unfinished_jobs ON jobs (job) WHERE finished_ms IS NULL;

-- What never changes is apart from what does, so that a commit rewrites no environment.
CREATE TABLE job_specs (
    job INTEGER PRIMARY KEY,
    spec BLOB NOT NULL             -- Job
);

CREATE TABLE job_order (
    earlier INTEGER NOT NULL,
    job INTEGER NOT NULL,
    PRIMARY KEY (earlier, job)
) WITHOUT ROWID;

-- Steps and entries arrive before their job has an id, so they are keyed by a random number.
CREATE TABLE step_specs (
    upload INTEGER NOT NULL,
    position INTEGER NOT NULL,
    idx INTEGER NOT NULL,          -- of its first task
    name TEXT,
    spec BLOB NOT NULL,            -- Step
    PRIMARY KEY (upload, idx)
) WITHOUT ROWID;
CREATE INDEX steps_by_position ON step_specs (upload, position);
CREATE VIEW steps AS SELECT job, position, idx, step_specs.name, spec FROM jobs JOIN step_specs USING (upload);

-- A step with which nothing has happened has no row.
CREATE TABLE progress (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    progress BLOB NOT NULL,        -- Progress
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

CREATE TABLE entries (
    upload INTEGER NOT NULL,
    idx INTEGER NOT NULL,          -- of the task with the first entry
    entries BLOB NOT NULL,         -- Entries
    UNIQUE (upload, idx)
);

-- Uploads whose job has not been submitted yet.
CREATE TABLE open_uploads (upload INTEGER PRIMARY KEY);

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    state TEXT NOT NULL,           -- in which it left its task; `waiting` if that is to run again
    worker INTEGER NOT NULL,
    started_ms INTEGER,
    cpus TEXT,
    gpus TEXT,
    outcome TEXT,
    exit_code INTEGER,
    signal INTEGER,
    error TEXT,
    wall_us INTEGER,
    cpu_us INTEGER,
    max_rss_bytes INTEGER,
    cores_held REAL NOT NULL,      -- on all its nodes together
    gpus_held REAL NOT NULL,
    nodes INTEGER NOT NULL,        -- with several, `worker`, `cpus` and `gpus` are those of the first
    request INTEGER,               -- which of its step's requests it got
    gpu_busy_us INTEGER,           -- of all its GPUs together; NULL if they were never sampled
    PRIMARY KEY (job, idx, attempt)
) WITHOUT ROWID;

-- Every rank's place, for attempts that have ranks.
CREATE TABLE layouts (
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    layout BLOB NOT NULL,          -- Layout
    UNIQUE (job, idx, attempt)
);

CREATE TABLE output (
    position INTEGER PRIMARY KEY,  -- the log file's number times 2^32, plus the offset in it
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    stream INTEGER NOT NULL,       -- 0 for stdout, 1 for stderr
    length INTEGER NOT NULL
);
CREATE INDEX output_by_task ON output (job, idx);

CREATE TABLE workers (
    worker INTEGER PRIMARY KEY,
    host TEXT NOT NULL,
    started_ms INTEGER NOT NULL,
    ended_ms INTEGER,
    record BLOB NOT NULL           -- WorkerRecord
);

CREATE TABLE worker_marks (
    worker INTEGER PRIMARY KEY,
    last_report INTEGER NOT NULL,
    last_loan INTEGER NOT NULL
);

-- When each worker was last connected. Apart from `workers`, so that noting it rewrites no record.
CREATE TABLE sightings (
    worker INTEGER PRIMARY KEY,
    seen_ms INTEGER NOT NULL
);

-- What the jobs that have been forgotten held on each worker, all added up.
CREATE TABLE forgotten (
    worker INTEGER PRIMARY KEY,
    from_ms INTEGER NOT NULL,
    until_ms INTEGER NOT NULL,
    core_s REAL NOT NULL,
    gpu_s REAL NOT NULL
);

CREATE TABLE loans (
    worker INTEGER NOT NULL,
    loan INTEGER NOT NULL,
    record BLOB NOT NULL,          -- LoanRecord
    PRIMARY KEY (worker, loan)
) WITHOUT ROWID;

CREATE TABLE gangs (
    worker INTEGER NOT NULL,       -- its leader, and the loan there
    loan INTEGER NOT NULL,
    record BLOB NOT NULL,          -- GangRecord
    UNIQUE (worker, loan)
);

-- A removed queue keeps its row, so that its id is not used again.
CREATE TABLE queues (
    queue INTEGER PRIMARY KEY,
    record BLOB NOT NULL           -- Queue, with its open allocations and the last that have ended
);

-- What a worker has found wrong with an attempt's use of its place there.
CREATE TABLE findings (
    job INTEGER NOT NULL,
    kind TEXT NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    worker INTEGER NOT NULL,
    finding BLOB NOT NULL,         -- Finding
    PRIMARY KEY (job, kind, idx, attempt, worker)
) WITHOUT ROWID;

CREATE TABLE samples (
    serial INTEGER PRIMARY KEY,
    worker INTEGER NOT NULL,       -- 0 for the sum over all
    end_ms INTEGER NOT NULL,
    span_ms INTEGER NOT NULL,
    sample BLOB NOT NULL           -- Sample
);
CREATE INDEX samples_by_worker ON samples (worker, serial, end_ms, span_ms, length(sample));
