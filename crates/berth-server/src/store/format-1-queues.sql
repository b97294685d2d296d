
-- A removed queue keeps its row, so that its id is not used again.
CREATE TABLE queues (
    queue INTEGER PRIMARY KEY,
    record BLOB NOT NULL           -- Queue, with its open allocations and the last that have ended
);
