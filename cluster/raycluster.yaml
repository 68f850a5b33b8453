apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raytune-vlm
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300 # longer than the gap between encoding and training, or between two trials
    securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "6000000000"} # drivers only
    template:
      spec:
        securityContext: &user {runAsNonRoot: true, runAsUser: 1001, fsGroup: 1001, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray
            image: raytune-vlm:cpu
            resources:
              requests: {cpu: "2", memory: 24Gi}
              limits: {cpu: "2", memory: 24Gi}
            securityContext: *confined
            env: &env [{name: RAYTUNE_VLM_AUTOSCALING, value: "1"}] # wait for workers instead of refusing the job
            envFrom: &settings
              - configMapRef: {name: raytune-vlm}
              - secretRef: {name: raytune-vlm, optional: true}
            volumeMounts: &mounts [{name: shm, mountPath: /dev/shm}]
        volumes: &volumes [{name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}]
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {object-store-memory: "6000000000"}
      template:
        spec:
          securityContext: *user
          terminationGracePeriodSeconds: 120
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray
              image: raytune-vlm:gpu
              resources:
                requests: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
              securityContext: *confined
              env: *env
              envFrom: *settings
              volumeMounts: *mounts
          volumes: *volumes
