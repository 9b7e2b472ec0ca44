#!/bin/bash
set -e
sort -u words.txt >sorted.txt
