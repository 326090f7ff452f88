# shellcheck shell=bash
# What the packaging scripts share.

# Bad usage or input, or a missing tool.
usage_error() {
  echo "${0##*/}: $*" >&2
  exit 2
}

fail() {
  echo "${0##*/}: FAILED: $*" >&2
  exit 1
}

need() {
  local tool
  for tool; do command -v "$tool" >/dev/null || usage_error "$tool is not on PATH"; done
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || fail "$*"$'\n'"$output"
}

# Prints one field of the JSON object on standard input.
json_field() {
  python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"
}
