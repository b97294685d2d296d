-- Besides this table, the blobs and outcomes of format 4 may hold what an older Berth would misread.

-- What the server has guessed about an attempt. Most attempts have no row.
CREATE TABLE guesses (
    job INTEGER NOT NULL,
    idx INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    is_excused INTEGER NOT NULL,   -- it was a gamble that was cut off, or outgrew its memory, and counts against no limit
    memory_bytes INTEGER,          -- what it was given under `--mem auto`; 0 if nothing was known
    PRIMARY KEY (job, idx, attempt)
) WITHOUT ROWID;
