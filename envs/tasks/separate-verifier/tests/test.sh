#!/bin/bash
reward=0
if PYTHONPATH=/app python -c 'from mean import mean; assert mean([1, 2]) == 1.5'; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
