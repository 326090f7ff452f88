paths:
  .github/workflows/*.yml:
    ignore:
      # actionlint 1.7.12 does not know `$/`, GitHub's name for the workflow's own repository.
      # ci/suites/workflows/test_rules.py checks these references and their inputs.
      - ^specifying action "\$/action[/a-z]*" in invalid format because ref is missing
      # Nor does it know `cache-mode`.
      - ^unexpected key "cache-mode" for "job" section
