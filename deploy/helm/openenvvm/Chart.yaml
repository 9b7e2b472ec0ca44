apiVersion: v2
name: openenvvm
description: A fresh microVM for every episode of an OpenEnv environment, behind one URL
type: application
version: 0.1.0
appVersion: latest
kubeVersion: ">=1.26.0-0"
