# Sourced by `run` and `bench`. Sets $harness from the first argument, and $python.
harness=$(realpath --canonicalize-existing "${1:?name the harness binary}")
shift
cd "$(dirname "${BASH_SOURCE[0]}")/../../.."
tools=$PWD/target/ci-browser
python=$tools/bin/python
# The copy marks a finished installation.
if ! cmp --silent ci/suites/browser/requirements.txt "$tools/requirements.txt"; then
  python3 -m venv "$tools"
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile \
    --requirement ci/suites/browser/requirements.txt
  cp ci/suites/browser/requirements.txt "$tools"
fi
