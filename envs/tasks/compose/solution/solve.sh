#!/bin/bash
set -e
cp "$SPOOL/ticket" /tmp/ticket
