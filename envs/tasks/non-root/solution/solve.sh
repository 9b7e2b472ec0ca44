#!/bin/bash
set -e
find /data -type f -readable >"$REPORT"
