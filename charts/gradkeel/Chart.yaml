apiVersion: v2
name: gradkeel
description: Runs distributed training jobs, with gradients reduced by a sidecar
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecar containers are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
