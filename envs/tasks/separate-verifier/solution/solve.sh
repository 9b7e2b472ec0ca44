#!/bin/bash
set -e
sed -i 's#//#/#' /app/mean.py
