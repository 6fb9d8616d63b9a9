apiVersion: v2
name: acpgate
description: A gateway that puts ACP coding agents behind one HTTPS endpoint
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
