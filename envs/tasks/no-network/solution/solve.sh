#!/bin/bash
set -e
if getent hosts pypi.org; then echo online; else echo offline; fi >network.txt
