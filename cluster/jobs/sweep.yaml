apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  clusterSelector: {ray.io/cluster: raytune-vlm}
  entrypoint: >-
    raytune-vlm tune pipelines/sweep.yaml
    data.train.0.path=s3://my-bucket/data/train.json data.train.0.images=s3://my-bucket/data/images
    data.cache=s3://my-bucket/cache output=s3://my-bucket/runs/sweep
    scale.device=gpu scale.cpus_per_worker=4 tune.concurrency=4
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submit
          image: raytune-vlm:cpu
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray-token, key: auth_token}}}
