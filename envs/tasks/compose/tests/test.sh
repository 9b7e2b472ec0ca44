#!/bin/bash
reward=0
if cmp "$SPOOL/ticket" /tmp/ticket; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
