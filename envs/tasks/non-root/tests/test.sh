#!/bin/bash
reward=0
if [ "$(cat /home/worker/report.txt)" = /data/open ] && [ "$(stat -c %U /home/worker/report.txt)" = worker ]; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
