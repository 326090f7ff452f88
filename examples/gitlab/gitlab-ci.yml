# The merge gate on GitLab. docs/ci.md explains it. Each runner has `harness` on its PATH.
stages: [test, gate]

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

.stage:
  stage: test
  script:
    - harness run --stage "$STAGE" --shard "${CI_NODE_INDEX:-1}/${CI_NODE_TOTAL:-1}" --out "runs/$CI_JOB_ID"
  # A shard that gets no test exits with 3. The gate tells that from a run that is cut short.
  allow_failure:
    exit_codes: 3
  artifacts:
    when: always
    paths: [runs/]

# A job for each pre-merge [[stage]]. The gate does not pass if one is missing.
cpu:
  extends: .stage
  variables: {STAGE: cpu}

h100:
  extends: .stage
  variables: {STAGE: h100}
  tags: [h100]
  parallel: 2

gate:
  stage: gate
  when: always
  variables: {GIT_DEPTH: "0"}
  script:
    - mkdir -p runs
    - harness gate runs --against "$CI_MERGE_REQUEST_DIFF_BASE_SHA" --junit report/tests.xml --html report/report.html
  artifacts:
    when: always
    paths: [report/]
    reports:
      junit: report/tests.xml
