#!/bin/bash
reward=0
if exec 3<>/dev/tcp/127.0.0.1/8080 && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && grep -qx served <&3; then
  reward=1
fi
echo $reward >/logs/verifier/reward.txt
