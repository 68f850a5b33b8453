"""Kubernetes manifests for KubeRay: where pods run, how large they are, and the objects that hold them."""
