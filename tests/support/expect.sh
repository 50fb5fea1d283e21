# shellcheck shell=bash
# For the tests that are shell scripts.
passed=0 failed=0

# expect STATUS PATTERN COMMAND...: the command must exit with STATUS and print a line that matches.
expect() {
    local wanted=$1 pattern=$2 output status=0
    shift 2
    output=$("$@" 2>&1) || status=$?
    if [ "$status" = "$wanted" ] && grep -qE -- "$pattern" <<<"$output"; then
        passed=$((passed + 1))
    else
        printf 'FAILED: %s\nexited with %s, not %s, or did not print /%s/:\n%s\n' \
            "$*" "$status" "$wanted" "$pattern" "$output"
        failed=$((failed + 1))
    fi
}

report() {
    echo "$passed passed, $failed failed"
    [ "$failed" = 0 ]
}
