#!/bin/bash
set -e
echo "Hello from a microVM" >hello.txt
