apiVersion: v2
name: attnd
description: Attention daemons, each with a paged K/V cache on a GPU of its own
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
