# shellcheck shell=bash disable=SC2154 # scripts/test-kvm sets work, number, subtests and arguments
# Runs in an emulated KVM host, and takes each test that no other host has taken.

while touch "$work/alive-$number"; do sleep 10; done &
while read -r name; do
  mkdir "$work/taken/$name" 2>/dev/null || continue
  echo "$name" >"$work/running-$number"
  "$work/tests" -prepared -dir "$work" -vmm firecracker -slowdown 6 -test.v "${arguments[@]}" \
    -test.run "^$name\$$subtests" </dev/null && touch "$work/taken/$name/passed"
  rm "$work/running-$number"
done <"$work/names"
