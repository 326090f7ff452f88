# The merge gate on GitLab, with `harness` on each runner's PATH. See docs/harness/reference/merge-gate.md.
stages: [target, test, gate]

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

variables:
  GIT_DEPTH: "0"

# All jobs must test the same merge, even if the target moves meanwhile. For a fork, the target's
# repository is not `origin`.
target:
  stage: target
  variables: {GIT_STRATEGY: none}
  script:
    - git ls-remote --exit-code "${CI_REPOSITORY_URL%"$CI_PROJECT_PATH.git"}$CI_MERGE_REQUEST_PROJECT_PATH.git"
      "refs/heads/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME" >target.txt
    - echo "TARGET_COMMIT=$(head -n 1 target.txt | cut -f 1)" >target.env
  artifacts:
    reports:
      dotenv: target.env

# With a fixed author and date, each job makes the same commit. A conflict fails the job.
.merged:
  before_script:
    - git fetch --quiet "${CI_REPOSITORY_URL%"$CI_PROJECT_PATH.git"}$CI_MERGE_REQUEST_PROJECT_PATH.git" "$TARGET_COMMIT"
    - GIT_AUTHOR_DATE=$CI_COMMIT_TIMESTAMP GIT_COMMITTER_DATE=$CI_COMMIT_TIMESTAMP
      git -c user.name=harness -c user.email=harness@localhost merge --no-gpg-sign --message Merge "$TARGET_COMMIT"
    - git submodule update --recursive

.stage:
  extends: .merged
  stage: test
  script:
    # Tests must not inherit these. The job's token can publish packages and images.
    - unset HARNESS_WEBHOOK GITLAB_TOKEN CI_JOB_TOKEN CI_REPOSITORY_URL
    - unset CI_REGISTRY_PASSWORD CI_DEPENDENCY_PROXY_PASSWORD CI_DEPLOY_PASSWORD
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
  extends: .merged
  stage: gate
  when: always
  script:
    - mkdir -p runs
    - harness gate runs --against "$TARGET_COMMIT" --junit report/tests.xml --html report/report.html
  artifacts:
    when: always
    paths: [report/]
    reports:
      junit: report/tests.xml
