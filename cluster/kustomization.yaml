# A standing Ray cluster and an MLflow server. docs/reference/cluster.md has the two Secrets to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [raycluster.yaml, mlflow.yaml]
configMapGenerator:
  - name: raytune-vlm
    literals:
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - RAY_JOB_STOP_WAIT_TIME_S=120
generatorOptions:
  disableNameSuffixHash: true # RayJobs from `raytune-vlm kuberay` refer to it by name
images:
  - name: raytune-vlm
    newName: raytune-vlm # where you pushed the images
