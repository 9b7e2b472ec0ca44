#!/bin/bash
reward=0
if grep -qx "Hello from a microVM" /app/hello.txt; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
