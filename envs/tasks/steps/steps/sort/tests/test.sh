#!/bin/bash
reward=0
if [ "$(paste -sd, /app/sorted.txt)" = apple,fig,pear ]; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
