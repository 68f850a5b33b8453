# Two jobs for the standing cluster. Put your bucket and recipe into their entrypoints.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [train.yaml, sweep.yaml]
images:
  - name: raytune-vlm
    newName: raytune-vlm # where you pushed the images
