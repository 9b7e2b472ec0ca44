#!/bin/bash
set -e
nohup python -m http.server 8080 --directory /srv >/tmp/server.log 2>&1 &
until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 0.5; done
