CREATE TABLE runs (
  id INTEGER PRIMARY KEY,
  fingerprint TEXT NOT NULL UNIQUE,
  time INTEGER NOT NULL, -- microseconds since 1970, in UTC
  source TEXT NOT NULL,
  is_whole INTEGER NOT NULL,
  finished_tests INTEGER NOT NULL
) STRICT;

-- One suite in one run.
CREATE TABLE visits (
  id INTEGER PRIMARY KEY,
  run INTEGER NOT NULL REFERENCES runs,
  suite TEXT,
  facts TEXT NOT NULL, -- a JSON object; keys that start with "harness." are notes, and no facts
  lists_all INTEGER NOT NULL
) STRICT;
CREATE INDEX visits_by_run ON visits (run);

CREATE TABLE tests (
  id INTEGER PRIMARY KEY,
  name TEXT NOT NULL,
  classname TEXT NOT NULL,
  UNIQUE (name, classname)
) STRICT;

CREATE TABLE signatures (
  id INTEGER PRIMARY KEY,
  kind TEXT NOT NULL,
  text TEXT NOT NULL, -- each of a test's signatures, ended by U+001E; without that it is outdated
  UNIQUE (kind, text)
) STRICT;

-- Keyed by visit first, so that a new run only appends. A test's history is a look-up a visit.
CREATE TABLE results (
  visit INTEGER NOT NULL,
  test INTEGER NOT NULL,
  mark INTEGER NOT NULL, -- 0 not run, 1 skipped, 2 passed, 3 flaky, 4 failed
  signature INTEGER,
  milliseconds INTEGER NOT NULL,
  PRIMARY KEY (visit, test)
) STRICT, WITHOUT ROWID;
