# shellcheck shell=bash
# Helpers for the checks.

# Starts a check. Its run directory is $out, and its other files are $out.*.
check() {
  out=$1 what=$2
  printf '==> [%d s] %s\n' "$SECONDS" "$what"
}
fail() {
  tail -n 25 "$out".* "$out"/*.log 2>/dev/null || true
  echo "FAILED: $what: $*"
  exit 1
} >&2
same() { [ "$2" = "$3" ] || fail "$1: wanted '$2', got '$3'"; }
# exits CODE COMMAND...: a hang is exit code 124. --foreground lets Ctrl-C through.
exits() {
  local status=0
  timeout --foreground --kill-after=10 100 "${@:2}" >"$out.out" 2>"$out.err" || status=$?
  same "exit code" "$1" "$status"
}
# await SECONDS MESSAGE COMMAND...
await() {
  local end=$((SECONDS + $1))
  until "${@:3}"; do
    [ "$SECONDS" -lt "$end" ] || fail "$2"
    sleep 0.2
  done
}
