#!/bin/bash
reward=0
if tmux capture-pane -p -t work | grep -q '/dev/pts/'; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
