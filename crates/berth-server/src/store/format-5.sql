-- Besides this table, the blobs of format 5 may hold what an older Berth would misread.

-- An `--on-finish` that is due and has not ended. It outlasts its job's being forgotten.
CREATE TABLE finishes (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    finish BLOB NOT NULL           -- Finish
);
