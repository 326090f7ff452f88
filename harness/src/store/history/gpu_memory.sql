-- The most GPU memory that a test used of a shared GPU. A file may lack this table too.
CREATE TABLE IF NOT EXISTS main.gpu_memory (
  visit INTEGER NOT NULL,
  test INTEGER NOT NULL,
  bytes INTEGER NOT NULL,
  PRIMARY KEY (visit, test)
) STRICT, WITHOUT ROWID;
