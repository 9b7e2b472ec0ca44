#!/bin/bash
reward=0
if [ "$(cat /app/network.txt)" = offline ]; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
