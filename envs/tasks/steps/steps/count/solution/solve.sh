#!/bin/bash
set -e
wc -l <sorted.txt >count.txt
