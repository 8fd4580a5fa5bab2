#!/bin/sh
# Run the diabetes example three times: cold, unchanged, and with a better alpha.
set -eu

[ $# -eq 1 ] || { echo "usage: $0 STEPWELL (the command, such as .venv/bin/stepwell)" >&2; exit 2; }
stepwell=$1
example=$(CDPATH='' cd -- "$(dirname -- "$0")/diabetes" && pwd)
demo=$example/.stepwell/demo
rm -rf "$demo"

build() {
  printf '\n== Build %s: %s\n' "$1" "$3" >&2
  "$stepwell" run "$example/pipeline.py" --store "$demo/store" -p "registry=$demo/registry" \
    --label "build=$1" -p "alpha=$2"
}

build 1 0.5 "nothing is stored yet, so every step runs and the model is registered"
build 2 0.5 "nothing changed, so training is reused, and the same model isn't registered again"
build 3 0.05 "another alpha, so only training runs again, and the better model is registered"

printf '\n== The three runs\n' >&2
"$stepwell" runs --store "$demo/store"
printf "\nTo look further: %s show --store '%s'\n" "$stepwell" "$demo/store" >&2
