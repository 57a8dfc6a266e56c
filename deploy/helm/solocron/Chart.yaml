apiVersion: v2
name: solocron
description: Distributed cron, where every tick runs once in the cluster
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
