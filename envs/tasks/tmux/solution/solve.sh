#!/bin/bash
set -e
tmux new-session -d -s work
tmux send-keys -t work "tty; tmux wait-for -S printed" Enter
tmux wait-for printed
