-- The tables and columns that a file of format 1 lacks, so that it can be read as one of format 2.

CREATE TABLE probe (id INTEGER PRIMARY KEY, filler BLOB);
CREATE TABLE payloads (queue, key, name, size, content, PRIMARY KEY (queue, key, name));
CREATE TABLE queues (queue PRIMARY KEY, settings, sorted);
CREATE TABLE paused (queue, tenant, PRIMARY KEY (queue, tenant));
CREATE TABLE buckets (queue, tenant, tokens, at, until, PRIMARY KEY (queue, tenant));
CREATE TABLE notes (position INTEGER PRIMARY KEY, queue, key, untried, ended, cancelled_under, error, progress, result);
CREATE TABLE kept (queue, key, id, until, state, priority, set_at, due_at, attempts, progress, result, body);
CREATE TABLE history (queue, minute, published, done, failed, dead, PRIMARY KEY (queue, minute));
CREATE TABLE receipts (sender PRIMARY KEY, number, until);
ALTER TABLE spots ADD COLUMN wake_at INTEGER;
