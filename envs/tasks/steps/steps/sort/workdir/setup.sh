#!/bin/bash
set -e
printf '%s\n' pear apple pear fig >words.txt
