-- The tries of tests that ran with --repeat. A file may lack this table until a run is added to it.
CREATE TABLE IF NOT EXISTS main.tries (
  visit INTEGER NOT NULL,
  test INTEGER NOT NULL,
  failures INTEGER NOT NULL,
  passes INTEGER NOT NULL,
  PRIMARY KEY (visit, test)
) STRICT, WITHOUT ROWID;
